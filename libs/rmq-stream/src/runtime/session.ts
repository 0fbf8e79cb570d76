import type { Checkpointer, Verdicts } from '../checkpoint/checkpointer.js';
import type { Mailbox } from '../core/mailbox.js';
import type { Counts } from '../core/telemetry.js';
import { abortable, atMost, ignore, whenAborted } from '../core/waiting.js';
import type { Input } from '../input/input.js';
import type { WindowProgress } from '../input/window-progress.js';
import type { OutboxRelay } from '../output/relay.js';
import type { Deferrals } from '../processing/deferrals.js';
import type { ItemOutcome } from '../processing/item-outcome.js';
import type { Loader } from '../processing/loader.js';
import { type Arrival, isBatch } from '../processing/record.js';
import type { Retries } from '../processing/retries.js';
import type { Scheduler } from '../processing/scheduler.js';
import type { TransactionRunner } from '../processing/transaction-runner.js';
import type { Feed } from './feed.js';
import type { SessionControl } from './session-control.js';
import type { TaskLease } from './task-lease.js';

/** The steps that a message passes, in their order. */
export interface Stages {
  /** By member. */
  readonly feeds: readonly Feed[];
  readonly inputs: readonly Input[];
  readonly inbox: Mailbox<Arrival>;
  readonly loader: Loader;
  readonly scheduler: Scheduler;
  /** By member. */
  readonly failures: readonly { readonly retries: Retries; readonly deferrals: Deferrals }[];
  readonly transactions: TransactionRunner;
  readonly checkpointer: Checkpointer<ItemOutcome>;
  /** Loads the item of an outcome again, whose ID another replica has recorded. */
  readonly reload: (outcome: ItemOutcome) => void;
  readonly relay: OutboxRelay;

  readonly windows: WindowProgress | undefined;
}

/** For the last commit of a task that has lost its lock. The next owner delivers the outputs. */
const COMMIT_PATIENCE = 1000;

/** A task's work from one start to the next pause, stop or loss. All that it holds is uncommitted. */
export class Session {
  private completedSinceTick = false;
  private ending: 'stopped' | 'ended' = 'stopped';

  constructor(
    readonly stages: Stages,
    private readonly control: SessionControl,
    private readonly lease: TaskLease,
    private readonly counts: readonly Counts[],
  ) {}

  /** A message's whole way. The three loops overlap, and each keeps the order. */
  private flow(): Promise<unknown> {
    const { inputs, inbox, loader, scheduler, checkpointer, relay } = this.stages;

    // 1. Read: the inputs put records in the inbox.
    const reading = inputs.map((input) => input.run((record) => this.receive(record)));

    const process = async (): Promise<void> => {
      for await (const records of inbox) {
        // 2. Load: find each record's handler, key and ID, and read the store once for all of them.
        for await (const items of loader.load(records)) {
          // 3. Process: run the handlers. Each item's outcome goes to the collector.
          scheduler.submit(items);
        }
      }
    };

    const checkpoint = async (): Promise<void> => {
      let previous: Promise<void> | undefined;
      for await (const batch of checkpointer.collector) {
        // 4. Commit: IDs, state and outputs become durable together, unless a transaction has made them so.
        const { checkpoint, verdicts } = await checkpointer.commit(batch);
        this.afterCommit(verdicts);
        checkpointer.collector.markCommitted(batch.weight);
        // 5. Publish the outputs, and 6. acknowledge the inputs once the broker has confirmed.
        previous = Promise.all([previous, relay.publish(checkpoint.entries)]).then(() => {
          checkpointer.acknowledge(checkpoint);
          this.afterAcknowledgement();
        });
        previous.catch(this.lease.fail);
      }
    };

    process().catch(this.control.fail);
    checkpoint().catch(this.lease.fail);
    return Promise.all(reading.map((it) => it.then(this.control.stop, this.control.lose)));
  }

  get isIdle(): boolean {
    const { inputs } = this.stages;
    return !this.control.draining.aborted && inputs.every((it) => it.isIdle) && this.hasNoWork;
  }

  /** Resolves when the session has wound down. Rejects if a channel or the lease was lost. */
  async run(): Promise<'stopped' | 'ended'> {
    const { inputs, scheduler, transactions, checkpointer } = this.stages;
    const { control } = this;
    try {
      const reading = this.flow();
      await whenAborted(control.draining);
      // Running work is seen through even if the channel is gone, so that its attempts count on.
      await scheduler.stopped(control.abandoned).catch(ignore);
      await abortable(reading, control.abandoned).catch(ignore);
      control.abandon();
      const flushed = transactions
        .waitForCommits(control.closed)
        .then(() => checkpointer.collector.flush());
      await abortable(flushed, this.lease.lost).catch(async (error: unknown) => {
        await atMost(COMMIT_PATIENCE, flushed);
        throw error;
      });
      control.throwIfLost();
      return this.ending;
    } finally {
      control.close();
      // The consumer stays until now, so that all it holds returns to the queue in order.
      await Promise.all(inputs.map((input) => input.close()));
    }
  }

  /** Tells whether the time counts towards retention: it does while messages are taken as they come. */
  tick(elapsed: number): boolean {
    const { feeds, inputs } = this.stages;
    const isMoving =
      feeds.every(({ messages }) => messages.isFlowing) &&
      (this.hasNoWork || this.completedSinceTick);
    this.completedSinceTick = false;
    if (this.control.draining.aborted) return false;
    for (const input of inputs) input.tick(elapsed);
    return isMoving;
  }

  private get hasNoWork(): boolean {
    const { inbox, scheduler, checkpointer } = this.stages;
    return inbox.isIdle && scheduler.isIdle && checkpointer.collector.isIdle;
  }

  private receive(arrival: Arrival): void {
    const counts = this.counts[arrival.member]!;
    if (isBatch(arrival)) counts.received += arrival.size;
    else if (arrival.dueKey === undefined && !arrival.wait) counts.received++;
    this.stages.inbox.push(arrival);
  }

  private afterCommit({ committed, rejected }: Verdicts<ItemOutcome>): void {
    const { loader, reload } = this.stages;
    for (const { item, kind, member, count } of committed) {
      const counts = this.counts[member]!;
      loader.release(item);
      if (kind === 'dead') counts.deadLetters++;
      else if (kind === 'deferred' && !item.record.wait) counts.deferred++;
      else if (kind === 'duplicate') counts.duplicates++;
      else if (kind === 'done' && !item.isDue) counts.processed += count;
    }
    rejected.forEach(reload);
  }

  private afterAcknowledgement(): void {
    const { loader, scheduler } = this.stages;
    this.completedSinceTick = true;
    scheduler.pump();
    if (!loader.hasEnded || !this.hasNoWork || this.control.draining.aborted) return;
    this.ending = 'ended';
    this.control.stop();
  }
}
