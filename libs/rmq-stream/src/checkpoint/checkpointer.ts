import type { IdWrite, Rejection, StoreTransaction, TransactionFailure } from '../core/store.js';
import { limiter } from '../core/waiting.js';
import { type Dedup, isOutdated } from '../state/dedup.js';
import { PackClaim } from '../state/pack-marks.js';
import type { Collector, SealedBatch, Weight } from './collector.js';
import { encodeCommitRecord } from './commit-record.js';
import type { Journal } from './journal.js';
import { entriesOf, type Outbox, type OutboxEntry } from './outbox.js';
import type { Outcome, Position, Receipt, Write } from './outcome.js';

/** What the store has made of a sealed batch. */
export interface Verdicts<O> {
  readonly committed: readonly O[];
  /** Another replica has recorded their IDs. They have left no trace in the store. */
  readonly rejected: readonly O[];
}

/** What is left to do for a committed batch. It holds no outcome, so that those are collected young. */
export interface Checkpoint {
  readonly entries: readonly OutboxEntry[];
  readonly receipts: readonly (Receipt | undefined)[];
  /** By member. */
  readonly counts: readonly ({ messages: number; outputs: number } | undefined)[];
  readonly weight: Weight;
  readonly sealedAt: number;
}

/** Where a task's checkpoints are kept. A task without a store has none. */
export interface CheckpointStorage {
  readonly journal: Journal;
  readonly outbox: Outbox;
}

/** A transaction was rolled back, since another replica has recorded the IDs of `outcomes`. */
export interface RejectedOutcomes<O> {
  readonly kind: 'rejected';
  readonly outcomes: readonly O[];
}

/** The rejection of outcomes that rest on a cached ID which is known to have changed. */
const OUTDATED: Rejection = { kind: 'ids', keys: [] };

/** Commits the outcomes of one task, and acknowledges their inputs once their outputs are safe. */
export class Checkpointer<O extends Outcome> {
  private readonly packMutex = limiter(1);

  constructor(
    readonly collector: Collector<O>,
    private readonly storage: CheckpointStorage | undefined,
    readonly dedup: Dedup | undefined,
    private readonly positions: readonly Position<O>[],
    private readonly onCompleted: (checkpoint: Checkpoint) => void,
  ) {}

  /** Makes the outcomes durable in one write, with their outputs as the outbox. */
  async commit({
    outcomes,
    weight,
    sealedAt,
  }: SealedBatch<O>): Promise<{ verdicts: Verdicts<O>; checkpoint: Checkpoint }> {
    const rejected = new Set<O>();
    for (let committed = outcomes; ; committed = committed.filter((it) => !rejected.has(it))) {
      const entries = entriesOf(committed);
      const rejection = this.storage && (await this.write(this.storage, committed, entries));
      if (rejection) {
        for (const outcome of this.findRejected(committed, rejection)) {
          if (outcome.sharesOutputs) {
            // This ends the lease, so that the whole batch is redelivered and deduplicated again.
            throw new Error('Another replica has recorded an ID of a batch that called send()');
          }
          rejected.add(outcome);
        }
        continue;
      }
      const receipts = committed.map((it) => this.receiptOf(it));
      const counts: { messages: number; outputs: number }[] = [];
      for (const { member, count, published } of committed) {
        const own = (counts[member] ??= { messages: 0, outputs: 0 });
        own.messages += count;
        own.outputs += published;
      }
      const checkpoint = { entries, receipts, counts, weight, sealedAt };
      return { verdicts: { committed, rejected: [...rejected] }, checkpoint };
    }
  }

  /**
   * Commits the outcomes of one handler call in its transaction, beside other commits. The caller must
   * then add them to the collector, whose checkpoint takes their outputs over. Returns `undefined` on success.
   */
  async commitTransaction(
    transaction: StoreTransaction,
    outcomes: readonly O[],
  ): Promise<RejectedOutcomes<O> | TransactionFailure | undefined> {
    const { journal } = this.storage!;
    const recordKey = journal.createRecordKey();
    const updates = this.positions.flatMap((position) => position.listUpdates?.(outcomes) ?? []);
    const record: Write = [recordKey, encodeCommitRecord(entriesOf(outcomes), updates)];
    const writes = new Map([...outcomes.flatMap((outcome) => outcome.writes), record]);
    const failure = await this.writeIds(outcomes, (ids) =>
      journal.commitTransaction(transaction, { recordKey, ids, writes }),
    );
    if (failure?.kind === 'ids') {
      return { kind: 'rejected', outcomes: this.findRejected(outcomes, failure) };
    }
    for (const outcome of failure ? [] : outcomes) {
      outcome.recordKey = recordKey;
    }
    return failure;
  }

  /** Call in the order of the commits. */
  acknowledge(checkpoint: Checkpoint): void {
    for (const receipt of checkpoint.receipts) receipt?.settle();
    if (checkpoint.receipts.length > 0) this.onCompleted(checkpoint);
    this.collector.complete(checkpoint.weight);
  }

  /** Once a dead message's delivery is acknowledged, any copy that comes later was sent on purpose. */
  private receiptOf({ receipt, count, acknowledgementKey: key }: O): Receipt | undefined {
    if (count > 1) return { settle: () => receipt?.settle(undefined, count) };
    if (key === undefined) return receipt;
    const note = (): void => this.storage!.journal.noteId(key);
    return { settle: () => (receipt ? receipt.settle(note) : note()) };
  }

  private async write(
    { journal, outbox }: CheckpointStorage,
    outcomes: readonly O[],
    entries: readonly OutboxEntry[],
  ): Promise<Rejection | undefined> {
    if (outcomes.length === 0) return undefined;
    const uncommitted = outcomes.filter(({ recordKey }) => recordKey === undefined);
    const rejection = await this.writeIds(uncommitted, (ids) => {
      const writes = new Map(this.positions.flatMap((it) => it.writesAfter(outcomes)));
      const expectedKeys: string[] = [];
      for (const { recordKey, writes: ownWrites } of outcomes) {
        if (recordKey === undefined) {
          ownWrites.forEach(([key, value]) => writes.set(key, value));
        } else if (!writes.has(recordKey)) {
          writes.set(recordKey, undefined);
          expectedKeys.push(recordKey);
        }
      }
      outbox.add(entries, writes);
      return journal.commit({ ids, writes, expectedKeys });
    });
    if (rejection) return rejection;
    for (const position of this.positions) position.committed(outcomes);
    return undefined;
  }

  /** Calls `commit` with the ID writes of `outcomes`, and updates the cached IDs if it succeeds. */
  private writeIds<Failure>(
    outcomes: readonly O[],
    commit: (ids: readonly IdWrite[]) => Promise<Failure | undefined>,
  ): Promise<Failure | Rejection | undefined> {
    const write = async (): Promise<Failure | Rejection | undefined> => {
      if (outcomes.some(({ idChange }) => isOutdated(idChange))) {
        return OUTDATED;
      }
      const recorded = this.dedup?.prepare(outcomes);
      const failure = await commit(recorded?.ids ?? []);
      if (!failure) {
        recorded?.committed();
      }
      return failure;
    };
    // The records of a pack share one ID, whose new value depends on the last commit.
    const hasPack = outcomes.some(({ idChange }) => idChange instanceof PackClaim);
    return hasPack ? this.packMutex(write) : write();
  }

  /** Evicts the rejected IDs from the cache, and returns the uncommitted outcomes that rest on them. */
  private findRejected(outcomes: readonly O[], { keys }: Rejection): O[] {
    keys.forEach((key) => this.dedup!.evict(key));
    const keySet = new Set(keys);
    return outcomes.filter(
      ({ recordKey, idChange }) => recordKey === undefined && isOutdated(idChange, keySet),
    );
  }
}
