import type { Channel } from 'amqplib';
import { RmqStreamError, unavailable } from '../core/errors.js';
import { describe, quote } from '../core/text.js';
import { atMost, ignore, within } from '../core/waiting.js';
import type { Connection } from './connector.js';

/** A call on a classic queue whose node is down can hang for a minute. */
const CALL_DEADLINE = 10_000;

const CODES = new Map([
  [403, 'ACCESS_REFUSED'],
  [404, 'NOT_FOUND'],
  [406, 'TOPOLOGY_CONFLICT'],
] as const);

/** How RabbitMQ begins a 404 for a queue that exists and cannot be reached. A missing one begins with "no queue". */
const UNREACHABLE_QUEUE = /^(home node |queue '|failed to perform operation on )/;

/** Returns the AMQP reply code of an error from amqplib. */
export function getReplyCode(error: unknown): unknown {
  return (Object(error) as { code?: unknown }).code;
}

/** The broker's own sentence, under the library's code for it. */
export function translate(error: unknown): RmqStreamError {
  if (error instanceof RmqStreamError) return error;
  const text = describe(error);
  const sentence = /with message "(?:[A-Z_]+ - )?(.*)"$/s.exec(text)?.[1] ?? text;
  const replyCode = getReplyCode(error);
  const isUnreachable = replyCode === 404 && UNREACHABLE_QUEUE.test(sentence);
  const code = isUnreachable ? undefined : CODES.get(replyCode as 403);
  return new RmqStreamError(code ?? 'BROKER_UNAVAILABLE', `RabbitMQ: ${sentence}`, {
    cause: error,
  });
}

export function majorVersion({ connection }: Channel): number {
  return parseInt(connection.serverProperties.version);
}

/** `queue` is what the call is about. One without a leader gives no answer, and the operator needs its name. */
export function answered<T>(call: Promise<T>, queue?: string): Promise<T> {
  return within(CALL_DEADLINE, call, () => {
    const about = queue === undefined ? '' : ` about the queue ${quote(queue)}`;
    return unavailable(`RabbitMQ did not answer${about} in ${CALL_DEADLINE / 1000} s`);
  });
}

/** A channel that knows why it closed. */
export class WatchedChannel<C extends Channel = Channel> {
  private readonly loss = new AbortController();
  private closed = false;
  readonly lost: AbortSignal = this.loss.signal;

  constructor(
    readonly channel: C,
    readonly connection: Connection,
  ) {
    channel.on('error', (error) => this.lose(translate(error)));
    // Ahead of amqplib's own listener, which fails the pending confirms.
    channel.prependListener('close', () => {
      this.closed = true;
      this.lose(
        (connection.lost.reason as Error | undefined) ??
          unavailable('RabbitMQ closed the connection'),
      );
    });
  }

  lose(reason: Error): void {
    this.loss.abort(reason);
  }

  async call<T>(operation: (channel: C) => T | Promise<T>, queue?: string): Promise<T> {
    try {
      return await answered(Promise.resolve(operation(this.channel)), queue);
    } catch (error) {
      throw translate(this.lost.aborted ? this.lost.reason : error);
    }
  }

  async close(): Promise<void> {
    this.lose(unavailable('The channel was closed'));
    if (this.closed) return;
    this.closed = true;
    await atMost(
      1000,
      Promise.resolve()
        .then(() => this.channel.close())
        .catch(ignore),
    );
  }
}
