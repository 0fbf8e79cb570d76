import { randomUUID } from 'node:crypto';
import type { Broker, ConsumerChannel, Delivery, PublisherChannel } from '../core/broker.js';
import { newerFormat } from '../core/errors.js';
import { PERSISTENT } from '../core/message.js';
import { cannotWrite, publishNote } from '../core/note.js';
import { quote } from '../core/text.js';
import { atMost, ignore, stopped } from '../core/waiting.js';
import { ensureQueue, KEEPING } from '../topology/ensure.js';

const FORMAT = 1;
/** Counts that nobody has cleared are dropped, oldest first, past this many. */
const MOST_COUNTS = 4096;
/** An activity's end is written this much later, unless the next one's start takes it along. */
const LAZY_WAIT = 10;

interface Token {
  readonly format: number;
  /** The process that wrote it, and a number that tells its tokens apart. */
  readonly writer: readonly [id: string, serial: number];
  readonly active: readonly string[];
  readonly crashes: readonly (readonly [activity: string, count: number])[];
  readonly prefetches: readonly (readonly [scope: string, size: number])[];
  /** Every value of `retry.delayed` that the app has had. Absent if there is none. */
  readonly delaysMs?: readonly number[];
}

interface Channels {
  readonly consumer: ConsumerChannel;
  readonly publisher: PublisherChannel;
}

/**
 * Counts how many processes have died in the middle of an activity, with no store. While one is
 * under way, the process holds an unacknowledged token message that names it. A token that the
 * broker redelivers to another process tells of a crash. Otherwise the token waits in its queue.
 */
export class CrashLog {
  private readonly id = randomUUID();
  private readonly active = new Set<string>();
  private readonly crashes = new Map<string, number>();
  private readonly cleared = new Set<string>();
  private readonly prefetches = new Map<string, number>();
  private readonly ownPrefetches = new Map<string, number>();
  private readonly delaysMs = new Set<number>();
  private channels: Channels | undefined;
  private held: { delivery: Delivery; active: string } | undefined;
  private serial = 0;
  private closed = false;
  private next: Promise<void> | undefined;
  private last: Promise<unknown> = Promise.resolve();
  private lazy: NodeJS.Timeout | undefined;

  constructor(
    private readonly broker: Broker,
    readonly queue: string,
  ) {}

  ensure(): Promise<void> {
    return ensureQueue(this.broker, this.queue, undefined, KEEPING);
  }

  /** Returns the number of live replicas, each of which keeps one idle consumer on this queue. */
  async countReplicas(): Promise<number> {
    return (await this.broker.inspectQueue(this.queue))?.consumers ?? 0;
  }

  /** Resolves, once the broker has confirmed, with the crashes since the activity last succeeded. */
  async begin(activity: string): Promise<number> {
    this.active.add(activity);
    const isWritten = !this.next && this.held?.active === JSON.stringify([...this.active]);
    try {
      if (!isWritten || this.channels?.consumer.lost.aborted) await this.save();
    } catch (error) {
      this.end(activity, false);
      throw error;
    }
    return this.cleared.has(activity) ? 0 : (this.crashes.get(activity) ?? 0);
  }

  end(activity: string, succeeded: boolean): void {
    if (!this.active.delete(activity) && !succeeded) return;
    if (succeeded) this.cleared.add(activity);
    this.lazy ??= setTimeout(() => void this.save().catch(ignore), LAZY_WAIT);
  }

  /** What a source without a store may have held. It is known while an activity is under way. */
  prefetchOf(scope: string): number | undefined {
    return (this.ownPrefetches.get(scope) ?? this.prefetches.get(scope)) || undefined;
  }

  setPrefetch(scope: string, size: number | undefined): Promise<void> {
    this.ownPrefetches.set(scope, size ?? 0);
    return this.save();
  }

  /** Adds values of `retry.delayed` to the next token, since AMQP cannot list the delay queues. */
  addDelays(delaysMs: readonly number[]): void {
    for (const delayMs of delaysMs) {
      this.delaysMs.add(delayMs);
    }
  }

  /** Returns the values of `retry.delayed` of this process, of other replicas and of earlier releases. */
  async readDelays(): Promise<number[]> {
    await this.save();
    return [...this.delaysMs];
  }

  /** `tidy` writes what has ended, so that it is not taken for a crash. */
  async close(tidy: boolean): Promise<void> {
    if (tidy) await this.flush();
    clearTimeout(this.lazy);
    this.closed = true;
    if (tidy) await this.channels?.consumer.close();
  }

  /** Writes what has ended, unless the broker is slow to take it. */
  flush(): Promise<unknown> {
    return atMost(1000, this.lazy ? this.save() : this.last);
  }

  save(): Promise<void> {
    this.next ??= this.last.then(() => {
      clearTimeout(this.lazy);
      this.next = this.lazy = undefined;
      return this.write();
    });
    this.last = this.next.catch(() => this.dropChannels());
    return this.next;
  }

  /** Replaces every token in the queue with one that has all their counts. */
  private async write(): Promise<void> {
    if (this.closed) throw stopped();
    const { consumer, publisher } = await this.openChannels();
    const replaced = this.held ? [this.held.delivery] : [];
    this.held = undefined;
    // Between its own activities, what a process knows may be outdated by other replicas.
    if (replaced.length === 0) this.crashes.clear();
    let found = replaced.length === 0 ? await consumer.get(this.queue) : undefined;
    while (!this.held) {
      for (; found; found = await consumer.get(this.queue)) replaced.push(this.merge(found));
      const token = this.newToken();
      const body = Buffer.from(JSON.stringify(token));
      const properties = { contentType: 'application/json', deliveryMode: PERSISTENT };
      const refusal = await publishNote(publisher, { routingKey: this.queue, body, properties });
      if (refusal) throw cannotWrite(refusal);
      if (token.active.length === 0) break;
      // Another replica may have taken it, or have put its own ahead of it.
      found = await consumer.get(this.queue);
      if (found?.content.equals(body))
        this.held = { delivery: found, active: JSON.stringify(token.active) };
    }

    for (const delivery of replaced) consumer.ack(delivery, false);
    // If the process died before these had left it, the old tokens would blame what has ended.
    if (replaced.length > 0) await consumer.ping();
  }

  private merge(delivery: Delivery): Delivery {
    const token = JSON.parse(delivery.content.toString()) as Token;
    if (token.format !== FORMAT) throw newerFormat(quote(this.queue), token.format, FORMAT);
    const counts = new Map(token.crashes);
    if (delivery.fields.redelivered && token.writer[0] !== this.id)
      for (const activity of token.active) counts.set(activity, (counts.get(activity) ?? 0) + 1);
    for (const [activity, count] of counts)
      this.crashes.set(activity, Math.max(count, this.crashes.get(activity) ?? 0));
    for (const [scope, size] of token.prefetches) this.prefetches.set(scope, size);
    this.addDelays(token.delaysMs ?? []);
    return delivery;
  }

  private newToken(): Token {
    for (const activity of this.cleared) this.crashes.delete(activity);
    this.cleared.clear();
    return {
      format: FORMAT,
      writer: [this.id, this.serial++],
      active: [...this.active],
      crashes: [...this.crashes].slice(-MOST_COUNTS),
      prefetches: [...new Map([...this.prefetches, ...this.ownPrefetches])],
      ...(this.delaysMs.size > 0 && { delaysMs: [...this.delaysMs] }),
    };
  }

  private async openChannels(): Promise<Channels> {
    const { consumer, publisher } = this.channels ?? {};
    if (consumer?.lost.aborted || publisher?.lost.aborted) await this.dropChannels();
    if (this.channels) return this.channels;
    await this.ensure();
    const opened = await this.broker.openPublisher();
    return (this.channels = { publisher: opened, consumer: await this.broker.openConsumer() });
  }

  private async dropChannels(): Promise<void> {
    const { channels } = this;
    this.channels = this.held = undefined;
    await Promise.all([channels?.consumer.close(), channels?.publisher.close()]);
  }
}
