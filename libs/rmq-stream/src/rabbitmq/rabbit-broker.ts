import { setTimeout } from 'node:timers/promises';
import type { Channel } from 'amqplib';
import {
  type Binding,
  blockedError,
  type Broker,
  type BrokerLock,
  type ChannelHook,
  type ConsumerChannel,
  type ExchangeSpec,
  type PublisherChannel,
  type QueueInfo,
  type QueueSpec,
} from '../core/broker.js';
import { hasCode, RmqStreamError } from '../core/errors.js';
import { describe, quote } from '../core/text.js';
import { ignore } from '../core/waiting.js';
import type { ConnectionConfig } from '../options/connection-schema.js';
import { answered, getReplyCode, majorVersion, translate, WatchedChannel } from './channel.js';
import { type Connection, Connector } from './connector.js';
import { RabbitConsumerChannel } from './consumer-channel.js';
import { endpointsOf } from './endpoints.js';
import { takeLock } from './lock.js';
import { RabbitPublisherChannel } from './publisher-channel.js';
import { parseMismatch, probeQueueArguments } from './queue-arguments.js';
import { StreamClient } from './streams/stream-client.js';

const SPARE_CHANNELS = 2;
/** A node saves its list of quorum queues lazily. If it dies within a second of making one, that comes back empty, whatever it had confirmed. */
const REGISTRATION_TIME = 1500;
const RESOURCE_LOCKED = 405;

/**
 * Publishing has a connection of its own, since an alarm stops the broker reading anything from a
 * connection that publishes, acknowledgements included.
 */
export class RabbitBroker implements Broker {
  readonly streams: StreamClient | undefined;
  private readonly consuming: Connector;
  private readonly publishing: Connector;
  private spare: WatchedChannel[] = [];

  constructor(config: ConnectionConfig) {
    const endpoints = endpointsOf(config);
    const ports = [config.streamPort ?? []].flat();
    if (ports.length > 0)
      this.streams = new StreamClient(
        endpoints.map(({ login }, at) => ({ ...login!, port: ports[at] ?? ports[0]! })),
      );
    this.consuming = new Connector(endpoints, 'consume', config.connectTimeout);
    this.publishing = new Connector(endpoints, 'publish', config.connectTimeout);
  }

  async inspectQueue(name: string): Promise<QueueInfo | undefined> {
    const found = await this.aside((channel) => channel.checkQueue(name), name).catch(
      unlessMissing,
    );
    return found && { messages: found.messageCount, consumers: found.consumerCount };
  }

  async declareQueue(name: string, spec: QueueSpec): Promise<void> {
    try {
      await this.assertQueue(name, spec);
    } catch (error) {
      // A queue that was created under RabbitMQ 3 still lacks this argument after an upgrade.
      if (!spec.unlimitedReturns || parseMismatch(error)?.key !== 'x-delivery-limit') {
        throw error;
      }
      await this.assertQueue(name, { ...spec, unlimitedReturns: false });
    }
    if (spec.isNeededNow) await setTimeout(REGISTRATION_TIME);
  }

  private async assertQueue(name: string, spec: QueueSpec): Promise<void> {
    await this.aside((channel) => {
      const { product, version } = channel.connection.serverProperties;
      // Other brokers take the argument and ignore it.
      if (
        spec.arguments?.['x-dead-letter-strategy'] &&
        (product !== 'RabbitMQ' || /^3\.\d\./.test(version))
      ) {
        throw new RmqStreamError(
          'TOPOLOGY_CONFLICT',
          `${product} ${version} is not known to support at-least-once dead-lettering, as RabbitMQ does from 3.10`,
        );
      }
      // On 3.x there is no default limit, and -1 deletes a message on its first return.
      const lift = spec.unlimitedReturns && majorVersion(channel) >= 4;
      const args = { ...spec.arguments, ...(lift ? { 'x-delivery-limit': -1 } : {}) };
      return channel.assertQueue(name, {
        durable: spec.durable ?? true,
        exclusive: spec.exclusive,
        arguments: args,
      });
    }, name).catch((error: unknown) => {
      // The broker answers this one by closing the connection, which would look like an outage.
      if (spec.durable !== false || !describe(error).includes('transient_nonexcl_queues'))
        throw error;
      throw new RmqStreamError(
        'INVALID_OPTIONS',
        `The broker refuses the queue ${quote(name)}, since it is not durable. Remove "durable: false"`,
      );
    });
  }

  async deleteQueue(name: string): Promise<void> {
    await this.aside((channel) => channel.deleteQueue(name), name);
  }

  async queueArguments(name: string): Promise<Record<string, unknown>> {
    // The declarations of the probe would create a missing queue.
    try {
      await this.aside((channel) => channel.checkQueue(name), name);
    } catch (error) {
      if (!hasCode(error, 'ACCESS_REFUSED')) {
        throw error;
      }
    }
    return probeQueueArguments((declaration) =>
      this.aside((channel) => channel.assertQueue(name, declaration), name),
    );
  }

  async hasExchange(name: string): Promise<boolean> {
    return Boolean(await this.aside((channel) => channel.checkExchange(name)).catch(unlessMissing));
  }

  async declareExchange(name: string, { type, ...options }: ExchangeSpec): Promise<void> {
    await this.aside((channel) => channel.assertExchange(name, type, options));
  }

  /** As with a queue's arguments, only a refused declaration tells. */
  async exchangeType(name: string): Promise<string | undefined> {
    try {
      await this.declareExchange(name, { type: 'topic' });
      return 'topic';
    } catch (error) {
      if (!hasCode(error, 'TOPOLOGY_CONFLICT', 'ACCESS_REFUSED')) throw error;
      // The broker compares the type before any other field.
      const mismatch = parseMismatch(error);
      return mismatch?.key === 'type' ? mismatch.currentValue?.toString() : mismatch && 'topic';
    }
  }

  async deleteExchange(name: string): Promise<void> {
    await this.aside((channel) => channel.deleteExchange(name));
  }

  async bindExchange(
    destination: string,
    { exchange, routingKey, arguments: args }: Binding,
  ): Promise<void> {
    await this.aside((channel) => channel.bindExchange(destination, exchange, routingKey, args));
  }

  async bind(queue: string, { exchange, routingKey, arguments: args }: Binding): Promise<void> {
    await this.aside((channel) => channel.bindQueue(queue, exchange, routingKey, args), queue);
  }

  async runHook(hook: ChannelHook): Promise<void> {
    await (await this.openChannel(hook)).close();
  }

  lock(name: string): Promise<BrokerLock | undefined> {
    return takeLock(this, name);
  }

  async claim(name: string): Promise<(() => Promise<void>) | undefined> {
    try {
      await this.aside((channel) =>
        channel.assertQueue(name, {
          exclusive: true,
          durable: false,
          arguments: { 'x-queue-type': 'classic' },
        }),
      );
      return () => this.deleteQueue(name).catch(ignore);
    } catch (error) {
      if (getReplyCode((error as Error).cause) === RESOURCE_LOCKED) return undefined;
      throw error;
    }
  }

  async openConsumer(hook?: ChannelHook): Promise<ConsumerChannel> {
    return new RabbitConsumerChannel(await this.openChannel(hook));
  }

  async openPublisher(hook?: ChannelHook): Promise<PublisherChannel> {
    const connection = await this.publishing.get();
    if (connection.blocked) throw blockedError(connection.blocked);
    return new RabbitPublisherChannel(
      await watch(connection.model.createConfirmChannel(), connection, hook),
    );
  }

  async close(): Promise<void> {
    this.streams?.close();
    await Promise.all([this.consuming.close(), this.publishing.close()]);
  }

  private async openChannel(hook?: ChannelHook): Promise<WatchedChannel> {
    const connection = await this.consuming.get();
    return watch(connection.model.createChannel(), connection, hook);
  }

  /** A failed declaration closes its channel, so each runs on one that nothing else is using. */
  private async aside<T>(operation: (channel: Channel) => Promise<T>, queue?: string): Promise<T> {
    this.spare = this.spare.filter((it) => !it.lost.aborted);
    const side = this.spare.pop() ?? (await this.openChannel());
    try {
      const result = await side.call(operation, queue);
      if (this.spare.length < SPARE_CHANNELS) this.spare.push(side);
      else void side.close();
      return result;
    } catch (error) {
      void side.close();
      throw error;
    }
  }
}

function unlessMissing(error: unknown): undefined {
  if (hasCode(error, 'NOT_FOUND')) return undefined;
  throw error;
}

async function watch<C extends Channel>(
  opening: Promise<C>,
  connection: Connection,
  hook: ChannelHook | undefined,
): Promise<WatchedChannel<C>> {
  const watching = opening.then((channel) => new WatchedChannel(channel, connection));
  try {
    const watched = await answered(watching);
    if (hook) await watched.call(hook as (channel: C) => unknown);
    return watched;
  } catch (error) {
    watching.then((watched) => watched.close(), ignore);
    throw translate(connection.lost.reason ?? error);
  }
}
