// RabbitMQ's Node stream client. The input's offset is the publishing ID, so the broker drops repeats.
import rabbit from 'rabbitmq-stream-js-client';

export async function start({ url, streamPort, bytes, hops: [[from, to]] }, job) {
  const client = await rabbit.connect({
    hostname: new URL(url).hostname,
    port: streamPort,
    username: 'guest',
    password: 'guest',
    vhost: '/',
  });
  const publisher = await client.declarePublisher({
    stream: to,
    publisherRef: 'relay',
    // Its default of 100 is a third slower with small messages.
    maxChunkLength: Math.min(1000, Math.floor(500_000 / bytes)),
  });
  await client.declareConsumer({ stream: from, offset: rabbit.Offset.first() }, (message) => {
    const body = Buffer.from(JSON.stringify(job.change(JSON.parse(message.content))));
    void publisher.send(body, { publishingId: message.offset + 1n });
  });
}
