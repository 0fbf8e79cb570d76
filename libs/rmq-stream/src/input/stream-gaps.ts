// AMQP 0-9-1 delivers neither a stream's tracking chunks nor its first offset, so skipped offsets need evidence.
import { sleep } from '../core/waiting.js';

/** The broker refreshes a stream's offset count every 5 s. */
const COUNT_REFRESH_MS = 7000;
const POLL_INTERVAL_MS = 500;

/** What the broker reports about a stream over AMQP. An offset is undefined if the stream has no message. */
export interface StreamStatistics {
  readOldestOffset(): Promise<number | undefined>;
  readNewestOffset(): Promise<number | undefined>;
  /** The retained offsets, those of tracking chunks included. */
  readOffsetCount(): Promise<number | undefined>;
}

/** Consecutive offsets for which a consumer received no message. */
export interface SkippedOffsets {
  readonly first: number;
  readonly last: number;
  /** Whether the same consumer received the message before them. */
  readonly isWithinSubscription: boolean;
}

/**
 * Returns false if `skipped` held only tracking chunks, and true if retention may have deleted a message there.
 *
 * A stream with tracking data starts each segment with a tracking chunk. A deleted message would be
 * followed by that chunk, so in such a stream a single skipped offset is never a message.
 */
export async function mayHaveDeletedMessages(
  skipped: SkippedOffsets,
  statistics: StreamStatistics,
  signal: AbortSignal,
): Promise<boolean> {
  const oldestOffset = await statistics.readOldestOffset();
  if (oldestOffset !== undefined && oldestOffset <= skipped.first) {
    return false;
  }
  if (skipped.last > skipped.first) {
    return true;
  }
  const newestOffset = await statistics.readNewestOffset();
  const deadline = performance.now() + COUNT_REFRESH_MS;
  while (performance.now() < deadline) {
    await sleep(POLL_INTERVAL_MS, signal);
    signal.throwIfAborted();
    if ((await statistics.readNewestOffset()) !== newestOffset) {
      // The count of a growing stream is always stale. But the broker lets an open consumer skip only
      // whole segments, and a segment has more than one offset unless one message exceeds the segment size.
      return !skipped.isWithinSubscription;
    }
  }
  return !(await hasTrackingChunks(statistics));
}

/** Compares the broker's count with the range of the messages. The stream must have been idle for `COUNT_REFRESH_MS`. */
async function hasTrackingChunks(statistics: StreamStatistics): Promise<boolean> {
  const oldestOffset = await statistics.readOldestOffset();
  const offsetCount = (await statistics.readOffsetCount()) ?? 0;
  const newestOffset = await statistics.readNewestOffset();
  if (oldestOffset === undefined || newestOffset === undefined) {
    return oldestOffset === newestOffset && offsetCount > 0;
  }
  return offsetCount > newestOffset - oldestOffset + 1;
}
