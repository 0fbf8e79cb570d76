import type { Broker, ConsumerChannel, Delivery, PublisherChannel } from '../core/broker.js';
import { RmqStreamError } from '../core/errors.js';
import type { Output } from '../core/message.js';
import { describe, quote } from '../core/text.js';

export interface Move {
  readonly output: Output;
  readonly deliveries: readonly Delivery[];
}

/** Takes letters from their queue: for good, or once a message that stands for them is confirmed. */
export class Mover {
  /** How many messages it has taken, less the copies that it has put back. */
  removed = 0;
  private readonly takenTags = new Set<number>();
  private readonly publishers = new Map<string | undefined, PublisherChannel>();

  constructor(
    private readonly queue: string,
    private readonly channel: ConsumerChannel,
    private readonly brokerOf: (connection?: string) => Broker,
  ) {}

  /** Whether the delivery with this tag has been acknowledged. */
  hasTaken(deliveryTag: number): boolean {
    return this.takenTags.has(deliveryTag);
  }

  discard(deliveries: readonly Delivery[]): void {
    for (const delivery of deliveries) {
      this.channel.ack(delivery, false);
      this.takenTags.add(delivery.fields.deliveryTag);
    }
    this.removed += deliveries.length;
  }

  /** Gives, for each move, why it failed or nothing. */
  async move(
    moves: readonly Move[],
    exchange: string,
    connection: string | undefined,
  ): Promise<(string | undefined)[]> {
    if (moves.length === 0) return [];
    let publisher = this.publishers.get(connection);
    try {
      if (!publisher || publisher.lost.aborted)
        publisher = await this.brokerOf(connection).openPublisher();
    } catch (error) {
      return moves.map(() => describe(error));
    }
    this.publishers.set(connection, publisher);
    const refusals = await publisher.publish(
      exchange,
      moves.map(({ output }) => output),
    );
    const reasons = new Map(refusals.map(({ output, reason }) => [output, reason]));
    this.discard(moves.flatMap((it) => (reasons.has(it.output) ? [] : it.deliveries)));
    return moves.map(({ output }) => reasons.get(output));
  }

  /** Puts other messages in the same queue, and takes these once all of those are confirmed. */
  async replace(outputs: readonly Output[], deliveries: readonly Delivery[]): Promise<void> {
    const errors = await this.move(
      outputs.map((output) => ({ output, deliveries: [] })),
      '',
      undefined,
    );
    const error = errors.find(Boolean);
    if (error)
      throw new RmqStreamError(
        'BROKER_UNAVAILABLE',
        `Cannot write to ${quote(this.queue)}: ${error}`,
      );
    this.discard(deliveries);
    this.removed -= outputs.length;
  }

  /** Replaces those that are still held with copies that have not been read. Returns whether all were. */
  async renew(deliveries: readonly Delivery[]): Promise<boolean> {
    const moves = deliveries
      .filter((delivery) => !this.hasTaken(delivery.fields.deliveryTag))
      .map((it) => {
        const headers = { ...it.properties.headers, 'x-delivery-count': undefined, CC: undefined };
        const properties = { ...it.properties, userId: undefined, headers };
        return {
          output: { routingKey: this.queue, body: it.content, properties },
          deliveries: [it],
        };
      });
    const errors = await this.move(moves, '', undefined);
    this.removed -= errors.filter((it) => it === undefined).length;
    return errors.every((error) => error === undefined);
  }

  async close(): Promise<void> {
    await Promise.all([...this.publishers.values()].map((publisher) => publisher.close()));
  }
}
