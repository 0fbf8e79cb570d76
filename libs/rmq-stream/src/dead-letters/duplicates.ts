import { createHash } from 'node:crypto';
import type { Delivery } from '../core/broker.js';
import type { Mover } from './mover.js';
import type { QueuedLetter } from './order.js';

interface Duplicate {
  /** A delivery tag of the first copy. */
  readonly firstTag: number;
  readonly deliveries: readonly Delivery[];
}

/**
 * Finds the second copies of dead letters during one read of their queue. A copy is left by a reader
 * that dies while it renews, and by a publish that is repeated after a lost confirm.
 */
export class Duplicates {
  private readonly firstTags = new Map<string, number>();
  private pending: Duplicate[] = [];

  constructor(private readonly mover: Mover) {}

  /** Returns whether this is the first copy of its dead letter. */
  admit({ letter, deliveries }: QueuedLetter): boolean {
    // Equal messages from another program have equal IDs, and are no copies.
    if (!letter.failedAt) {
      return true;
    }
    const identity = createHash('sha256')
      .update(JSON.stringify([letter.id, letter.failedAt, letter.queue]))
      .update(letter.body)
      .digest('base64');
    const firstTag = this.firstTags.get(identity);
    if (firstTag === undefined) {
      this.firstTags.set(identity, deliveries[0]!.fields.deliveryTag);
      return true;
    }
    const withoutContent = deliveries.map(({ fields }) => ({
      fields,
      content: Buffer.alloc(0),
      properties: {},
    }));
    this.pending.push({ firstTag, deliveries: withoutContent });
    return false;
  }

  /** Deletes each copy for whose first copy's delivery tag `isRedundant` is true. */
  discardWhere(isRedundant: (firstTag: number) => boolean): void {
    const remaining: Duplicate[] = [];
    for (const duplicate of this.pending) {
      if (isRedundant(duplicate.firstTag)) {
        this.mover.discard(duplicate.deliveries);
      } else {
        remaining.push(duplicate);
      }
    }
    this.pending = remaining;
  }
}
