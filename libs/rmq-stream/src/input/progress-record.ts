import type { Journal } from '../checkpoint/journal.js';
import { KEYS } from '../checkpoint/keys.js';
import type { Position, Receipt, Write } from '../checkpoint/outcome.js';
import { serialize } from '../core/serial.js';
import type { ItemOutcome } from '../processing/item-outcome.js';

/**
 * Records in a checkpoint that a stream input has made progress since its probation began. The crash log
 * is in the broker and learns of that some round trips later. Without this record, one crash in that
 * interval and one at the next start would be a crash loop.
 */
export class ProgressRecord implements Position<ItemOutcome> {
  private readonly key: string;
  private state: 'inactive' | 'awaiting-oldest' | 'awaiting-result' = 'inactive';
  private isInStore = false;
  private oldestReceipt: Receipt | undefined;

  /** `activity` is the input's name in the crash log. */
  constructor(
    private readonly journal: Pick<Journal, 'get' | 'forget'>,
    activity: string,
  ) {
    this.key = KEYS.progressOf(activity);
  }

  /** Returns whether the store has a record of progress that the crash log may not reflect. */
  async load(): Promise<boolean> {
    this.isInStore = (await this.journal.get(this.key)) !== undefined;
    return this.isInStore;
  }

  /** Call when a probation begins. */
  startTracking(): void {
    this.state = 'awaiting-oldest';
    this.oldestReceipt = undefined;
  }

  /** Identifies the input's oldest record. Results of later records are no progress until it is done. */
  setOldestReceipt(receipt: Receipt | undefined): void {
    this.oldestReceipt = receipt;
  }

  /** Call when the probation has ended successfully. */
  markOldestDone(): void {
    if (this.state === 'awaiting-oldest') {
      this.state = 'awaiting-result';
    }
  }

  /** Call once the crash log has the successful end of the probation. */
  stopTracking(): void {
    if (this.isInStore) {
      this.journal.forget(this.key);
      this.isInStore = false;
    }
    this.state = 'inactive';
  }

  writesAfter(outcomes: readonly ItemOutcome[]): Write[] {
    return this.isProgress(outcomes) ? [[this.key, serialize(true)]] : [];
  }

  committed(outcomes: readonly ItemOutcome[]): void {
    if (this.isProgress(outcomes)) {
      this.state = 'inactive';
      this.isInStore = true;
    }
  }

  private isProgress(outcomes: readonly ItemOutcome[]): boolean {
    if (this.state === 'awaiting-oldest' && this.oldestReceipt) {
      return outcomes.some(({ receipt }) => receipt === this.oldestReceipt);
    }
    return this.state === 'awaiting-result';
  }
}
