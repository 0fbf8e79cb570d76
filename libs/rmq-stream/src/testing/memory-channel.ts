import type { ConsumerChannel, Delivery } from '../core/broker.js';
import { RmqStreamError } from '../core/errors.js';
import { quote } from '../core/text.js';
import { onAbort } from '../core/waiting.js';
import type { Consumer, MemoryQueue, Stored } from './memory-queue.js';
import type { MemoryServer } from './memory-server.js';

interface Held {
  readonly message: Stored;
  readonly queue: MemoryQueue;
  readonly consumer?: Consumer;
}

export class MemoryChannel implements ConsumerChannel {
  readonly lost: AbortSignal;
  private readonly held = new Map<number, Held>();
  private current: { queue: MemoryQueue; consumer: Consumer } | undefined;
  private tags = 0;

  /** `turn` stands for a round trip, and fails once the connection is gone. */
  constructor(
    private readonly server: MemoryServer,
    private readonly loss: AbortController,
    private readonly turn: () => Promise<void>,
  ) {
    this.lost = loss.signal;
    onAbort(this.lost, () => {
      this.detach();
      const held = [...this.held.values()];
      this.held.clear();
      for (const queue of new Set(held.map((it) => it.queue))) {
        const spent = queue.giveBack(
          held.filter((it) => it.queue === queue).map((it) => it.message),
        );
        for (const message of spent) server.deadLetter(queue, message);
      }
    });
  }

  async consume(
    name: string,
    prefetch: number,
    onDelivery: (delivery: Delivery) => void,
    args?: Record<string, unknown>,
  ): Promise<void> {
    await this.ping();
    const queue = this.queue(name);
    const consumer: Consumer = {
      credit: prefetch,
      cursor: queue.cursorFor(args?.['x-stream-offset']),
      deliver: (message) => {
        this.held.set(++this.tags, { message, queue, consumer });
        onDelivery(deliveryOf(message, queue, this.tags));
      },
      cancelled: () =>
        this.loss.abort(
          new RmqStreamError('BROKER_UNAVAILABLE', `The queue ${quote(name)} was deleted`),
        ),
    };
    this.current = { queue, consumer };
    queue.consumers.add(consumer);
    queue.wake();
  }

  async get(name: string): Promise<Delivery | undefined> {
    await this.ping();
    const queue = this.queue(name);
    const message = queue.next();
    if (!message) return undefined;
    this.held.set(++this.tags, { message, queue });
    return deliveryOf(message, queue, this.tags);
  }

  async cancel(): Promise<void> {
    await this.ping();
    this.detach();
  }

  ack(delivery: Delivery, multiple: boolean): void {
    this.settle(delivery, multiple);
  }

  reject(delivery: Delivery, multiple: boolean): void {
    for (const { queue, message } of this.settle(delivery, multiple))
      this.server.deadLetter(queue, message);
  }

  requeue(delivery: Delivery): void {
    for (const { queue, message } of this.settle(delivery, false)) {
      for (const spent of queue.giveBack([message])) {
        this.server.deadLetter(queue, spent);
      }
    }
  }

  async ping(): Promise<void> {
    await this.turn();
    this.lost.throwIfAborted();
  }

  close(): Promise<void> {
    this.loss.abort(new RmqStreamError('BROKER_UNAVAILABLE', 'The channel was closed'));
    return Promise.resolve();
  }

  private queue(name: string): MemoryQueue {
    const queue = this.server.queues.get(name);
    if (!queue)
      this.loss.abort(new RmqStreamError('NOT_FOUND', `There is no queue ${quote(name)}`));
    this.lost.throwIfAborted();
    return queue!;
  }

  private detach(): void {
    this.current?.queue.consumers.delete(this.current.consumer);
    this.current?.queue.wake();
    this.current = undefined;
  }

  private settle({ fields: { deliveryTag } }: Delivery, multiple: boolean): Held[] {
    if (!this.held.has(deliveryTag)) {
      this.loss.abort(
        new RmqStreamError('TOPOLOGY_CONFLICT', `unknown delivery tag ${deliveryTag}`),
      );
      return [];
    }
    const tags = multiple
      ? [...this.held.keys()].filter((tag) => tag <= deliveryTag)
      : [deliveryTag];
    return tags.map((tag) => {
      const one = this.held.get(tag)!;
      this.held.delete(tag);
      if (one.consumer) one.consumer.credit++;
      one.queue.wake();
      return one;
    });
  }
}

function deliveryOf(message: Stored, queue: MemoryQueue, deliveryTag: number): Delivery {
  const { exchange, routingKey, body, properties, returns, carried, position } = message;
  const headers = { ...properties.headers };
  if (queue.type === 'stream') headers['x-stream-offset'] = position;
  const count = returns || carried;
  if (queue.type === 'quorum' && count > 0) headers['x-delivery-count'] = count;
  return {
    content: body,
    properties: { ...properties, headers },
    fields: { exchange, routingKey, deliveryTag, redelivered: count > 0 },
  };
}
