// Puts together what several instances have said of one source.
import type {
  InFlightReport,
  Rates,
  SourceReport,
  SourceShare,
  SourceState,
} from '../core/reports.js';
import { oldestOfEachState } from './share.js';

/** The state that says most about the whole comes first. */
const TELLING: SourceState[] = [
  'stalled',
  'running',
  'paused',
  'starting',
  'standby',
  'ended',
  'stopped',
];

/** What only the broker knows. */
export interface Depths {
  readonly backlog: number | undefined;
  readonly deadLetters: number | undefined;
}

function sum<T>(items: readonly T[], of: (item: T) => number | undefined): number {
  return items.reduce((total, it) => total + (of(it) ?? 0), 0);
}

function ratesOf(all: readonly Rates[]): Rates {
  const of = (name: keyof Rates): number => sum(all, (it) => it[name]);
  return {
    received: of('received'),
    published: of('published'),
    retries: of('retries'),
    deadLetters: of('deadLetters'),
  };
}

export function summarise(
  shares: readonly SourceShare[],
  partitions: number | undefined,
  depths: Depths,
  now: number,
): SourceReport {
  const known = (name: 'oldestMs' | 'watermark' | 'streamLag'): number[] =>
    shares.flatMap((it) => it[name] ?? []);
  const [ages, watermarks, lags] = [known('oldestMs'), known('watermark'), known('streamLag')];
  const watermark = watermarks.length > 0 ? Math.min(...watermarks) : undefined;
  const sinks = new Set(shares.flatMap(({ emitted }) => Object.keys(emitted)));
  const ownerOf = (index: number): string | null =>
    shares.find((it) => it.partitions?.includes(index))?.instance ?? null;
  return {
    state: TELLING.find((state) => shares.some((it) => it.state === state)) ?? 'idle',
    reasons: [...new Set(shares.flatMap(({ reasons }) => reasons))],
    rates: ratesOf(shares.map(({ rates }) => rates)),
    emitted: Object.fromEntries(
      [...sinks].map((sink) => [sink, sum(shares, (it) => it.emitted[sink])]),
    ),
    inFlight: sum(shares, (it) => it.inFlight),
    outbox: sum(shares, (it) => it.outbox),
    oldestMs: ages.length > 0 ? Math.max(...ages) : undefined,
    streamLag: lags.length > 0 ? sum(lags, Number) : undefined,
    watermark: watermark === undefined ? undefined : new Date(watermark).toISOString(),
    watermarkLagMs: watermark === undefined ? undefined : now - watermark,
    instances: shares
      .map(({ instance, state, inFlight }) => ({ instance, state, inFlight }))
      .sort((a, b) => a.instance.localeCompare(b.instance)),
    owners: partitions
      ? Array.from({ length: partitions }, (_, index) => ownerOf(index))
      : undefined,
    ...depths,
  };
}

/** Adds to `reasons` that `report` omits replicas, once for each of their `errors`. */
export function addReplicaErrors(report: SourceReport, errors: readonly string[]): SourceReport {
  const omissions = errors.map((error) => `this report omits at least one replica. ${error}`);
  return { ...report, reasons: [...report.reasons, ...omissions] };
}

/** `depthOf` gives nothing if the broker does not answer. */
export async function withDetails(
  report: SourceReport,
  shares: readonly SourceShare[],
  depthOf: (queues: string[]) => Promise<number | undefined>,
): Promise<InFlightReport> {
  const details = shares.flatMap((it) => it.details ?? []);
  const inBroker = await depthOf([...new Set(details.flatMap(({ delayQueues }) => delayQueues))]);
  const seconds = Math.max(0, ...details.map(({ history }) => history.length));
  return {
    ...report,
    pending: oldestOfEachState(details.flatMap(({ pending }) => pending)),
    delayed:
      inBroker === undefined ? undefined : inBroker + sum(details, (it) => it.delayedInStore),
    history: Array.from({ length: seconds }, (_, at) =>
      ratesOf(details.flatMap(({ history }) => history.at(at - seconds) ?? [])),
    ),
  };
}
