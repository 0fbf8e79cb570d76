import { toMessage } from '../broker/client-channels.js';
import { pack, partitionOf, queuesOf } from '../library.js';
import { getTablePartitionCount } from './app.js';
import { toValue } from './messages.js';

const RETRY_INTERVAL_MS = 200;
const QUEUES_BY_SOURCE = { main: 'input', joined: 'joined', table: 'table' };

/** Returns the routing key by which `handler.match` tells messages apart. */
export function getRoutingKey({ id }) {
  return Number(id.replace(/\D/g, '')) % 2 === 1 ? 'event.odd' : 'event.even';
}

/** Sends a scenario's messages and their duplicates, and repeats each send until it is confirmed. */
export class Producer {
  isPaused = false;
  isSending = false;
  #simulation;

  constructor(simulation) {
    this.#simulation = simulation;
  }

  async run(messages) {
    const { loop } = this.#simulation;
    const sends = messages.flatMap((message) =>
      [0, message.duplicateDelayMs]
        .filter((delayMs) => delayMs !== undefined)
        .map((delayMs) => ({ message, atMs: message.atMs + delayMs })),
    );
    sends.sort((left, right) => left.atMs - right.atMs);
    await this.#waitForStreamReader();
    while (sends.length > 0) {
      await loop.sleep(Math.max(0, sends[0].atMs - loop.nowMs));
      const dueCount = sends.filter(({ atMs }) => atMs <= loop.nowMs + 1e-6).length;
      await this.#sendBurst(sends.splice(0, dueCount).map(({ message }) => message));
    }
  }

  /** Publishes `value` to each partition of `source`, outside the scenario's messages. */
  publishMarker(source, value) {
    const { options } = this.#simulation.deployment;
    const queues = queuesOf(QUEUES_BY_SOURCE[source], options['source.partitions']);
    for (const [index, queue] of queues.entries()) {
      let keyNumber = 0;
      while (partitionOf(`marker${keyNumber}`, queues.length) !== index) {
        keyNumber++;
      }
      const key = `marker${keyNumber}`;
      const id = `${value.id}-${key}`;
      const output = createOutput(queue, { ...value, id, key, correlationId: id });
      this.#simulation.server.publish(toMessage('', output), this);
    }
  }

  /** A reader that starts at the end of a stream skips what was there before. */
  async #waitForStreamReader() {
    const { scenario, history } = this.#simulation;
    if (!['next', 'last'].includes(scenario.options['source.stream.from'])) {
      return;
    }
    const isReading = (task) =>
      task?.session?.stages.feeds.every(({ messages }) => messages.isFlowing);
    for (let index = 0; index < (scenario.options['source.partitions'] ?? 1); index++) {
      await this.#simulation.waitUntil(() =>
        history.replicas.some(({ runtime }) => isReading(runtime?.source('main').tasks[index])),
      );
    }
  }

  async #sendBurst(messages) {
    const { scenario, loop } = this.#simulation;
    const kind = scenario.options['producer.kind'];
    const usesApp = ({ source }) => source === 'main' && (kind === 'send' || kind === 'outbox');
    for (const isFromApp of [false, true]) {
      let unconfirmed = messages.filter((message) => usesApp(message) === isFromApp);
      while (unconfirmed.length > 0) {
        if (!this.isPaused) {
          this.isSending = true;
          unconfirmed = await (isFromApp
            ? this.#sendFromApp(unconfirmed)
            : this.#publish(unconfirmed));
          this.isSending = false;
        }
        await loop.sleep(unconfirmed.length > 0 ? RETRY_INTERVAL_MS : 0);
      }
    }
  }

  /** Publishes as another program. Returns the messages that are unconfirmed. */
  #publish(messages) {
    const { server, history, deployment } = this.#simulation;
    const { options } = deployment;
    if (!server.isRunning || server.alarm) {
      return messages;
    }
    const exchange = options['source.bindings.exchange'];
    const outputs = messages.map((message) => {
      const output = createOutput(this.#getQueue(message), toValue(message, options));
      const isUndecodable = message.failure?.kind === 'undecodable';
      history.recordSend(message);
      history.recordAcceptance(message);
      return { ...output, body: isUndecodable ? output.body.subarray(0, -1) : output.body };
    });
    const isPacked = options['producer.pack'] && !options['producer.kind'];
    for (const [index, output] of (isPacked ? [...pack(outputs).keys()] : outputs).entries()) {
      const message =
        exchange && output.routingKey === 'input'
          ? toMessage(exchange, { ...output, routingKey: getRoutingKey(messages[index]) })
          : toMessage('', output);
      server.publish(message, this);
    }
    return [];
  }

  #getQueue({ source, key }) {
    const { options } = this.#simulation.deployment;
    if (source === 'main' && options['producer.kind'] === 'upstream') {
      return 'upstream';
    }
    const partitionCount =
      source === 'table' ? getTablePartitionCount(options) : options['source.partitions'];
    const queues = queuesOf(QUEUES_BY_SOURCE[source], partitionCount);
    return queues[partitionOf(key, queues.length)];
  }

  /** Sends with `send()` or `sendOnCommit()` of a replica. Returns the messages that are unconfirmed. */
  async #sendFromApp(messages) {
    const { deployment, history, random } = this.#simulation;
    const replica = random.pickElement(deployment.runningReplicas);
    if (!replica) {
      return messages;
    }
    const { runtime, options, store } = replica;
    const sink = runtime.sink('input');
    const getArguments = (message) => {
      const value = toValue(message, options);
      const properties = { correlationId: value.correlationId };
      const isMessageId = options['source.dedup.id'] === 'messageId';
      return [value, undefined, isMessageId ? { messageId: value.id } : properties];
    };
    const sendAll = () =>
      Promise.all(
        messages.map(async (message) => {
          await sink.send(...getArguments(message));
          history.recordAcceptance(message);
        }),
      );
    const commitAll = () =>
      store.runAppTransaction(
        async (transaction) => {
          for (const message of messages) {
            await runtime.outbox.send(sink.config, transaction, ...getArguments(message));
          }
        },
        () => messages.forEach((message) => history.recordAcceptance(message)),
      );
    messages.forEach((message) => history.recordSend(message));
    const { error } = await replica.process.run(
      options['producer.kind'] === 'send' ? sendAll : commitAll,
    );
    return error ? messages : [];
  }
}

function createOutput(routingKey, value) {
  return {
    routingKey,
    body: Buffer.from(JSON.stringify(value)),
    properties: { correlationId: value.correlationId, messageId: value.id, deliveryMode: 2 },
  };
}
