import { range } from './app.js';
import { until } from './wait.js';

/** For tests of an app whose source and sink are streams, on a broker with the stream protocol. */
export function streamApps(t, broker) {
  const declare = { type: 'stream' };
  const plain = (count, from = 0) => range(count, from).map((n) => [{ n }]);
  const over = (streamPort, more = {}) => ({
    connection: { url: t.url, streamPort },
    source: { guarantee: 'exactly-once', declare },
    sink: { declare },
    ...more,
  });
  const start = (stage, more = {}) => t.start(stage, over(broker.streamPort, more));

  /** Reads the first messages of a stream with a plain AMQP client. */
  const read = (stream, count) =>
    t.client.use(async (channel) => {
      const seen = [];
      await channel.prefetch(10_000);
      await channel.consume(stream, (message) => seen.push(message), {
        arguments: { 'x-stream-offset': 'first' },
      });
      await until(
        () => seen.length >= count,
        () => `${count} messages, not ${seen.length}`,
      );
      await channel.prefetch(10_000);
      return seen;
    });
  const numbers = async (count) =>
    (await read(t.out, count)).map(({ content }) => JSON.parse(content).n);

  return { declare, plain, over, start, read, numbers };
}
