import { RmqStreamError, topicMatcher } from '../library.js';
import { Queue } from './queue.js';
import { Stream } from './stream.js';

/** A node that dies has not yet written the acknowledgements of this last period. */
const UNWRITTEN_ACKNOWLEDGEMENT_MS = 20;
const NO_OBSERVER = { onEnqueue() {}, onDrop() {}, onDelete() {} };

export function createNotFoundError(kind, name) {
  return new RmqStreamError('NOT_FOUND', `RabbitMQ: no ${kind} '${name}' in vhost '/'`);
}

function createConflictError(key, name, currentValue) {
  const wireType = { number: 'long', boolean: 'bool', string: 'longstr' }[typeof currentValue];
  const current = wireType ? `the value '${currentValue}' of type '${wireType}'` : 'none';
  return new RmqStreamError(
    'TOPOLOGY_CONFLICT',
    `RabbitMQ: inequivalent arg '${key}' for '${name}' in vhost '/': received another but current is ${current}`,
  );
}

function matchesBinding(exchangeType, binding, { routingKey, properties }) {
  switch (exchangeType) {
    case 'fanout':
      return true;
    case 'topic':
      return topicMatcher(binding.routingKey)(routingKey);
    case 'headers':
      return Object.entries(binding.arguments).every(([name, expected]) => {
        const actual = properties.headers?.[name];
        return (
          name === 'x-match' || (expected === null ? actual !== undefined : actual === expected)
        );
      });
    default:
      return binding.routingKey === routingKey;
  }
}

/** One RabbitMQ node with one vhost. */
export class BrokerServer {
  isRunning = true;
  /** 'memory', 'disk' or `undefined`. */
  alarm = undefined;
  policies = [];
  queues = new Map();
  exchanges = new Map();
  connections = new Set();
  /** Is told of each message that a queue accepts or drops, and of each queue that is deleted. */
  observer = NO_OBSERVER;
  #recentAcknowledgements = [];

  constructor({ loop, random, latencyMs, defaultQueueType, deadLetterRetryMs = 180_000 }) {
    this.loop = loop;
    this.random = random;
    this.latencyMs = latencyMs;
    this.defaultQueueType = defaultQueueType;
    this.deadLetterRetryMs = deadLetterRetryMs;
  }

  getQueue(name) {
    if (!this.queues.has(name)) {
      throw createNotFoundError('queue', name);
    }
    return this.queues.get(name);
  }

  getExchange(name) {
    if (!this.exchanges.has(name)) {
      throw createNotFoundError('exchange', name);
    }
    return this.exchanges.get(name);
  }

  /** Serves a passive declaration, which only a classic queue counts as use. */
  inspectQueue(name) {
    const queue = this.queues.get(name);
    if (queue?.type === 'classic') {
      queue.markUsed();
    }
    return queue && { messages: queue.readyCount, consumers: queue.consumers.length };
  }

  declareQueue(name, { durable = true, arguments: statedArguments = {} }) {
    const args = {
      'x-queue-type': durable ? this.defaultQueueType : 'classic',
      ...statedArguments,
    };
    const queue = this.queues.get(name);
    if (!queue) {
      const QueueClass = args['x-queue-type'] === 'stream' ? Stream : Queue;
      this.queues.set(name, new QueueClass(this, name, { durable, arguments: args }));
      return;
    }
    if (queue.durable !== durable) {
      throw createConflictError('durable', name, queue.durable);
    }
    for (const key of Object.keys({ ...args, ...queue.arguments })) {
      if (args[key] !== queue.arguments[key]) {
        throw createConflictError(key, name, queue.arguments[key]);
      }
    }
    this.inspectQueue(name);
  }

  deleteQueue(name, reason = 'deleted') {
    const queue = this.queues.get(name);
    if (queue) {
      this.queues.delete(name);
      this.unbind(`queue ${name}`);
      this.observer.onDelete(queue, reason);
      queue.delete();
    }
  }

  declareExchange(name, type) {
    const exchange = this.exchanges.get(name) ?? { type, bindings: new Map() };
    if (exchange.type !== type) {
      throw createConflictError('type', name, exchange.type);
    }
    this.exchanges.set(name, exchange);
  }

  deleteExchange(name) {
    this.exchanges.delete(name);
    this.unbind(`exchange ${name}`);
  }

  /** `kind` is 'queue' or 'exchange'. */
  bind(kind, name, binding) {
    const { bindings } = this.getExchange(binding.exchange);
    if (kind === 'queue') {
      this.getQueue(name);
    } else {
      this.getExchange(name);
    }
    const key = JSON.stringify([kind, name, binding.routingKey, binding.arguments]);
    bindings.set(key, { ...binding, kind, name });
  }

  /** Removes the bindings to `destination`, which is a kind and a name, such as 'queue orders'. */
  unbind(destination) {
    for (const { bindings } of this.exchanges.values()) {
      for (const [key, { kind, name }] of bindings) {
        if (`${kind} ${name}` === destination) {
          bindings.delete(key);
        }
      }
    }
  }

  /** Returns the queues that `message` reaches. */
  route(message, exchangeName = message.exchange) {
    if (exchangeName === '') {
      const queue = this.queues.get(message.routingKey);
      return queue ? [queue] : [];
    }
    const { type, bindings } = this.exchanges.get(exchangeName) ?? {};
    const queues = [...(bindings?.values() ?? [])]
      .filter((binding) => matchesBinding(type, binding, message))
      .flatMap(({ kind, name }) =>
        kind === 'queue' ? this.queues.get(name) : this.route(message, name),
      );
    return [...new Set(queues)];
  }

  /** Returns 'confirmed', 'unroutable' or 'full'. A full queue does not keep the message from the others. */
  publish(message, publisher) {
    let result = 'unroutable';
    for (const queue of this.route(message)) {
      const isAccepted = queue.enqueue(message, publisher);
      result = isAccepted && result !== 'full' ? 'confirmed' : 'full';
    }
    return result;
  }

  /** `policy` has a `name`, a `pattern`, a `priority` and a `definition`. */
  setPolicy(policy) {
    this.#replacePolicies([...this.policies.filter(({ name }) => name !== policy.name), policy]);
  }

  clearPolicy(policyName) {
    this.#replacePolicies(this.policies.filter(({ name }) => name !== policyName));
  }

  setAlarm(alarm) {
    this.alarm = alarm;
    if (!alarm) {
      this.connections.forEach((connection) => connection.unblock());
    }
  }

  /** `deliveries` each have a `queue` and an `entry`. They return if the node dies in the next moment. */
  recordAcknowledgement(deliveries) {
    const { nowMs } = this.loop;
    if (this.#recentAcknowledgements.at(-1)?.timeMs < nowMs - UNWRITTEN_ACKNOWLEDGEMENT_MS) {
      this.#recentAcknowledgements = [];
    }
    this.#recentAcknowledgements.push({ timeMs: nowMs, deliveries });
  }

  kill() {
    if (!this.isRunning) {
      return;
    }
    this.isRunning = false;
    const sinceMs = this.loop.nowMs - UNWRITTEN_ACKNOWLEDGEMENT_MS * this.random.nextFloat();
    const unwritten = this.#recentAcknowledgements
      .splice(0)
      .filter(({ timeMs }) => timeMs > sinceMs);
    for (const { queue, entry } of unwritten.flatMap(({ deliveries }) => deliveries)) {
      queue.requeue([entry]);
    }
    for (const connection of [...this.connections]) {
      connection.toClient.truncate(this.random.nextInteger(0, 2));
      connection.closeOnServer();
    }
  }

  start() {
    if (!this.isRunning) {
      this.isRunning = true;
      this.queues.forEach((queue) => queue.restart());
    }
  }

  #replacePolicies(policies) {
    this.policies = policies;
    [...this.queues.values()].forEach((queue) => queue.applyPolicies());
  }
}
