// Writes and reads streams in bulk, through the library's own client.
import { connectionSchema } from '../../dist/esm/options/connection-schema.js';
import { RabbitBroker } from '../../dist/esm/rabbitmq/rabbit-broker.js';

export async function withStreams({ url, streamPort }, work) {
  const broker = new RabbitBroker(connectionSchema.parse({ url, streamPort }));
  return work(broker.streams).finally(() => broker.close());
}

export function appendAll(broker, stream, outputs) {
  return withStreams(broker, async (streams) => {
    const publisher = await streams.openPublisher(stream);
    for (let next = 0; next < outputs.length; next += 1000) {
      const [refusal] = await publisher.publish(outputs.slice(next, next + 1000));
      if (refusal) throw new Error(refusal.reason);
    }
  });
}

/** Visits the messages from `from` on that the stream has now. */
export function readAll(broker, stream, visit, from = 'first') {
  return withStreams(broker, async (streams) => {
    let chunks = 0;
    const subscription = await streams.subscribe(stream, from, ({ messages }) => {
      chunks++;
      for (const message of messages) if (!(message.offset < from)) visit(message);
    });
    for (let granted = 1; await subscription.ping().then(() => chunks === granted); granted += 100)
      subscription.credit(100);
  });
}
