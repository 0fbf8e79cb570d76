// Carries admin messages between replicas and the CLI. They go through the broker, since that is the one thing they all reach.
import { randomBytes } from 'node:crypto';
import type { Broker, ConsumerChannel, PublisherChannel } from '../core/broker.js';
import { Condition } from '../core/condition.js';
import { RmqStreamError } from '../core/errors.js';
import { names } from '../core/names.js';
import { cannotWrite, publishNote } from '../core/note.js';
import { atMost, childOf, ignore, onAbort } from '../core/waiting.js';
import type { Keyring } from './keyring.js';
import { PendingRequest } from './pending-request.js';
import {
  type Answer,
  decodeMessage,
  encodeMessage,
  type Question,
  type SendMessage,
} from './protocol.js';
import { type RequestHandler, RequestServer } from './request-server.js';

const PREFETCH = 100;
const OWN_QUEUE = {
  durable: false,
  exclusive: true,
  arguments: { 'x-queue-type': 'classic', 'x-max-length': 10_000 },
};

/** A replica of format version 1 ignores a hello. It replies to this empty request, so a pause cannot miss it unnoticed. */
const VERSION_PROBE = {
  format: 1,
  kind: 'question',
  question: { about: 'sources', scopes: [], withDetails: false },
  isVersionProbe: true,
} as const;

/** Returns the distinct errors of `answers`. */
export function listErrors(answers: readonly Answer<unknown>[]): string[] {
  return [...new Set(answers.flatMap(({ error }) => error ?? []))];
}

/** For a change that every replica has to apply. Throws if one of `answers` is an error. */
export function requireAll(answers: readonly Answer<unknown>[]): void {
  const failures = answers.filter(({ error }) => error !== undefined);
  if (failures.length === 0) {
    return;
  }
  throw new RmqStreamError(
    failures.some((answer) => answer.isUnauthenticated) ? 'ACCESS_REFUSED' : 'BROKER_UNAVAILABLE',
    `${answers.length - failures.length} of ${answers.length} replicas confirmed the change. ${listErrors(failures).join(' ')}`,
  );
}

export interface Patience {
  /** Milliseconds in which a replica must reply to the hello. */
  readonly hearing: number;
  /** Milliseconds that one which has then gets for its answer. */
  readonly answering: number;
}

/** One party's queue and channels. It ends with its connection. */
export class Intercom {
  readonly lost: AbortSignal;
  /** By their `number`. */
  private readonly requests = new Map<number, PendingRequest<unknown>>();
  private readonly changed = new Condition();
  private server: RequestServer | undefined;
  private publisher: PublisherChannel | undefined;

  private constructor(
    private readonly broker: Broker,
    private readonly queue: string,
    private readonly consumer: ConsumerChannel,
    private readonly keyring: Keyring,
  ) {
    this.lost = consumer.lost;
  }

  /** With `handler`, it serves the requests about `scopes`. Its queue is named after the first of them. */
  static async open(
    broker: Broker,
    scopes: readonly string[],
    keyring: Keyring,
    handler?: RequestHandler,
  ): Promise<Intercom> {
    const queue = names.admin(scopes[0]!, randomBytes(6).toString('hex'));
    await broker.declareQueue(queue, OWN_QUEUE);
    try {
      for (const exchange of handler ? scopes.map((scope) => names.admin(scope)) : []) {
        await broker.declareExchange(exchange, { type: 'fanout', autoDelete: true });
        await broker.bind(queue, { exchange, routingKey: '' });
      }
      const intercom = new Intercom(broker, queue, await broker.openConsumer(), keyring);
      intercom.server = handler && new RequestServer(queue, keyring, handler, intercom.send);
      await intercom.consumer.consume(queue, PREFETCH, (delivery) => {
        intercom.consumer.ack(delivery, false);
        // A reply that cannot be published ends as a timeout of its client.
        intercom.receive(delivery.content).catch(ignore);
      });
      return intercom;
    } catch (error) {
      await broker.deleteQueue(queue).catch(ignore);
      throw error;
    }
  }

  /** Asks every other replica that reads the source. One that fails authentication or times out is given with an error. */
  async ask<T>(
    scope: string,
    question: Question,
    { hearing, answering }: Patience,
  ): Promise<Answer<T>[]> {
    const exchange = names.admin(scope);
    if (!(await this.broker.hasExchange(exchange))) return [];
    const request = new PendingRequest<T>(question, this.queue, this.keyring, this.send);
    const { number, nonce } = request;
    const over = childOf(this.lost);
    this.requests.set(number, request);
    try {
      await this.publish(exchange, '', encodeMessage(this.queue, number, { kind: 'hello', nonce }));
      await this.publish(exchange, '', encodeMessage(this.queue, number, VERSION_PROBE));
      await atMost(hearing, new Promise<void>((resolve) => onAbort(over.signal, resolve)));
      await atMost(
        answering,
        this.changed.until(() => request.isSettled, over.signal),
      );
      return request.getAnswers(answering);
    } finally {
      over.abort();
      this.requests.delete(number);
    }
  }

  async close(): Promise<void> {
    await Promise.all([this.consumer.close(), this.publisher?.close()]);
    await atMost(1000, this.broker.deleteQueue(this.queue));
  }

  private async receive(content: Buffer): Promise<void> {
    const message = decodeMessage(content);
    if (!message || message.from === this.queue) {
      return;
    }
    const recipient = this.requests.get(message.number) ?? this.server;
    await recipient?.handleMessage(message);
    this.changed.notify();
  }

  private readonly send: SendMessage = (queue, number, fields) =>
    this.publish('', queue, encodeMessage(this.queue, number, fields));

  private async publish(exchange: string, routingKey: string, body: Buffer): Promise<void> {
    if (!this.publisher || this.publisher.lost.aborted) {
      const opened = await this.broker.openPublisher();
      // Another call may have opened one meanwhile.
      if (this.publisher && !this.publisher.lost.aborted) await opened.close();
      else this.publisher = opened;
    }
    const output = { routingKey, body, properties: { contentType: 'application/json' } };
    const refusal = await publishNote(this.publisher, output, exchange);
    if (refusal && refusal.kind !== 'unroutable')
      throw cannotWrite({ ...refusal, output: { ...output, routingKey: routingKey || exchange } });
  }
}
