import type { Message } from 'amqplib';
import type { ConsumerChannel, Delivery } from '../core/broker.js';
import { unavailable } from '../core/errors.js';
import { quote, sortable } from '../core/text.js';
import { sleep } from '../core/waiting.js';
import type { WatchedChannel } from './channel.js';
import { untraced } from './internals.js';

/** The broker starts holding back at 32 unanswered commands. */
const BURST = 16;
const CATCH_UP = 250;

export class RabbitConsumerChannel implements ConsumerChannel {
  readonly lost: AbortSignal = this.watched.lost;
  private consumerTag: string | undefined;
  private consumers = 0;
  private prefetch = 1;
  private burst = 0;
  private lastSettledAt = 0;

  constructor(private readonly watched: WatchedChannel) {}

  async consume(
    queue: string,
    prefetch: number,
    onDelivery: (delivery: Delivery) => void,
    args?: Record<string, unknown>,
  ): Promise<void> {
    const receive = (message: Message | null): void => {
      if (message) return onDelivery(message);
      this.watched.lose(
        unavailable(
          `RabbitMQ cancelled the consumer of queue ${quote(queue)}: the queue was deleted, ` +
            'its node is down, or a message was held past the consumer timeout',
        ),
      );
    };
    this.prefetch = prefetch;
    // A prefetch applies only to consumers that start after it.
    await this.ping();
    // RabbitMQ 3 returns the messages of a channel's consumers in the order of their tags.
    const consumerTag = `rmq-stream.${sortable(++this.consumers)}`;
    await this.watched.call(
      (it) => untraced(it)(queue, receive, { consumerTag, arguments: args }),
      queue,
    );
    this.consumerTag = consumerTag;
  }

  async get(queue: string): Promise<Delivery | undefined> {
    return (await this.watched.call((channel) => channel.get(queue), queue)) || undefined;
  }

  async cancel(): Promise<void> {
    const tag = this.consumerTag;
    if (tag === undefined) return;
    this.consumerTag = undefined;
    await this.watched.call((channel) => channel.cancel(tag));
  }

  ack(delivery: Delivery, multiple: boolean): void {
    this.settle(() => this.watched.channel.ack(delivery as Message, multiple));
  }

  reject(delivery: Delivery, multiple: boolean): void {
    this.settle(() => this.watched.channel.nack(delivery as Message, multiple, false));
  }

  requeue(delivery: Delivery): void {
    // From RabbitMQ 4.3, basic.nack does not count towards a delivery limit.
    this.settle(() => this.watched.channel.reject(delivery as Message, true));
  }

  async ping(): Promise<void> {
    await this.watched.call((channel) => channel.prefetch(this.prefetch));
  }

  /** A channel holds acknowledgements back while a quorum queue is behind, and drops them if it closes. */
  async close(): Promise<void> {
    const wait = this.lastSettledAt + CATCH_UP - performance.now();
    if (this.burst >= BURST && wait > 0) await sleep(wait, this.lost);
    await this.watched.close();
  }

  /** On a closing channel amqplib throws, and the broker delivers the message again. */
  private settle(send: () => void): void {
    const now = performance.now();
    this.burst = now - this.lastSettledAt < CATCH_UP ? this.burst + 1 : 1;
    this.lastSettledAt = now;
    try {
      if (!this.lost.aborted) send();
    } catch {
      this.watched.lose(unavailable('The connection to RabbitMQ is closing'));
    }
  }
}
