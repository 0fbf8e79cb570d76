import type { QueueSpec } from '../core/broker.js';
import { Fifo } from '../core/fifo.js';
import { asDelivered } from '../core/header-values.js';
import type { Output } from '../core/message.js';

export interface Stored extends Output {
  readonly exchange: string;
  /** Its place in the queue, and its offset in a stream. */
  readonly position: number;
  returns: number;
  /** The delivery count that it had in the quorum queue which dead-lettered it. */
  readonly carried: number;
}

export interface Consumer {
  credit: number;
  /** The next offset to read, in a stream. */
  cursor: number;
  deliver(message: Stored): void;
  cancelled(): void;
}

const DEFAULT_DELIVERY_LIMIT = 20;

/** A classic, quorum or stream queue, as far as the library relies on one. */
export class MemoryQueue {
  readonly consumers = new Set<Consumer>();
  readonly arguments: Readonly<Record<string, unknown>>;
  private readonly ready = new Fifo<Stored>();
  /** Served first. A quorum queue has them in the order in which they came back. */
  private readonly returned = new Fifo<Stored>();
  private readonly log: Stored[] = [];
  private readonly deliveryLimit: number;
  private count = 0;
  private scheduled = false;

  constructor(spec: QueueSpec) {
    const stated = Number(spec.arguments?.['x-delivery-limit'] ?? DEFAULT_DELIVERY_LIMIT);
    this.deliveryLimit = spec.unlimitedReturns || stated < 0 ? Infinity : stated;
    this.arguments = spec.arguments ?? {};
  }

  get type(): unknown {
    return this.arguments['x-queue-type'] ?? 'classic';
  }

  get depth(): number {
    return this.returned.length + this.ready.length + this.log.length;
  }

  /** False if the queue is full and refuses. */
  enqueue(exchange: string, { routingKey, body, properties }: Output, carried = 0): boolean {
    const credit = [...this.consumers].reduce((sum, consumer) => sum + consumer.credit, 0);
    if (this.arguments['x-message-ttl'] === 0 && credit === 0) return true;
    // A quorum queue starts to refuse only once it is over its limit.
    const slack =
      this.type === 'quorum' && this.arguments['x-overflow'] === 'reject-publish' ? 1 : 0;
    if (
      this.returned.length + this.ready.length - credit - slack >=
      Number(this.arguments['x-max-length'] ?? Infinity)
    ) {
      if (this.arguments['x-overflow'] === 'reject-publish') return false;
      this.next();
    }
    (this.type === 'stream' ? this.log : this.ready).push({
      exchange,
      routingKey,
      body,
      properties: { ...properties, headers: properties.headers && asDelivered(properties.headers) },
      position: this.count++,
      returns: 0,
      carried: this.type === 'quorum' ? carried : 0,
    });
    this.wake();
    return true;
  }

  /** Gives the messages that are over the delivery limit, and have left the queue. */
  giveBack(messages: Stored[]): Stored[] {
    if (this.type === 'stream') return [];
    for (const message of messages) message.returns++;
    const isSpent = ({ returns }: Stored): boolean =>
      this.type === 'quorum' && returns > this.deliveryLimit;
    const inOrder =
      this.type === 'quorum'
        ? messages
        : [...messages, ...this.returned.drain()].sort((a, b) => a.position - b.position);
    for (const message of inOrder) if (!isSpent(message)) this.returned.push(message);
    this.wake();
    return messages.filter(isSpent);
  }

  /** Where a stream consumer with this `x-stream-offset` starts. The log keeps no times, so a time means all of it. */
  cursorFor(offset: unknown): number {
    if (typeof offset === 'number') return offset;
    return offset === 'next' ? this.count : offset === 'last' ? Math.max(0, this.count - 1) : 0;
  }

  wake(): void {
    if (this.scheduled) return;
    this.scheduled = true;
    queueMicrotask(() => {
      this.scheduled = false;
      for (let gave = true; gave;)
        gave = this.active.filter((consumer) => this.feed(consumer)).length > 0;
    });
  }

  next(): Stored | undefined {
    return this.returned.shift() ?? this.ready.shift();
  }

  private get active(): Consumer[] {
    return [...this.consumers].slice(0, this.arguments['x-single-active-consumer'] ? 1 : undefined);
  }

  private feed(consumer: Consumer): boolean {
    const message =
      consumer.credit > 0 && (this.type === 'stream' ? this.log[consumer.cursor] : this.next());
    if (!message) return false;
    consumer.credit--;
    consumer.cursor++;
    consumer.deliver(message);
    return true;
  }
}
