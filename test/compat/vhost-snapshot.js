// Takes and restores the queues, exchanges, bindings and messages of a vhost.
import { until } from '../support/wait.js';

const END_MARKER_TYPE = 'end-of-read';

/** Returns the messages of a stream. It appends an end marker, because AMQP reports no last offset. */
export function readStream(client, queue) {
  return client.use(async (channel) => {
    const messageId = crypto.randomUUID();
    const messages = [];
    await channel.prefetch(1000);
    await channel.consume(queue, (message) => messages.push(message), {
      arguments: { 'x-stream-offset': 'first' },
    });
    channel.sendToQueue(queue, Buffer.alloc(0), { type: END_MARKER_TYPE, messageId });
    await until(() => messages.some(({ properties }) => properties.messageId === messageId));
    return messages.filter(({ properties }) => properties.type !== END_MARKER_TYPE);
  });
}

/** Consumes every message of the vhost. No app may be running. */
export async function takeVhostSnapshot({ broker, vhost, client }) {
  await until(
    async () =>
      (await broker.node.ctl('list_consumers', '-p', vhost)).trim().split('\n').length <= 1,
  );
  const definitions = JSON.parse(await broker.node.ctl('export_definitions', '-'));
  const selectVhost = (entries) => entries.filter((entry) => entry.vhost === vhost);
  const queues = [];
  for (const { name, type, arguments: args } of selectVhost(definitions.queues)) {
    const deliveries = type === 'stream' ? await readStream(client, name) : await client.take(name);
    const messages = deliveries.map(({ fields, content, properties }) => {
      // The broker adds these headers to a delivery.
      delete properties.headers?.['x-delivery-count'];
      delete properties.headers?.['x-stream-offset'];
      const { exchange, routingKey, redelivered } = fields;
      return { exchange, routingKey, redelivered, content, properties };
    });
    queues.push({ name, type, args, messages });
  }
  return {
    queues,
    exchanges: selectVhost(definitions.exchanges),
    bindings: selectVhost(definitions.bindings),
  };
}

/** Publishes a message to `queue` alone, with its original routing key and exchange name. The exchange must not exist yet. */
async function restoreMessage(channel, queue, { exchange, routingKey, content, properties }) {
  // The delay has passed when the scenario resumes, so the broker expires these messages at once.
  const options = queue.includes('.rmq-stream.delay.')
    ? { ...properties, expiration: '0' }
    : properties;
  if (exchange === '' && routingKey === queue) {
    channel.sendToQueue(queue, content, options);
    await channel.waitForConfirms();
    return;
  }
  const temporaryExchange = exchange || 'restore';
  await channel.assertExchange(temporaryExchange, 'fanout');
  await channel.bindQueue(queue, temporaryExchange, '');
  channel.publish(temporaryExchange, routingKey, content, options);
  await channel.waitForConfirms();
  await channel.deleteExchange(temporaryExchange);
}

/** Sets the `redelivered` flag on the first `count` messages of `queue`. */
function markRedelivered(client, queue, count) {
  return client.use(async (channel) => {
    for (let index = 0; index < count; index++) {
      await channel.get(queue);
    }
  });
}

export async function restoreVhostSnapshot({ client }, { queues, exchanges, bindings }) {
  await Promise.all(queues.map(({ name, type, args }) => client.declare(name, type, args)));
  for (const { name, messages } of queues) {
    await client.use(async (channel) => {
      for (const message of messages) {
        await restoreMessage(channel, name, message);
      }
    });
    await markRedelivered(client, name, messages.filter(({ redelivered }) => redelivered).length);
  }
  await client.use(async (channel) => {
    for (const { name, type, durable, internal, auto_delete, arguments: args } of exchanges) {
      await channel.assertExchange(name, type, {
        durable,
        internal,
        autoDelete: auto_delete,
        arguments: args,
      });
    }
    for (const {
      source,
      destination,
      destination_type,
      routing_key,
      arguments: args,
    } of bindings) {
      const method = destination_type === 'queue' ? 'bindQueue' : 'bindExchange';
      await channel[method](destination, source, routing_key, args);
    }
  });
}
