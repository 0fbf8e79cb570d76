import type {
  Binding,
  Broker,
  BrokerLock,
  ConsumerChannel,
  ExchangeSpec,
  PublisherChannel,
  QueueInfo,
  QueueSpec,
  Refusal,
} from '../core/broker.js';
import { RmqStreamError, unavailable } from '../core/errors.js';
import type { Output } from '../core/message.js';
import { quote } from '../core/text.js';
import { childOf, ignore, onAbort } from '../core/waiting.js';
import { MemoryChannel } from './memory-channel.js';
import { MemoryQueue } from './memory-queue.js';
import type { Exchange, MemoryServer } from './memory-server.js';

/** One app's connection to a `MemoryServer`. Closing it is as abrupt as the app's death. */
export class MemoryBroker implements Broker {
  private readonly connection = new AbortController();

  constructor(private readonly server: MemoryServer) {}

  async inspectQueue(name: string): Promise<QueueInfo | undefined> {
    await this.turn();
    const queue = this.server.queues.get(name);
    return queue && { messages: queue.depth, consumers: queue.consumers.size };
  }

  async declareQueue(name: string, spec: QueueSpec): Promise<void> {
    await this.turn();
    const current = this.server.queues.get(name)?.arguments;
    if (!current) return void this.server.queues.set(name, new MemoryQueue(spec));
    const key = Object.keys({ ...current, ...spec.arguments }).find(
      (it) => current[it] !== spec.arguments?.[it],
    );
    if (key === undefined) return;
    throw new RmqStreamError(
      'TOPOLOGY_CONFLICT',
      `inequivalent arg '${key}' for queue '${name}': received '${String(spec.arguments?.[key])}' but current is '${String(current[key])}'`,
    );
  }

  async deleteQueue(name: string): Promise<void> {
    await this.turn();
    for (const consumer of this.server.queues.get(name)?.consumers ?? []) consumer.cancelled();
    this.server.queues.delete(name);
  }

  async queueArguments(name: string): Promise<Record<string, unknown>> {
    await this.turn();
    const queue = this.server.queues.get(name);
    if (!queue) {
      throw new RmqStreamError('NOT_FOUND', `There is no queue ${quote(name)}`);
    }
    return { 'x-queue-type': queue.type, ...queue.arguments };
  }

  async hasExchange(name: string): Promise<boolean> {
    await this.turn();
    return this.server.exchanges.has(name);
  }

  async declareExchange(name: string, { type }: ExchangeSpec): Promise<void> {
    if (!(await this.hasExchange(name)))
      this.server.exchanges.set(name, { type, bindings: new Map() });
  }

  async bind(queue: string, binding: Binding): Promise<void> {
    await this.turn();
    this.exchange(binding.exchange).bindings.set(JSON.stringify([queue, binding]), {
      ...binding,
      queue,
    });
  }

  async exchangeType(name: string): Promise<string> {
    await this.turn();
    return this.exchange(name).type;
  }

  async deleteExchange(name: string): Promise<void> {
    await this.turn();
    this.server.exchanges.delete(name);
  }

  async bindExchange(onward: string, binding: Binding): Promise<void> {
    await this.turn();
    this.exchange(onward);
    this.exchange(binding.exchange).bindings.set(JSON.stringify([onward, binding]), {
      ...binding,
      onward,
    });
  }

  /** There is no amqplib channel to give a hook. */
  runHook(): Promise<void> {
    return this.turn();
  }

  async lock(name: string): Promise<BrokerLock | undefined> {
    await this.turn();
    if (this.server.locks.has(name)) return undefined;
    this.server.locks.add(name);
    const loss = childOf(this.connection.signal);
    onAbort(loss.signal, () => this.server.locks.delete(name));
    return {
      lost: loss.signal,
      release: () => Promise.resolve(loss.abort(unavailable('The lock was released'))),
    };
  }

  async claim(name: string): Promise<(() => Promise<void>) | undefined> {
    const lock = await this.lock(name);
    return lock && (() => lock.release());
  }

  async openConsumer(): Promise<ConsumerChannel> {
    await this.turn();
    return new MemoryChannel(this.server, childOf(this.connection.signal), () => this.turn());
  }

  async openPublisher(): Promise<PublisherChannel> {
    await this.turn();
    const loss = childOf(this.connection.signal);
    return {
      lost: loss.signal,
      blocked: undefined,
      publish: (exchange, outputs) => this.publish(exchange, outputs, loss),
      close: () => Promise.resolve(loss.abort(unavailable('The channel was closed'))),
    };
  }

  close(): Promise<void> {
    this.connection.abort(unavailable('The connection was closed'));
    return Promise.resolve();
  }

  private async publish(
    exchange: string,
    outputs: readonly Output[],
    loss: AbortController,
  ): Promise<Refusal[]> {
    await this.turn().catch(ignore);
    if (exchange !== '' && !this.server.exchanges.has(exchange)) loss.abort(missing(exchange));
    const verdicts = outputs.map((output) =>
      loss.signal.aborted ? 'interrupted' : this.server.publish(exchange, output),
    );
    // The confirms take a turn of their own, in which the connection may be lost.
    await this.turn().catch(ignore);
    return outputs.flatMap((output, index) => {
      const kind = loss.signal.aborted ? 'interrupted' : verdicts[index]!;
      return kind === 'confirmed'
        ? []
        : { output, kind, reason: `the output was ${kind === 'full' ? 'refused' : kind}` };
    });
  }

  private exchange(name: string): Exchange {
    const exchange = this.server.exchanges.get(name);
    if (exchange) return exchange;
    throw missing(name);
  }

  private async turn(): Promise<void> {
    await new Promise(setImmediate);
    this.connection.signal.throwIfAborted();
  }
}

function missing(exchange: string): RmqStreamError {
  return new RmqStreamError('NOT_FOUND', `There is no exchange ${quote(exchange)}`);
}
