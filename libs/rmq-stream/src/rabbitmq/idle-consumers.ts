import type { Channel } from 'amqplib';
import type { Broker } from '../core/broker.js';
import { RmqStreamError, unavailable } from '../core/errors.js';
import type { IdleConsumer, IdleConsumers } from '../core/idle-consumers.js';
import { childOf, ignore, limiter, stopped } from '../core/waiting.js';
import type { ConnectionConfig } from '../options/connection-schema.js';
import { Amqp10Connection } from './amqp10-connection.js';
import { answered, majorVersion, WatchedChannel } from './channel.js';
import { Connector } from './connector.js';
import { type Endpoint, endpointsOf } from './endpoints.js';

const NO_CREDIT = { 'x-credit': { credit: { '!': 'long', value: 0 }, drain: false } };

/**
 * RabbitMQ 3 grants an AMQP 0-9-1 consumer no credit if it has the argument `x-credit`. RabbitMQ 4
 * has dropped that argument, and instead serves AMQP 1.0, whose links start without credit, on the same port.
 */
export class RabbitIdleConsumers implements IdleConsumers {
  private readonly endpoints: readonly Endpoint[];
  private readonly connector: Connector;
  private readonly closing = new AbortController();
  /** A failure may close the shared channel or session, so only one start runs at a time. */
  private readonly runSerially = limiter(1);
  private channel: WatchedChannel | undefined;
  private connection: Amqp10Connection | undefined;
  private endpointIndex = 0;

  /** `broker` is asked for the server's product and version. */
  constructor(
    config: ConnectionConfig,
    private readonly broker: Broker,
  ) {
    this.endpoints = endpointsOf(config);
    this.connector = new Connector(this.endpoints, 'consume', config.connectTimeout);
  }

  start(queue: string): Promise<IdleConsumer | undefined> {
    return this.runSerially(async () => {
      this.closing.signal.throwIfAborted();
      if (!isOpen(this.connection) && !isOpen(this.channel)) {
        await this.connect();
      }
      if (isOpen(this.connection)) {
        return this.connection.attach(queue);
      }
      return this.channel && consumeWithoutCredit(this.channel, queue);
    });
  }

  async close(): Promise<void> {
    this.closing.abort(stopped());
    await Promise.all([this.connection?.close(), this.connector.close()]);
  }

  private async connect(): Promise<void> {
    this.channel = this.connection = undefined;
    const version = await this.getRabbitMqVersion();
    if (version === undefined) {
      return;
    }
    if (version < 4) {
      const connection = await this.connector.get();
      const channel = await answered(connection.model.createChannel());
      this.channel = new WatchedChannel(channel, connection);
      return;
    }
    // Each attempt takes the next host, so that one that is down does not block the others.
    const { login, label } = this.endpoints[this.endpointIndex++ % this.endpoints.length]!;
    if (!login) {
      throw new RmqStreamError(
        'INVALID_OPTIONS',
        'a connection with a "connect" hook cannot open the AMQP 1.0 connection that this needs. Use "url" or "host"',
      );
    }
    const port = Number(label.slice(label.lastIndexOf(':') + 1));
    this.connection = await Amqp10Connection.open(login, port, this.closing.signal);
  }

  /** Returns the major version, or `undefined` for another product. */
  private async getRabbitMqVersion(): Promise<number | undefined> {
    let version: number | undefined;
    await this.broker.runHook((channel: Channel) => {
      if (channel.connection.serverProperties.product === 'RabbitMQ') {
        version = majorVersion(channel);
      }
    });
    return version;
  }
}

function isOpen<T extends { lost: AbortSignal }>(resource: T | undefined): resource is T {
  return resource !== undefined && !resource.lost.aborted;
}

async function consumeWithoutCredit(watched: WatchedChannel, queue: string): Promise<IdleConsumer> {
  const loss = childOf(watched.lost);
  // With no credit, the only callback is the `null` of a cancellation by the broker.
  const onCancel = (): void => loss.abort(unavailable('RabbitMQ cancelled the consumer'));
  const { consumerTag } = await watched.call(
    (channel) => channel.consume(queue, onCancel, { arguments: NO_CREDIT }),
    queue,
  );
  return {
    lost: loss.signal,
    async cancel(): Promise<void> {
      await watched.call((channel) => channel.cancel(consumerTag)).catch(ignore);
      loss.abort(stopped());
    },
  };
}
