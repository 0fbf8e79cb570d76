import { randomBytes } from 'node:crypto';
import type { Binding, Broker, QueueInfo } from '../core/broker.js';
import { hasCode, RmqStreamError } from '../core/errors.js';
import { MIB } from '../core/limits.js';
import type { Destination, MessageHeaders, Output } from '../core/message.js';
import { describeDestination, exemption, HEADERS, names } from '../core/names.js';
import { cannotWrite } from '../core/note.js';
import { describe, quote } from '../core/text.js';
import { atMost, ignore } from '../core/waiting.js';
import { KEEPING } from '../topology/ensure.js';
import type { Target } from './targets.js';

/** What a staged message says about itself. */
export interface Stamp {
  readonly epoch: string;
  readonly sequence: number;
  /** How many outputs of the same outbox entry follow this one. */
  readonly following: number;
}

/** The limit counts the outputs that the broker's mover has yet to deliver. A census fills the rest. */
export const STAGING_LIMIT = 1440;
/** That of a queue from release 0.1.0, which sends canaries to the sink and so cannot be watched. */
const FIRST_FORM_LIMIT = 20_000;
const FIRST_FORM_LIMIT_BYTES = 256 * MIB;

const UNSTAMPED: Stamp = { epoch: '', sequence: 0, following: 0 };
const PROBE_MESSAGES = 8;

export function readStamp(headers: Record<string, unknown> | undefined): Stamp {
  const text = headers?.[HEADERS.stage];
  if (typeof text !== 'string') return UNSTAMPED;
  const [epoch = '', sequence, following] = text.split(':');
  return { epoch, sequence: Number(sequence) || 0, following: Number(following) || 0 };
}

/**
 * A quorum queue whose dead letters go to the sink. Rejecting a message moves it there in one
 * atomic step of the broker's, with the broker's own confirms and retries. A canary takes the same way to a queue of its own.
 */
export class StagingQueue {
  /** Also that of the fanout exchange through which outputs enter, with the routing keys that they leave with. */
  readonly name: string;
  /** Where canaries arrive. The staging queue would refuse them after a crash, when its returned outputs overfill it. */
  readonly canaries: string;
  isFirstForm = false;
  private readonly destination: Destination;

  constructor(
    private readonly target: Target,
    sourceQueue: string,
    lane: number,
  ) {
    this.destination = target.destination;
    this.name = names.staging(sourceQueue, lane, this.destination);
    this.canaries = names.canaries(this.name);
  }

  private get broker(): Broker {
    return this.target.broker();
  }

  inspect(): Promise<QueueInfo | undefined> {
    return this.broker.inspectQueue(this.name);
  }

  stamp(outputs: readonly Output[], epoch: string, sequence: number): Output[] {
    return outputs.map(({ routingKey, body, properties }, index) => {
      // Several times faster than a spread with a computed key.
      const headers: MessageHeaders = Object.assign({}, properties.headers);
      headers[HEADERS.stage] = `${epoch}:${sequence}:${outputs.length - 1 - index}`;
      return { routingKey, body, properties: { ...properties, headers } };
    });
  }

  /** Creates the queue unless it exists, and binds what belongs to it. */
  async ensure(): Promise<void> {
    const { name, broker } = this;
    const { queue, drops } = this.destination;
    const router = queue === undefined ? names.router(name) : '';
    await this.explained(async () => {
      await this.declare(router);
      await broker.declareExchange(name, { type: 'fanout' });
      await broker.bind(name, { exchange: name, routingKey: '' });
      if (this.isFirstForm) return;
      await broker.declareQueue(this.canaries, KEEPING);
      if (!router) return;
      // A canary must not reach the user's exchange, where a binding might match it.
      await broker.declareExchange(router, { type: 'headers' });
      await broker.bind(this.canaries, this.routing(HEADERS.canary));
      if (!drops) return;
      // It gives every output a route, and keeps none. The key stops a policy from dead-lettering them.
      const discard = names.discard(name);
      const forgetful = {
        'x-queue-type': 'quorum',
        'x-message-ttl': 0,
        'x-dead-letter-exchange': '',
        'x-dead-letter-routing-key': router,
      };
      await broker.declareQueue(discard, { arguments: forgetful });
      await broker.bind(discard, this.routing(HEADERS.stage));
    });
  }

  /** An exchange that is deleted and made again has lost this binding. */
  async bindSink(): Promise<void> {
    if (!this.isFirstForm)
      await this.explained(() =>
        this.broker.bindExchange(this.destination.exchange, this.routing(HEADERS.stage)),
      );
  }

  /**
   * Whether the broker's mover holds nothing, or nothing if that cannot be told. No count over AMQP shows
   * what it holds, but the length limit does: only if it holds none is there room for this many fillers.
   * The queue must have no consumer.
   */
  async isClear(): Promise<boolean | undefined> {
    const found = await this.inspect();
    if (!found || found.messages + found.consumers > 0) return undefined;
    const limit = this.isFirstForm ? FIRST_FORM_LIMIT : STAGING_LIMIT;
    if (await this.takes(this.name, limit)) return true;
    // A policy with a lower limit would give the same answer for an empty queue.
    return (await this.withProbe(limit, (probe) => this.takes(probe, limit))) ? false : undefined;
  }

  async delete(): Promise<void> {
    const { name, broker } = this;
    for (const queue of [name, this.canaries, names.discard(name)]) await broker.deleteQueue(queue);
    for (const exchange of [name, names.router(name)]) await broker.deleteExchange(exchange);
  }

  /**
   * A policy with `overflow: drop-head` beats the queue's argument, and makes releases
   * at-most-once. Policies cannot be read over AMQP, so this overfills a queue of a like name.
   */
  async refuseDropHeadPolicy(): Promise<void> {
    const drops = await this.withProbe(1, (probe) =>
      // Under an alarm no confirm comes, and the probe shows nothing.
      atMost(2000, this.takes(probe, PROBE_MESSAGES)),
    );
    if (!drops) return;
    throw this.refusal(
      'TOPOLOGY_CONFLICT',
      'a policy sets overflow to drop-head, under which the broker can lose released outputs. Exempt ' +
        `the library's queues: ${exemption(100)}`,
    );
  }

  /** Any queue of this name but the two known forms is an error, since a release could discard its outputs. */
  private async declare(router: string): Promise<void> {
    const declareWith = (args: Record<string, unknown>): Promise<void> =>
      this.broker.declareQueue(this.name, {
        ...KEEPING,
        arguments: { ...KEEPING.arguments, 'x-dead-letter-strategy': 'at-least-once', ...args },
      });
    try {
      await declareWith({ 'x-dead-letter-exchange': router, 'x-max-length': STAGING_LIMIT });
      this.isFirstForm = false;
    } catch (conflict) {
      if (!hasCode(conflict, 'TOPOLOGY_CONFLICT')) {
        throw conflict;
      }
      const { exchange, queue, partitions } = this.destination;
      await declareWith({
        'x-dead-letter-exchange': exchange,
        'x-dead-letter-routing-key': partitions ? undefined : queue,
        'x-max-length': FIRST_FORM_LIMIT,
        'x-max-length-bytes': FIRST_FORM_LIMIT_BYTES,
      });
      this.isFirstForm = true;
    }
  }

  private routing(header: string): Binding {
    return {
      exchange: names.router(this.name),
      routingKey: '',
      arguments: { 'x-match': 'all', [header]: null },
    };
  }

  /** Whether the queue takes `count` fillers, and is not over its limit then. A quorum queue says so only to the next publish. */
  private async takes(queue: string, count: number): Promise<boolean> {
    const publisher = await this.broker.openPublisher();
    const filler = canaryFor(queue, '');
    try {
      for (const size of [count, 1]) {
        const [refusal] = await publisher.publish('', new Array<Output>(size).fill(filler));
        if (refusal?.kind === 'full') return false;
        if (refusal) throw cannotWrite(refusal);
      }
      return true;
    } finally {
      await publisher.close();
    }
  }

  private async withProbe<T>(limit: number, work: (probe: string) => Promise<T>): Promise<T> {
    const name = names.probe(`${this.name}.${randomBytes(3).toString('hex')}`);
    const args = { ...KEEPING.arguments, 'x-max-length': limit, 'x-expires': 60_000 };
    await this.explained(() => this.broker.declareQueue(name, { arguments: args }));
    return work(name).finally(() => this.broker.deleteQueue(name).catch(ignore));
  }

  private async explained(call: () => Promise<void>): Promise<void> {
    try {
      await call();
    } catch (error) {
      if (!hasCode(error, 'ACCESS_REFUSED', 'TOPOLOGY_CONFLICT')) throw error;
      const advice =
        error.code === 'ACCESS_REFUSED' ? '. Allow this user to configure, write and read it' : '';
      throw this.refusal(error.code, describe(error) + advice);
    }
  }

  private refusal(code: RmqStreamError['code'], cause: string): RmqStreamError {
    const { sink } = this.destination;
    const option = sink ? `sinks.${sink}.guarantee` : `the source's deadLetter.guarantee`;
    return new RmqStreamError(
      code,
      `Exactly-once delivery to ${describeDestination(this.destination)} needs the staging queue ` +
        `${quote(this.name)}, but ${cause}; or set ${option} to 'at-least-once'`,
    );
  }
}

export function canaryFor(queue: string, name: string): Output {
  return {
    routingKey: queue,
    body: Buffer.alloc(0),
    properties: { headers: { [HEADERS.canary]: name } },
  };
}
