import { RmqStreamError, unavailable } from '../library.js';

function createDelivery({ message, returnCount }, queue, deliveryTag, offset) {
  const isQuorum = queue.type === 'quorum';
  const deliveryCount = returnCount || (isQuorum && message.inheritedDeliveryCount) || 0;
  const { exchange, routingKey, body } = message;
  let { properties } = message;
  if (offset !== undefined) {
    properties = { ...properties, headers: { ...properties.headers, 'x-stream-offset': offset } };
  } else if (isQuorum && deliveryCount > 0) {
    const headers = { ...properties.headers, 'x-delivery-count': deliveryCount };
    properties = { ...properties, headers };
  }
  return {
    content: body,
    properties,
    fields: { exchange, routingKey, deliveryTag, redelivered: deliveryCount > 0 },
  };
}

function parseStreamOffset(value = 'next') {
  return typeof value === 'object' ? new Date(value.value * 1000) : value;
}

/** The broker's end of a consuming channel. */
export class ServerChannel {
  isOpen = true;
  /** By delivery tag, in ascending order. */
  #unacknowledged = new Map();
  #lastDeliveryTag = 0;
  /** Each has the `consumer`, and a function to `cancel` it. The oldest is first. */
  #subscriptions = [];

  /** `onLoss` runs on the client when the broker closes the channel or cancels a consumer. */
  constructor(connection, onLoss) {
    this.connection = connection;
    this.server = connection.server;
    this.notifyLoss = (reason) => connection.toClient.send(() => onLoss(reason));
    connection.serverResources.add(this);
  }

  /** Runs a method of this channel. An error closes the channel. */
  execute(method) {
    if (!this.isOpen) {
      throw unavailable('The channel was closed');
    }
    try {
      return method();
    } catch (error) {
      this.notifyLoss(error);
      this.close();
      throw error;
    }
  }

  consume(queueName, prefetch, onDelivery, args = {}) {
    const queue = this.server.getQueue(queueName);
    const notifyCancelled = () =>
      this.notifyLoss(unavailable(`RabbitMQ cancelled the consumer of queue "${queueName}"`));
    const send = (delivery) => this.connection.toClient.send(() => onDelivery(delivery));
    if (queue.type === 'stream') {
      const start = parseStreamOffset(args['x-stream-offset']);
      this.#consumeStream(queue, { start, prefetch, send, notifyCancelled });
      return;
    }
    const consumer = queue.addConsumer({
      prefetch,
      priority: args['x-priority'] ?? 0,
      deliver: (entry, owner) => send(this.#track({ queue, entry, consumer: owner })),
      notifyCancelled,
    });
    this.#subscriptions.push({ consumer, cancel: () => queue.cancelConsumer(consumer) });
    // The first deliveries follow the reply.
    this.server.loop.schedule(0, () => queue.dispatch());
  }

  get(queueName) {
    const queue = this.server.getQueue(queueName);
    const entry = queue.getEntry();
    return entry && this.#track({ queue, entry });
  }

  cancel() {
    this.#subscriptions.pop()?.cancel();
  }

  /** `outcome` is 'ack', 'reject' or 'requeue'. */
  settle(deliveryTag, isCumulative, outcome) {
    if (!this.isOpen) {
      return;
    }
    if (!this.#unacknowledged.has(deliveryTag)) {
      const error = new RmqStreamError('TOPOLOGY_CONFLICT', `unknown delivery tag ${deliveryTag}`);
      this.notifyLoss(error);
      this.close();
      return;
    }
    const tags = isCumulative
      ? [...this.#unacknowledged.keys()].filter((tag) => tag <= deliveryTag)
      : [deliveryTag];
    this.#settleTags(tags, outcome);
  }

  close() {
    if (this.isOpen) {
      this.isOpen = false;
      this.connection.serverResources.delete(this);
      // The requeue comes first, so that a successor does not get later messages before those.
      this.#subscriptions.forEach(({ consumer }) => (consumer.prefetch = 0));
      this.#settleTags([...this.#unacknowledged.keys()], 'requeue');
      this.#subscriptions.splice(0).forEach(({ cancel }) => cancel());
    }
  }

  #settleTags(tags, outcome) {
    const deliveries = tags.map((tag) => this.#unacknowledged.get(tag));
    tags.forEach((tag) => this.#unacknowledged.delete(tag));
    if (deliveries[0]?.queue.type === 'stream') {
      deliveries.forEach(({ consumer }) => consumer.unacknowledgedCount--);
      deliveries[0].queue.readers.forEach((reader) => reader.read());
      return;
    }
    for (const { queue, entry, consumer } of deliveries) {
      queue.settle(entry, consumer);
      if (outcome === 'reject') {
        queue.deadLetter(entry, 'rejected');
      } else if (outcome === 'requeue') {
        queue.requeue([entry]);
      }
    }
    if (outcome === 'ack') {
      this.server.recordAcknowledgement(deliveries);
    }
    deliveries.forEach(({ queue }) => queue.dispatch());
  }

  #track(delivery, offset = undefined) {
    this.#unacknowledged.set(++this.#lastDeliveryTag, delivery);
    return createDelivery(delivery.entry, delivery.queue, this.#lastDeliveryTag, offset);
  }

  #consumeStream(stream, { start, prefetch, send, notifyCancelled }) {
    let nextOffset = stream.resolveOffset(start);
    const reader = { prefetch, unacknowledgedCount: 0, notifyCancelled };
    reader.read = () => {
      while (reader.unacknowledgedCount < reader.prefetch && stream.findChunk(nextOffset)) {
        const { firstOffset, messages } = stream.findChunk(nextOffset);
        const offset = Math.max(nextOffset, firstOffset);
        const message = messages[offset - firstOffset];
        nextOffset = offset + 1;
        if (message) {
          reader.unacknowledgedCount++;
          const entry = { message, returnCount: 0 };
          send(this.#track({ queue: stream, entry, consumer: reader }, offset));
        }
      }
    };
    stream.readers.add(reader);
    this.#subscriptions.push({ consumer: reader, cancel: () => stream.readers.delete(reader) });
    this.server.loop.schedule(0, () => stream.readers.has(reader) && reader.read());
  }
}
