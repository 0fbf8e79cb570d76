import { Condition } from '../core/condition.js';
import { MIB } from '../core/limits.js';
import { Mailbox } from '../core/mailbox.js';
import { onAbort } from '../core/waiting.js';
import type { Outcome } from './outcome.js';

/** Handlers pause while this much is waiting for its checkpoint to complete. */
const PENDING = { outputs: 50_000, bytes: 64 * MIB };
/** How many checkpoints may be under way before the next one waits for more outcomes. */
const EAGER_CHECKPOINTS = 6;
/** Fewer on a backlog, which shows in this many pending outcomes. */
const BACKLOG = { outcomes: 200, checkpoints: 2 };

export interface Weight {
  outcomes: number;
  outputs: number;
  bytes: number;
}

const nothing = (): Weight => ({ outcomes: 0, outputs: 0, bytes: 0 });

/** The outcomes of one checkpoint. */
export interface SealedBatch<O> {
  readonly outcomes: readonly O[];
  readonly weight: Readonly<Weight>;
  readonly sealedAt: number;
}

/** Collects outcomes, and decides when they are sealed into a checkpoint. */
export class Collector<O extends Outcome> {
  private open: O[] = [];
  private weight = nothing();
  private readonly pending = nothing();
  private readonly requests: Mailbox<true>;
  private readonly completion = new Condition();
  private deadline: NodeJS.Timeout | undefined;
  private underway = 0;
  private completed = 0;
  private committedCount = 0;
  /** Among all outcomes so far, the index of the last one that only its checkpoint makes durable. */
  private lastUncommittedIndex = -1;

  /** `isFull` tells whether so many outcomes make a checkpoint without waiting for more. */
  constructor(
    private readonly interval: number,
    private readonly isFull: (count: number) => boolean,
    private readonly closed: AbortSignal,
  ) {
    this.requests = new Mailbox(closed);
    onAbort(closed, () => clearTimeout(this.deadline));
  }

  get hasRoom(): boolean {
    return this.pending.outputs < PENDING.outputs && this.pending.bytes < PENDING.bytes;
  }

  /** Those of checkpoints that have not completed. */
  get outputs(): number {
    return this.pending.outputs;
  }

  get isIdle(): boolean {
    return this.pending.outcomes === 0;
  }

  add(outcome: O): void {
    const changesNothing = outcome.kind === 'duplicate' && outcome.writes.length === 0;
    if (outcome.recordKey === undefined && !changesNothing) {
      this.lastUncommittedIndex = this.completed + this.pending.outcomes;
    }
    this.weigh(outcome);
    if (!this.open.at(-1)?.absorb(outcome)) this.open.push(outcome);
    if (this.isFull(this.weight.outcomes)) this.seal();
    else this.deadline ??= setTimeout(() => this.seal(), this.interval);
  }

  /** Returns a promise if an outcome that changes the store is not committed yet. It resolves once those added so far are. */
  commitEarlierOutcomes(): Promise<void> | undefined {
    const { lastUncommittedIndex } = this;
    if (this.committedCount > lastUncommittedIndex) {
      return undefined;
    }
    this.seal();
    return this.completion.until(() => this.committedCount > lastUncommittedIndex, this.closed);
  }

  /** Call in the order of sealing, once the store has committed or rejected each outcome of a batch. */
  markCommitted({ outcomes }: Weight): void {
    this.committedCount += outcomes;
    this.completion.notify();
  }

  private cut(): SealedBatch<O> {
    const batch = { outcomes: this.open, weight: this.weight, sealedAt: performance.now() };
    [this.open, this.weight] = [[], nothing()];
    clearTimeout(this.deadline);
    this.deadline = undefined;
    this.underway++;
    return batch;
  }

  private weigh(outcome: O): void {
    let bytes = 0;
    for (const { body } of outcome.outputs) bytes += body.length;
    for (const [, value] of outcome.writes) bytes += value?.length ?? 0;
    addTo(this.weight, 1, outcome.outputs.length, bytes);
    addTo(this.pending, 1, outcome.outputs.length, bytes);
  }

  /** Nothing else is ready to run. Behind other checkpoints, waiting for more costs little and saves work. */
  rest(): void {
    const isBacklog = this.pending.outcomes >= BACKLOG.outcomes;
    if (this.underway < (isBacklog ? BACKLOG.checkpoints : EAGER_CHECKPOINTS)) this.seal();
  }

  /** Resolves once every outcome added so far is acknowledged. */
  flush(): Promise<void> {
    const target = this.completed + this.pending.outcomes;
    this.seal();
    return this.completion.until(() => this.completed >= target, this.closed);
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<SealedBatch<O>> {
    const requests = this.requests[Symbol.asyncIterator]();
    while (!(await requests.next()).done) {
      // After the promise continuations of this turn, which may add more.
      await new Promise((resolve) => process.nextTick(resolve));
      this.requests.take();
      if (this.open.length > 0) yield this.cut();
    }
  }

  /** Call in the order of sealing. */
  complete({ outcomes, outputs, bytes }: Weight): void {
    addTo(this.pending, -outcomes, -outputs, -bytes);
    this.underway--;
    this.completed += outcomes;
    this.completion.notify();
  }

  private seal(): void {
    if (this.open.length > 0 && this.requests.length === 0) this.requests.push(true);
  }
}

function addTo(weight: Weight, outcomes: number, outputs: number, bytes: number): void {
  weight.outcomes += outcomes;
  weight.outputs += outputs;
  weight.bytes += bytes;
}
