// One app's client of a `BrokerServer`, as the library's interfaces `Broker` and `IdleConsumers` describe it.
import {
  blockedError,
  probeQueueArguments,
  RmqStreamError,
  takeLock,
  unavailable,
} from '../library.js';
import { ClientResource, ConsumerChannel, PublisherChannel } from './client-channels.js';
import { Connector } from './connection.js';
import { StreamClient } from './stream-client.js';

export const DEFAULT_HEARTBEAT_SECONDS = 15;
/** How long the RabbitMQ adapter waits after it declares a queue with `isNeededNow`. */
const REGISTRATION_MS = 1500;

function getConnectionOptions({ heartbeat = DEFAULT_HEARTBEAT_SECONDS, connectTimeout }) {
  return { heartbeatMs: heartbeat * 1000, connectTimeoutMs: connectTimeout };
}

function createStoppedError() {
  return new RmqStreamError('STOPPED', 'The stream has stopped.');
}

export class SimulatedBroker {
  #server;
  #process;
  #consuming;
  #publishing;

  /** `config` is a parsed value of the option `connection`. */
  constructor(server, process, config) {
    const options = getConnectionOptions(config);
    this.#server = server;
    this.#process = process;
    this.#consuming = new Connector(server, process, options);
    this.#publishing = new Connector(server, process, options);
    this.streams = config.streamPort && new StreamClient(server, process, options);
  }

  inspectQueue(name) {
    return this.#request('inspect', () => this.#server.inspectQueue(name));
  }

  async declareQueue(name, { durable, arguments: args, unlimitedReturns, isNeededNow }) {
    const declaration = {
      durable,
      arguments: unlimitedReturns ? { ...args, 'x-delivery-limit': -1 } : args,
    };
    await this.#request('declare', () => this.#server.declareQueue(name, declaration));
    if (isNeededNow) {
      await this.#server.loop.sleep(REGISTRATION_MS, this.#process);
    }
  }

  deleteQueue(name) {
    return this.#request('delete', () => this.#server.deleteQueue(name));
  }

  async queueArguments(name) {
    await this.#request('inspect', () => void this.#server.getQueue(name));
    return probeQueueArguments((declaration) => {
      const copy = { ...declaration, arguments: { ...declaration.arguments } };
      return this.#request('declare', () => this.#server.declareQueue(name, copy));
    });
  }

  hasExchange(name) {
    return this.#request('inspect', () => this.#server.exchanges.has(name));
  }

  declareExchange(name, { type }) {
    return this.#request('declare', () => this.#server.declareExchange(name, type));
  }

  exchangeType(name) {
    return this.#request('inspect', () => this.#server.exchanges.get(name)?.type ?? 'topic');
  }

  deleteExchange(name) {
    return this.#request('delete', () => this.#server.deleteExchange(name));
  }

  bind(queue, binding) {
    return this.#request('bind', () => this.#server.bind('queue', queue, binding));
  }

  bindExchange(destination, binding) {
    return this.#request('bind', () => this.#server.bind('exchange', destination, binding));
  }

  lock(name) {
    return takeLock(this, name);
  }

  /** Declares an exclusive queue, which the broker deletes with its connection. */
  async claim(name) {
    const server = this.#server;
    const connection = await this.#consuming.getConnection();
    const isClaimed = await connection.request('declare', () => {
      if (!server.queues.has(name)) {
        server.declareQueue(name, { durable: false });
        const queue = Object.assign(server.getQueue(name), { owner: connection });
        connection.serverResources.add({
          close: () => queue.isDeleted || server.deleteQueue(name),
        });
      }
      return server.getQueue(name).owner === connection;
    });
    const deleteIfOwned = () =>
      server.queues.get(name)?.owner === connection && server.deleteQueue(name);
    return isClaimed ? () => this.#request('delete', deleteIfOwned).catch(() => {}) : undefined;
  }

  async openConsumer() {
    return new ConsumerChannel(await this.#consuming.getConnection()).open();
  }

  async openPublisher() {
    const connection = await this.#publishing.getConnection();
    if (connection.blockedReason) {
      throw blockedError(connection.blockedReason);
    }
    await connection.request('open', () => undefined);
    return new PublisherChannel(connection);
  }

  async close() {
    for (const client of [this.streams, this.#consuming, this.#publishing]) {
      client?.close(createStoppedError());
    }
  }

  async #request(operation, execute) {
    return (await this.#consuming.getConnection()).request(operation, execute);
  }
}

export class SimulatedIdleConsumers {
  #connector;

  constructor(server, process, config) {
    this.#connector = new Connector(server, process, getConnectionOptions(config));
  }

  async start(queueName) {
    const connection = await this.#connector.getConnection();
    const resource = new ClientResource(connection);
    const notifyCancelled = () =>
      connection.toClient.send(() => resource.lose(unavailable('The queue was deleted')));
    const attach = () => {
      const queue = connection.server.getQueue(queueName);
      const consumer = queue.addConsumer({ prefetch: 0, priority: 0, notifyCancelled });
      const link = {
        close() {
          connection.serverResources.delete(link);
          queue.cancelConsumer(consumer);
        },
      };
      connection.serverResources.add(link);
      return link;
    };
    try {
      const link = await connection.request('attach', attach);
      const cancel = async () => {
        await connection.request('detach', () => link.close()).catch(() => {});
        resource.lose(createStoppedError());
      };
      return { lost: resource.lost, cancel };
    } catch (error) {
      // A link that attaches after the timeout must not stay.
      connection.closeOnClient(error);
      throw error;
    }
  }

  async close() {
    this.#connector.close(createStoppedError());
  }
}
