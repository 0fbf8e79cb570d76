// What this instance knows of a source.
import { keyIn } from '../checkpoint/keys.js';
import { names } from '../core/names.js';
import type { KeyReport, PendingMessage, SourceShare } from '../core/reports.js';
import { describe, toJson } from '../core/text.js';
import { atMost } from '../core/waiting.js';
import { partitionOf } from '../output/route.js';
import { decodeWaiting } from '../processing/waiting-message.js';
import type { WorkItem } from '../processing/work-item.js';
import type { Stages } from '../runtime/session.js';
import type { Source } from '../runtime/source.js';
import type { StreamTask } from '../runtime/stream-task.js';

/** For each state of a pending message. */
const MOST_LISTED = 20;
const DELAYED = { counted: 1000, page: 50, bytes: 8_000_000 };
/** What takes the broker or the store longer than this is left out. */
const PATIENCE = 500;

const total = (values: readonly number[]): number => values.reduce((sum, it) => sum + it, 0);

export function oldestOfEachState(all: readonly PendingMessage[]): PendingMessage[] {
  const counts = new Map<string, number>();
  return all
    .toSorted((a, b) => b.ageMs - a.ageMs)
    .filter(
      ({ state }) => counts.set(state, (counts.get(state) ?? 0) + 1).get(state)! <= MOST_LISTED,
    );
}

export async function shareOf(
  source: Source,
  instance: string,
  withDetails: boolean,
): Promise<SourceShare> {
  const { tasks, member, meter, config } = source;
  const stages = tasks.flatMap(({ session }) => session?.stages ?? []);
  const isOwn = (item: WorkItem): boolean => item.record.member === member;
  const arrivals = stages.flatMap(({ scheduler }) => scheduler.active.find(isOwn)?.arrivedAt ?? []);

  const lags =
    config.stream && stages.length > 0
      ? Promise.all(stages.map(({ feeds }) => feeds[member]!.messages.backlog()))
      : undefined;
  const [streamLag, details] = await Promise.all([
    lags && atMost(PATIENCE, lags.then(total)),
    withDetails ? detailsOf(source) : undefined,
  ]);
  const { state, reasons, inFlight, staged, partitions, watermark } = source.snapshot;
  return {
    ...{ instance, state, reasons, inFlight, partitions },
    rates: meter.rates,
    emitted: meter.emitted,
    outbox: staged + total(stages.map(({ checkpointer }) => checkpointer.collector.outputs)),
    oldestMs:
      arrivals.length > 0 ? Math.round(performance.now() - Math.min(...arrivals)) : undefined,
    watermark: watermark?.getTime(),
    streamLag: Number.isFinite(streamLag) ? streamLag : undefined,
    ...(details && { details }),
  };
}

async function detailsOf({ tasks, member, meter }: Source): Promise<SourceShare['details']> {
  const stored = await Promise.all(
    tasks.map((task) => atMost(PATIENCE, delayedInStore(task, member))),
  );
  const running = tasks.flatMap(({ session, members }) =>
    session ? pendingIn(session.stages, member, members[member]!.queue) : [],
  );
  const delayQueues = tasks.flatMap(({ session, members }) => {
    const { plan, scope } = members[member]!;
    return session
      ? [
          ...plan.delays.map((ms) => names.delay(scope, ms)),
          ...session.stages.failures[member]!.deferrals.queues,
        ]
      : [];
  });
  return {
    pending: oldestOfEachState([...running, ...stored.flatMap((it) => it ?? [])]),
    delayedInStore: total(stored.map((it) => it?.length ?? 0)),
    delayQueues: [...new Set(delayQueues)],
    history: meter.history,
  };
}

function pendingIn(
  { scheduler, failures }: Stages,
  member: number,
  queue: string,
): PendingMessage[] {
  const view = (item: WorkItem, state: PendingMessage['state']): PendingMessage => {
    const setback = failures[member]!.retries.setbackOf(item);
    const { wait, message } = item.record;
    return {
      queue,
      id: item.isDue ? undefined : (item.id ?? message.properties.messageId),
      key: item.key,
      handler: item.handler?.name,
      state: setback?.isWaiting ? 'retrying' : state,
      attempt: (setback?.number ?? wait?.attempts ?? 0) + 1,
      ageMs: Math.round(performance.now() - item.arrivedAt),
      lastError: setback ? describe(setback.error) : wait?.error,
    };
  };
  const isOwn = (item: WorkItem): boolean => item.record.member === member;
  return [
    ...scheduler.active.filter(isOwn).map((it) => view(it, 'running')),
    ...scheduler
      .waiting(MOST_LISTED)
      .filter(isOwn)
      .map((it) => view(it, 'waiting')),
  ];
}

async function delayedInStore(
  { lease, members }: StreamTask,
  member: number,
): Promise<PendingMessage[]> {
  const { plan, queue, scope, clock } = members[member]!;
  const found: PendingMessage[] = [];
  if (!plan.waitsInStore || !lease?.storage) return found;
  let bytes = 0;
  for await (const [entry, value] of lease.storage.journal.section('waiting', DELAYED.page)) {
    const {
      id,
      attempts,
      error,
      dueAt,
      since = clock.now(),
      scope: from = scope,
    } = decodeWaiting(value).wait;
    const times = { ageMs: clock.now() - since, dueInMs: Math.max(0, dueAt - clock.now()) };
    if (from === scope)
      found.push({
        queue,
        id,
        key: keyIn(entry),
        handler: undefined,
        state: 'delayed',
        attempt: attempts + 1,
        lastError: error,
        ...times,
      });
    if (found.length === DELAYED.counted || (bytes += value.length) > DELAYED.bytes) break;
  }
  return found;
}

/** Rejects if this instance cannot read the key's store. */
export async function keyReportOf(source: Source, key: string): Promise<KeyReport> {
  const state = await source.peek(key, 'state');
  const { plan, clock } = source.setupOf(0)!;
  const { partitions } = source.config;
  const iso = (time: number): string => new Date(time).toISOString();
  state.expire(clock.now());
  const report: KeyReport = {
    key,
    partition: partitions && partitionOf(key, partitions),
    state: state.hasValue ? state.get() : undefined,
    timers: state.pendingTimers.map(([name, at]) => ({ name, at: iso(at) })),
    windows: state.windows.map((it) => ({
      start: iso(it[0]),
      end: iso(it[1]),
      value: plan.windows?.aggregateOf(it) ?? it[2],
    })),
    delayed: state.line ? state.line[1] - state.line[0] : 0,
  };
  return JSON.parse(toJson(report)) as KeyReport;
}
