import type { Journal } from '../checkpoint/journal.js';
import type { Position, Write } from '../checkpoint/outcome.js';
import type { PositionUpdate } from '../checkpoint/position-update.js';
import type { Broker, Delivery } from '../core/broker.js';
import { Condition } from '../core/condition.js';
import { RmqStreamError } from '../core/errors.js';
import type { HealthReporter } from '../core/health.js';
import { LIMITS } from '../core/limits.js';
import { serialize } from '../core/serial.js';
import type { Chunk, StreamStart } from '../core/stream-protocol.js';
import { digest, quote } from '../core/text.js';
import type { SourceConfig } from '../options/endpoint-schemas.js';
import type { ItemOutcome } from '../processing/item-outcome.js';
import { gather } from '../topology/browse.js';
import {
  mayHaveDeletedMessages,
  type SkippedOffsets,
  type StreamStatistics,
} from './stream-gaps.js';

export interface Saved {
  /** Set by a seek, so that what is read again gives outputs with new IDs. */
  readonly salt?: string | undefined;
  /** When the source first attached, for `from: 'next'`. */
  readonly since: number;
  /** Where a seek has led. For `from: 'last'`, where the last chunk began when the source first attached. */
  readonly start?: number | 'first';
  /** Everything up to this message is committed. The digest shows a stream that was made anew. */
  readonly through?: { readonly offset: number; readonly digest: string };
  /** Later records that are committed too, by offset. */
  readonly beyond: Map<number, number[]>;
}

/** How long a stream may take to show the message that was last read. */
const ANCHOR_PATIENCE = 10_000;

/** What `x-stream-offset` takes for a start. */
export function startArguments(start: StreamStart): Record<string, unknown> {
  return {
    'x-stream-offset':
      typeof start === 'object' ? { '!': 'timestamp', value: Number(start) / 1000 } : start,
  };
}

export function offsetOf(delivery: Delivery): number {
  return Number(delivery.properties.headers?.['x-stream-offset']);
}

export interface StreamIdentity extends NonNullable<SourceConfig['stream']> {
  readonly broker: Broker;
  readonly queue: string;
  /** The command that gives up the store. */
  readonly reset: string;
  /** Where the store has its offset. */
  readonly key: string;
  readonly member: number;
  readonly draining: AbortSignal;
}

/** How far a stream has been committed. It is part of each checkpoint, so no IDs are needed. */
export class StreamOffsets implements Position<ItemOutcome> {
  /** Whether the message at the saved offset, which reading starts with, has yet to come. */
  awaitsAnchor = false;
  /** Delivered and not wholly committed, in order. */
  private readonly open: { offset: number; records: number; body: Buffer }[] = [];
  private anchorWait = 0;
  private last: number | undefined;
  private proposed: { saved: Saved; passed: number } | undefined;
  private attached = false;
  /** Whether the current consumer has received a message. */
  private hasReceived = false;
  /** Offsets below this one are in chunks that `verifyChunk` has checked. */
  private verifiedEndOffset = 0;

  private constructor(
    private readonly stream: StreamIdentity,
    private readonly health: HealthReporter,
    private saved: Saved,
  ) {
    const from = saved.start ?? stream.from;
    this.last = saved.through?.offset ?? (typeof from === 'number' ? from - 1 : undefined);
    this.awaitsAnchor = saved.through !== undefined;
  }

  static async load(
    stream: StreamIdentity,
    journal: Journal,
    now: number,
    health: HealthReporter,
  ): Promise<StreamOffsets> {
    let saved = await journal.get<Saved>(stream.key);
    const isFirst = !saved;
    saved ??= { since: now, beyond: new Map() };
    const needsStart = stream.from === 'last' && !saved.through && saved.start === undefined;
    if (needsStart) saved = { ...saved, start: (await peek(stream, 'last', 1))[0] ?? 'first' };
    if (isFirst || needsStart) await journal.put({ [stream.key]: saved });
    const offsets = new StreamOffsets(stream, health, saved);
    offsets.attached = !isFirst;
    return offsets;
  }

  get salt(): string | undefined {
    return this.saved.salt;
  }

  /** Where a new consumer starts. */
  resume(): StreamStart {
    const from = this.saved.start ?? this.stream.from;
    // After the first time, "next" must not skip what arrived while the app was down.
    const start = from === 'next' && this.attached ? this.saved.since : from;
    this.attached = true;
    this.hasReceived = false;
    if (this.last !== undefined) return Math.max(0, this.last + (this.awaitsAnchor ? 0 : 1));
    const isTime = typeof from === 'object' || start !== from;
    // Over AMQP the broker takes whole seconds.
    return isTime ? new Date(Math.floor(Number(start) / 1000) * 1000) : start;
  }

  /** Call while a consumer is open. It fails if the stream does not show the message that was last read. */
  tick(elapsed: number, fail: (error: Error) => void): void {
    this.anchorWait = this.awaitsAnchor ? this.anchorWait + elapsed : 0;
    if (this.anchorWait > ANCHOR_PATIENCE) fail(this.replaced());
  }

  /** A check to await before the message is taken, if its offset is not the expected one. */
  verify(offset: number, body: Buffer): Promise<void> | undefined {
    const { through } = this.saved;
    if (this.awaitsAnchor && offset === through?.offset && digest(body, 8) !== through.digest)
      return Promise.reject(this.replaced());
    this.awaitsAnchor = false;
    const isWithinSubscription = this.hasReceived;
    this.hasReceived = true;
    if (this.last === undefined || offset <= this.last + 1) return undefined;
    if (offset < this.verifiedEndOffset) return undefined;
    const skipped = { first: this.last + 1, last: offset - 1, isWithinSubscription };
    this.last = offset - 1;
    return this.checkGap(skipped);
  }

  /**
   * Call before a chunk's messages are taken. The stream protocol delivers every retained chunk, so
   * the offsets that it skips were deleted. Throws for those, unless `onGap` is 'continue'.
   */
  verifyChunk({ firstOffset, endOffset, count }: Chunk): void {
    const isTracking = count === 0;
    const anchorOffset = this.awaitsAnchor ? this.saved.through?.offset : undefined;
    if (anchorOffset !== undefined && anchorOffset < firstOffset) {
      this.awaitsAnchor = false;
    } else if (anchorOffset !== undefined && anchorOffset < endOffset && isTracking) {
      throw this.replaced();
    }
    this.verifiedEndOffset = endOffset;
    if (this.last === undefined) {
      return;
    }
    if (firstOffset > this.last + 1) {
      this.reportGap(this.last + 1, firstOffset - 1);
    }
    this.last = Math.max(this.last, (isTracking ? endOffset : firstOffset) - 1);
  }

  private replaced(): RmqStreamError {
    const { queue, reset } = this.stream;
    return new RmqStreamError(
      'STORE_MISMATCH',
      `The stream ${quote(queue)} does not hold the message that was last read, at offset ` +
        `${this.saved.through?.offset}. If it was deleted and made again, run: ${reset}`,
    );
  }

  /** Notes a message. Gives the indexes of its records that are committed already, or `true` if all are. */
  arrive(offset: number, body: Buffer, records: number): readonly number[] | true | undefined {
    if (this.last !== undefined && offset <= this.last) return true;
    this.last = offset;
    this.open.push({ offset, records, body });
    return this.saved.beyond.size > 0 ? this.saved.beyond.get(offset) : undefined;
  }

  writesAfter(outcomes: readonly ItemOutcome[]): Write[] {
    const { open } = this;
    const beyond = new Map([...this.saved.beyond].map(([offset, done]) => [offset, [...done]]));
    let passed = 0;
    for (const { item, member, count } of outcomes) {
      const { offset, batch, index = 0 } = item.record;
      if (member !== this.stream.member || offset === undefined) continue;
      if (open[passed]?.offset === offset && (!batch || count === batch.size)) {
        passed += batch ? 1 : count;
        continue;
      }
      for (let at = 0; at < count; at++) {
        const [message, record] = batch ? [offset, index + at] : [offset + at, 0];
        if (!beyond.get(message)?.push(record)) beyond.set(message, [record]);
      }
    }
    for (
      let next;
      (next = open[passed]) && beyond.get(next.offset)?.length === next.records;
      passed++
    )
      beyond.delete(next.offset);
    const last = open[passed - 1];
    const through = last
      ? { offset: last.offset, digest: digest(last.body, 8) }
      : this.saved.through;
    this.proposed = { saved: { ...this.saved, through, beyond }, passed };
    return [[this.stream.key, serialize(this.proposed.saved)]];
  }

  listUpdates(outcomes: readonly ItemOutcome[]): PositionUpdate[] {
    const { key, member } = this.stream;
    return outcomes.flatMap(({ item: { record } }): PositionUpdate[] => {
      const { offset, batch, index = 0 } = record;
      const isOwn = record.member === member && offset !== undefined;
      return isOwn ? [{ kind: 'offset', key, offset, index: batch ? index : 0 }] : [];
    });
  }

  committed(): void {
    this.saved = this.proposed!.saved;
    this.open.splice(0, this.proposed!.passed);
  }

  /** How many messages the stream has beyond the last one that was delivered. */
  async lag(): Promise<number> {
    const newest = await this.readNewestOffset();
    return newest === undefined || this.last === undefined
      ? Infinity
      : Math.max(0, newest - this.last);
  }

  private async checkGap(skipped: SkippedOffsets): Promise<void> {
    const { stream } = this;
    const statistics: StreamStatistics = {
      readOldestOffset: async () => (await peek(stream, 'first', 1))[0],
      readNewestOffset: () => this.readNewestOffset(),
      readOffsetCount: async () => (await stream.broker.inspectQueue(stream.queue))?.messages,
    };
    if (await mayHaveDeletedMessages(skipped, statistics, stream.draining)) {
      this.reportGap(skipped.first, skipped.last);
    }
  }

  private async readNewestOffset(): Promise<number | undefined> {
    return (await peek(this.stream, 'last', LIMITS.prefetch)).at(-1);
  }

  private reportGap(firstOffset: number, lastOffset: number): void {
    const { queue, onGap } = this.stream;
    const text = `Retention has deleted offsets ${firstOffset} to ${lastOffset} of the stream ${quote(queue)} before they were read`;
    if (onGap === 'continue') return this.health.notice('gap', text);
    throw new RmqStreamError(
      'STORE_MISMATCH',
      `${text}. To go on without them, set stream.onGap to 'continue'`,
    );
  }
}

/** The offsets that a new consumer is sent at once. */
export async function peek(
  { broker, queue }: Pick<StreamIdentity, 'broker' | 'queue'>,
  from: StreamStart,
  prefetch: number,
): Promise<number[]> {
  const channel = await broker.openConsumer();
  const offsets: number[] = [];
  const arrived = new Condition();
  const note = (delivery: Delivery): void => {
    offsets.push(offsetOf(delivery));
    arrived.notify();
  };
  try {
    await channel.consume(queue, prefetch, note, startArguments(from));
    await gather(() => offsets.length, 1, arrived, channel.lost);
    await channel.ping();
    return offsets;
  } finally {
    await channel.close();
  }
}
