// An ordinary amqplib client, to feed queues and read them back without the library.
import { connect } from 'amqplib';
import { until } from './wait.js';

const ROUND = 5000;

export class Client {
  /** Open channels that `inspect` reuses. Tests poll it, and a new channel costs the broker more than the query. */
  #idleChannels = new Set();

  constructor(url) {
    this.url = url;
  }

  /** Opens a confirm channel, and the connection if there is none or it has failed. */
  async #openChannel() {
    this.connection ??= connect(this.url, { noDelay: true }).then(
      (connection) =>
        connection.on('error', () => {}).on('close', () => (this.connection = undefined)),
      (error) => {
        this.connection = undefined;
        throw error;
      },
    );
    const channel = await (await this.connection).createConfirmChannel();
    return channel.on('error', () => {}).on('close', () => this.#idleChannels.delete(channel));
  }

  /** Runs `work` on a new confirm channel. */
  async use(work) {
    const channel = await this.#openChannel();
    try {
      return await work(channel);
    } finally {
      await channel.close().catch(() => {});
    }
  }

  declare(queue, type = 'classic', args = {}) {
    return this.use((channel) =>
      channel.assertQueue(queue, { arguments: { 'x-queue-type': type, ...args } }),
    );
  }

  /** Each message is `[body, properties]`. A body that is no Buffer is sent as JSON. */
  publish(queue, messages, exchange = '') {
    return this.use(async (channel) => {
      let count = 0;
      for (const [body, properties] of messages) {
        const bytes = Buffer.isBuffer(body) ? body : Buffer.from(JSON.stringify(body));
        channel.publish(exchange, queue, bytes, { persistent: true, ...properties });
        if (++count % 2000 === 0 || bytes.length > 100_000) await channel.waitForConfirms();
      }
      await channel.waitForConfirms();
    });
  }

  /** Returns `undefined` for a queue that does not exist. */
  async inspect(queue) {
    const [idleChannel] = this.#idleChannels;
    this.#idleChannels.delete(idleChannel);
    const channel = idleChannel ?? (await this.#openChannel());
    try {
      const counts = await channel.checkQueue(queue);
      this.#idleChannels.add(channel);
      return counts;
    } catch (error) {
      // Any error of `checkQueue` has closed the channel.
      if (error.code !== 404) {
        throw error;
      }
    }
  }

  async depth(queue) {
    return (await this.inspect(queue))?.messageCount;
  }

  /** Waits for `count` messages, and takes those and any more that are there. */
  async take(queue, count = 0, timeout = undefined) {
    const what = async () => `${count} messages in ${queue}, which has ${await this.depth(queue)}`;
    await until(async () => (await this.depth(queue)) >= count, what, timeout);
    const messages = [];
    await this.each(queue, (message) => messages.push(message));
    return messages;
  }

  async values(queue, count) {
    return (await this.take(queue, count)).map(({ content }) => JSON.parse(content));
  }

  /**
   * Takes what is in the queue now. The broker never sends more than is then acknowledged, since a
   * quorum queue can put what it gets back in another order.
   */
  each(queue, visit) {
    return this.use(async (channel) => {
      for (let left = (await channel.checkQueue(queue)).messageCount; left > 0; left -= ROUND) {
        const round = [];
        const size = Math.min(left, ROUND);
        await channel.prefetch(size);
        const { consumerTag } = await channel.consume(queue, (message) => round.push(message));
        await until(
          () => round.length === size,
          () => `${size} messages of ${queue}; got ${round.length}`,
        );
        await channel.cancel(consumerTag);
        round.forEach((message) => visit(message));
        channel.ack(round.at(-1), true);
      }
    });
  }

  /** Returns all that is in the queue, as an app does that crashes with it in hand. */
  async giveBack(queue, times) {
    const count = await this.depth(queue);
    for (let round = 0; round < times; round++) {
      await this.use(async (channel) => {
        let held = 0;
        await channel.consume(queue, () => held++);
        await until(() => held === count);
      });
      await until(async () => (await this.depth(queue)) === count);
    }
  }

  remove(...queues) {
    return this.use(async (channel) => {
      for (const queue of queues) await channel.deleteQueue(queue);
    });
  }

  async close() {
    this.#idleChannels.clear();
    await this.connection?.then((it) => it.close()).catch(() => {});
  }
}
