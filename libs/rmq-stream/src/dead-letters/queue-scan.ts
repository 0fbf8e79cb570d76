import type { Broker, ConsumerChannel, Delivery } from '../core/broker.js';
import { browse } from '../topology/browse.js';
import { Duplicates } from './duplicates.js';
import { BUFFER_BYTES, estimateBytes, LimitGuard } from './limit-guard.js';
import { isProbe, LimitProbe } from './limit-probe.js';
import type { Mover } from './mover.js';
import { FIRST_KEY, getSortKey, type QueuedLetter, sortByFailure } from './order.js';
import { Assembler } from './parts.js';

/** Sorted dead letters go to the visitor in batches that grow to this size, so that it can stop early. */
const MAX_BATCH_SIZE = 1000;
const FIRST_BATCH_SIZE = 8;

/** What one reader of a dead-letter queue works with. */
export interface ScanSetup {
  readonly queue: string;
  readonly sourceQueue: string;
  readonly broker: Broker;
  readonly channel: ConsumerChannel;
  readonly mover: Mover;
  /** The number of messages in the queue at the start. */
  readonly messageCount: number;
}

/** What a scan does with the dead letters. */
export interface ScanVisitor {
  /** May remove dead letters through the scan's `Mover`. The rest stay in the queue. */
  readonly visit: (letters: QueuedLetter[]) => unknown;
  readonly onProgress?: ((seen: number, total: number) => void) | undefined;
  /** Once it aborts, `visit` is not called again. */
  readonly signal?: AbortSignal | undefined;
}

/** One read of a dead-letter queue, which shows each dead letter once and leaves the queue's order as it is. */
export class QueueScan {
  private readonly assembler: Assembler;
  private readonly duplicates: Duplicates;
  private readonly guard: LimitGuard;
  /** Delivery tags of the dead letters that the visitor has removed. */
  private readonly removedTags = new Set<number>();
  private buffered: QueuedLetter[] = [];
  private bufferedBytes = 0;
  private lastKey = FIRST_KEY;
  private batchSize = FIRST_BATCH_SIZE;
  private readCount = 0;
  private reportedCount = 0;
  private holdsRedelivered = false;
  private isStopped = false;
  private failure: { readonly error: unknown } | undefined;

  constructor(
    private readonly setup: ScanSetup,
    private readonly visitor: ScanVisitor,
  ) {
    const { queue, sourceQueue, broker, channel, mover } = setup;
    this.assembler = new Assembler(sourceQueue);
    this.duplicates = new Duplicates(mover);
    this.guard = new LimitGuard(mover, new LimitProbe(broker, channel, queue));
  }

  /** Rejects with the visitor's error, if any, once the dead letters are safe. */
  async run(): Promise<void> {
    const { channel, queue, messageCount } = this.setup;
    for await (const round of browse(channel, queue, messageCount)) {
      await this.readRound(round);
      // Only messages that were returned before can be out of order, and they come first.
      if (!round.at(-1)!.fields.redelivered || this.bufferedBytes > BUFFER_BYTES) {
        await this.flushBuffer();
      }
      // To return only some of those would reorder them, and the guard needs the whole queue.
      if (this.isStopped && !this.holdsRedelivered) {
        break;
      }
    }
    await this.flushBuffer();
    await this.guard.add(this.assembler.unfinished);
    // After a renewal during the scan, what looks like a second copy may be the renewed one.
    const mayHaveReadRenewed = this.guard.hasRenewed;
    if ((await this.guard.finish()) && !mayHaveReadRenewed) {
      this.duplicates.discardWhere(() => true);
    }
    if (this.failure) {
      throw this.failure.error;
    }
  }

  private async readRound(round: readonly Delivery[]): Promise<void> {
    this.readCount += round.length;
    for (const delivery of round) {
      try {
        this.readDelivery(delivery);
      } catch (error) {
        this.fail(error);
        await this.retain([delivery]);
      }
    }
  }

  private readDelivery(delivery: Delivery): void {
    if (isProbe(delivery)) {
      this.setup.mover.discard([delivery]);
      return;
    }
    const assembled = this.assembler.add(delivery);
    if (!assembled) {
      return;
    }
    this.lastKey = getSortKey(assembled.letter, delivery, this.lastKey);
    const queued = { ...assembled, sortKey: this.lastKey };
    if (this.duplicates.admit(queued)) {
      this.buffered.push(queued);
      this.bufferedBytes += estimateBytes(queued.deliveries);
    }
  }

  private async flushBuffer(): Promise<void> {
    const letters = sortByFailure(this.buffered);
    this.buffered = [];
    this.bufferedBytes = 0;
    do {
      const batch = letters.splice(0, this.batchSize);
      this.batchSize = Math.min(MAX_BATCH_SIZE, this.batchSize * FIRST_BATCH_SIZE);
      await this.visitBatch(batch, this.readCount - letters.length);
      const deliveries = batch.flatMap((queued) => queued.deliveries);
      for (const { fields } of deliveries) {
        if (this.setup.mover.hasTaken(fields.deliveryTag)) {
          this.removedTags.add(fields.deliveryTag);
        }
      }
      this.duplicates.discardWhere((firstTag) => this.removedTags.has(firstTag));
      await this.retain(deliveries);
    } while (letters.length > 0);
  }

  private async visitBatch(batch: QueuedLetter[], seenCount: number): Promise<void> {
    if (this.isStopped) {
      return;
    }
    const { visit, onProgress, signal } = this.visitor;
    try {
      await visit(batch);
      if (seenCount > this.reportedCount) {
        this.reportedCount = seenCount;
        onProgress?.(seenCount, this.setup.messageCount);
      }
      this.isStopped = signal?.aborted ?? false;
    } catch (error) {
      this.fail(error);
    }
  }

  private retain(deliveries: readonly Delivery[]): Promise<void> {
    this.holdsRedelivered ||= deliveries.some(
      ({ fields }) => fields.redelivered && !this.removedTags.has(fields.deliveryTag),
    );
    return this.guard.add(deliveries);
  }

  private fail(error: unknown): void {
    this.failure ??= { error };
    this.isStopped = true;
  }
}
