import type { ConfirmChannel, Message } from 'amqplib';
import type { PublisherChannel, Refusal } from '../core/broker.js';
import type { Output } from '../core/message.js';
import { checkProperties } from '../core/properties.js';
import { describe, quote } from '../core/text.js';
import type { WatchedChannel } from './channel.js';
import { checkPublishingChannel, publishAll, tuning } from './internals.js';

type Verdict = Omit<Refusal, 'output'>;

/** The most that the properties other than headers can add to a header frame. */
const OTHER_PROPERTIES_BYTES = 2600;
const AMQPLIB_TABLE_BYTES = 65_536;

/** Half a character, as a cut through an emoji leaves it, comes back from the broker as U+FFFD. */
function returnKey(exchange: string, routingKey: string, messageId: string | undefined): string {
  return JSON.stringify([exchange, routingKey, messageId].map((it) => it?.toWellFormed()));
}

export class RabbitPublisherChannel implements PublisherChannel {
  readonly lost: AbortSignal = this.watched.lost;
  /**
   * A return comes before its confirm and carries no sequence number. Each is kept with the count
   * of messages published by then, and stands for all of those that look like it: if a user gives
   * two outputs one ID, the doubt ends in a repeat and not in a loss.
   */
  private readonly returns = new Map<string, number>();
  private readonly headerBytes: number;
  private published = 0;
  private unconfirmed = 0;

  constructor(private readonly watched: WatchedChannel<ConfirmChannel>) {
    checkPublishingChannel(watched.channel);
    this.headerBytes = tuning(watched.channel).frameMax - OTHER_PROPERTIES_BYTES;
    watched.channel.on('return', ({ fields, properties }: Message) => {
      this.returns.set(
        returnKey(fields.exchange, fields.routingKey, properties.messageId as string | undefined),
        this.published,
      );
    });
  }

  get blocked(): string | undefined {
    return this.watched.connection.blocked;
  }

  publish(exchange: string, outputs: readonly Output[]): Promise<Refusal[]> {
    if (this.lost.aborted) {
      return Promise.resolve(outputs.map((output) => ({ output, ...this.interruption(output) })));
    }
    return new Promise((resolve) => {
      const refusals: Refusal[] = [];
      let left = outputs.length;
      const settle = (index: number, verdict: Verdict | undefined): void => {
        if (verdict) refusals[index] = { output: outputs[index]!, ...verdict };
        if (--left === 0) resolve(refusals.filter(Boolean));
        if (--this.unconfirmed === 0 && this.returns.size > 0) this.returns.clear();
      };
      if (left === 0) return resolve([]);
      this.unconfirmed += left;
      publishAll(
        this.watched.channel,
        exchange,
        outputs,
        (output, index) => {
          const verdict = this.screen(output);
          if (verdict) return void settle(index, verdict);
          const sequence = ++this.published;
          return (error) => settle(index, this.judge(exchange, output, sequence, error));
        },
        (index, error) => {
          const kind =
            (error as Error).name === 'IllegalOperationError' ? 'interrupted' : 'impossible';
          settle(index, { kind, reason: describe(error) });
        },
      );
    });
  }

  close(): Promise<void> {
    return this.watched.close();
  }

  /** Stops what the broker would answer by closing the channel or the connection. */
  private screen({ body, properties }: Output): Verdict | undefined {
    const { sizeLimit } = this.watched.connection;
    if (body.length > sizeLimit) {
      const reason = `its ${body.length} bytes are over the broker's max_message_size of ${sizeLimit}`;
      return { kind: 'impossible', reason, sizeLimit };
    }
    if (this.headerBytes >= AMQPLIB_TABLE_BYTES) return undefined;
    try {
      checkProperties(properties, this.headerBytes);
      return undefined;
    } catch (error) {
      return { kind: 'impossible', reason: describe(error) };
    }
  }

  private judge(
    exchange: string,
    output: Output,
    sequence: number,
    error: Error | null,
  ): Verdict | undefined {
    if (error) {
      if (this.lost.aborted) return this.interruption(output);
      return {
        kind: 'full',
        reason: 'the broker refuses messages; the queue is full or its node is down',
      };
    }
    if (this.returns.size === 0) return undefined;
    const key = returnKey(exchange, output.routingKey, output.properties.messageId);
    if (sequence > (this.returns.get(key) ?? 0)) return undefined;
    const reason = exchange
      ? `no binding matches the routing key ${quote(output.routingKey)}`
      : `the queue ${quote(output.routingKey)} does not exist`;
    return { kind: 'unroutable', reason };
  }

  /** When one output closed the channel, the broker's text tells which. */
  private interruption(output: Output): Verdict {
    const reason = describe(this.lost.reason);
    const limit = /is larger than (?:configured )?max size (\d+)/.exec(reason)?.[1];
    if (limit) this.watched.connection.sizeLimit = Number(limit);
    const { userId } = output.properties;
    if (userId !== undefined && reason.includes(`user_id property set to '${userId}'`)) {
      return { kind: 'impossible', reason };
    }
    return this.screen(output) ?? { kind: 'interrupted', reason };
  }
}
