import type { Rates, SourceState } from '../core/reports.js';
import { Counts } from '../core/telemetry.js';
import type { CompletedCheckpoint } from './checkpoint-coordinator.js';

export interface SourceHealth {
  /** `stalled` is the only state that is not healthy. `idle` is the module option of that name. */
  readonly state: SourceState;
  /** Why the source is stalled. */
  readonly reasons: string[];
}

export interface SourceStatus extends SourceHealth, Readonly<Counts> {
  readonly queue: string;
  readonly guarantee: 'exactly-once' | 'at-least-once' | 'none';
  /** Messages waiting in the queue and its holding queue. Absent for a stream, or when the broker does not answer. */
  readonly backlog: number | undefined;
  /** Messages delivered to this instance and not yet acknowledged. */
  readonly inFlight: number;
  /** Outputs that wait in staging queues for their turn, or for room in their sink. */
  readonly staged: number;
  readonly prefetch: number | undefined;
  /** A second, over the last five. */
  readonly rates: { readonly received: number; readonly published: number };
  readonly lastCheckpointAt: Date | undefined;
  /** The partitions that this instance owns, for a partitioned source. */
  readonly partitions?: number[];
  /** For a window handler, over the partitions that this instance is working on. */
  readonly openWindows?: number;
  /** How far event time has come, in the slowest of those. Absent before the first event. */
  readonly watermark?: Date;
}

/** How many seconds a rate is taken over, and how many are kept for charts. */
const SAMPLES = { rate: 5, kept: 180 };

interface Sample extends Rates {
  readonly at: number;
  readonly emitted: Readonly<Record<string, number>>;
}

function perSecond(from: Sample, to: Sample, total: (sample: Sample) => number): number {
  return (1000 * (total(to) - total(from))) / Math.max(to.at - from.at, 1);
}

function ratesBetween(from: Sample, to: Sample): Rates {
  const of = (name: keyof Rates): number => perSecond(from, to, (it) => it[name]);
  return {
    received: of('received'),
    published: of('published'),
    retries: of('retries'),
    deadLetters: of('deadLetters'),
  };
}

/** A source's totals, and how fast they grow. */
export class Meter {
  readonly counts = new Counts();
  lastCheckpointAt: Date | undefined;
  private readonly samples: Sample[] = [{ ...this.counts, at: 0, emitted: {} }];

  get rates(): Rates {
    return ratesBetween(...this.recent);
  }

  /** By sink. */
  get emitted(): Record<string, number> {
    const [from, to] = this.recent;
    return Object.fromEntries(
      Object.keys(to.emitted).map((sink) => [
        sink,
        perSecond(from, to, (it) => it.emitted[sink] ?? 0),
      ]),
    );
  }

  get history(): Rates[] {
    return this.samples.slice(1).map((it, at) => ratesBetween(this.samples[at]!, it));
  }

  record({ outputs, completedAt }: CompletedCheckpoint): void {
    this.counts.checkpoints++;
    this.counts.published += outputs;
    this.lastCheckpointAt = completedAt;
  }

  /** `emitted` has the totals by sink. */
  tick(elapsed: number, emitted: Sample['emitted']): void {
    if (
      this.samples.push({ ...this.counts, at: this.samples.at(-1)!.at + elapsed, emitted }) >
      SAMPLES.kept + 1
    )
      this.samples.shift();
  }

  private get recent(): [from: Sample, to: Sample] {
    return [this.samples.at(-1 - SAMPLES.rate) ?? this.samples[0]!, this.samples.at(-1)!];
  }
}
