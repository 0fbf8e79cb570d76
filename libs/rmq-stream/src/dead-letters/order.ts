import type { Delivery } from '../core/broker.js';
import { type DeadLetter, SEQUENCE_HEADER } from './letter.js';

/** A dead letter's position in the order of failure. */
export type SortKey = readonly [failedAt: string, sequence: number];

/** The key before every other. */
export const FIRST_KEY: SortKey = ['', 0];

/** A dead letter, with the messages that carry it. */
export interface QueuedLetter {
  readonly letter: DeadLetter;
  readonly deliveries: readonly Delivery[];
  readonly sortKey: SortKey;
}

/** A message from another program has no time of failure, and stays behind the one with `previousKey`. */
export function getSortKey(letter: DeadLetter, delivery: Delivery, previousKey: SortKey): SortKey {
  if (!letter.failedAt) {
    return previousKey;
  }
  return [letter.failedAt, Number(delivery.properties.headers?.[SEQUENCE_HEADER]) || 0];
}

/**
 * Sorts in place by time of failure. The queue's own order does not last: a quorum queue puts what
 * a reader returns behind what an earlier reader returned.
 */
export function sortByFailure(letters: QueuedLetter[]): QueuedLetter[] {
  return letters.sort(({ sortKey: [timeA, sequenceA] }, { sortKey: [timeB, sequenceB] }) => {
    if (timeA === timeB) {
      return sequenceA - sequenceB;
    }
    return timeA < timeB ? -1 : 1;
  });
}
