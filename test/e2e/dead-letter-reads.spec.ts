import { NonRetryableError } from 'nestjs-rmq-stream';
import { DeadLetterQueue } from '../../libs/rmq-stream/src/dead-letters/dead-letter-queue.js';
import { type DeadLetter, writeLetter } from '../../libs/rmq-stream/src/dead-letters/letter.js';
import { connectionSchema } from '../../libs/rmq-stream/src/options/connection-schema.js';
import { RabbitBroker } from '../../libs/rmq-stream/src/rabbitmq/rabbit-broker.js';
import { KEEPING } from '../../libs/rmq-stream/src/topology/ensure.js';
import { handler, numbered, range, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();

const getNumbers = (letters: DeadLetter[]): number[] =>
  letters.map(({ body }) => JSON.parse(body.toString()).n);

function openBroker(url: string = t.url): RabbitBroker {
  const broker = new RabbitBroker(connectionSchema.parse({ url }));
  t.defer(() => broker.close());
  return broker;
}

function openQueue(url: string = t.url): DeadLetterQueue {
  const broker = openBroker(url);
  return new DeadLetterQueue(t.dead, t.in, () => broker);
}

/** Publishes `count` dead letters that failed in the same millisecond, and returns the messages. */
async function fillQueue(count: number, deliveryLimit?: number): Promise<unknown[]> {
  await t.client.declare(t.in);
  await (deliveryLimit === undefined
    ? openBroker().declareQueue(t.dead, KEEPING)
    : t.client.declare(t.dead, 'quorum', { 'x-delivery-limit': deliveryLimit }));
  const messages = range(count).map((n) => {
    const letter: DeadLetter = {
      id: `1.${crypto.randomUUID()}`,
      kind: 'message',
      reason: 'handler-failed',
      error: 'no',
      attempts: 1,
      deaths: 1,
      failedAt: '2026-01-01T00:00:00.000Z',
      queue: t.in,
      exchange: '',
      routingKey: t.in,
      body: Buffer.from(JSON.stringify({ n })),
      properties: { correlationId: `id-${n}` },
    };
    const { body, properties } = writeLetter(letter, t.dead);
    return [body, properties];
  });
  await t.client.publish(t.dead, messages);
  return messages;
}

/** Lists through a connection that is cut at the first chunk to the broker for which `shouldCut` is true. */
async function listUntilCut(shouldCut: (chunk: Buffer) => boolean): Promise<void> {
  const proxy = await t.proxy();
  proxy.onSend = (chunk: Buffer): void => {
    if (shouldCut(chunk)) {
      proxy.refusing = true;
      proxy.cut();
    }
  };
  await openQueue(proxy.url)
    .list()
    .catch(() => undefined);
}

const BASIC_ACK = Buffer.from([0, 0, 0, 13, 0, 60, 0, 80]);
const BASIC_CANCEL = Buffer.from([0, 60, 0, 30]);

describe('DeadLetterQueue', () => {
  test('list, repeated on a queue without a delivery limit, publishes no copy', async () => {
    await fillQueue(3);
    const queue = openQueue();
    for (let readCount = 0; readCount < 4; readCount++) {
      expect(getNumbers(await queue.list())).toEqual(range(3));
    }
    const messages = await t.client.take(t.dead, 3);
    expect(messages.map(({ fields }) => fields.redelivered)).toEqual([true, true, true]);
  });

  test('list with a limit, on a queue of 2,100, keeps the order in the broker', async () => {
    await fillQueue(2100);
    const queue = openQueue();
    for (const limit of [100, 1, 1]) {
      const { letters, total } = await queue.search({ limit });
      expect([getNumbers(letters), total]).toEqual([range(limit), 2100]);
    }
    expect(await t.numbers(2100, t.dead)).toEqual(range(2100));
  });

  test('list and replay, after a reader died part of the way through, keep the order', async () => {
    await fillQueue(30);
    const queue = openQueue();
    await queue.list();
    await listUntilCut((chunk) => chunk.includes(BASIC_CANCEL));
    expect(getNumbers(await queue.list())).toEqual(range(30));
    await queue.replay();
    expect(await t.numbers(30, t.in)).toEqual(range(30));
  });

  test('list, after a reader died between copying and acknowledging, shows and leaves each once', async () => {
    await fillQueue(5, 4);
    const queue = openQueue();
    await queue.list();
    await listUntilCut((chunk) => chunk.includes(BASIC_ACK));
    await until(async () => (await t.client.depth(t.dead)) === 10);
    const { letters, total } = await queue.search();
    expect([getNumbers(letters), total]).toEqual([range(5), 5]);
    expect(await t.numbers(5, t.dead)).toEqual(range(5));
  });

  test('replay and discard, with two copies of each dead letter, count and remove each once', async () => {
    await t.client.publish(t.dead, await fillQueue(20));
    const queue = openQueue();
    expect(await queue.discard({ id: 'id-0' })).toBe(1);
    expect(await queue.replay()).toEqual({ replayed: 19, failed: [] });
    expect([await t.numbers(19, t.in), await t.client.depth(t.dead)]).toEqual([range(19, 1), 0]);
  });

  test('list, with equal messages from another program, shows each', async () => {
    await fillQueue(0);
    await t.client.publish(t.dead, [...numbered(1), ...numbered(1)]);
    expect(getNumbers(await openQueue().list())).toEqual([0, 0]);
  });

  test('each, aborted or failing more often than the delivery limit, loses nothing', async () => {
    await fillQueue(20, 2);
    const queue = openQueue();
    for (let readCount = 0; readCount < 3; readCount++) {
      const failing = queue.each({}, () => {
        throw new Error('visitor failed');
      });
      await expect(failing).rejects.toThrow('visitor failed');
      await queue.each({ signal: AbortSignal.abort() }, () => undefined);
    }
    expect(getNumbers(await queue.list())).toEqual(range(20));
  });
});

test('listDeadLetters, repeated while the app runs, keeps the order of failure', async () => {
  await t.feed(numbered(20));
  const app = await t.start(handler(() => Promise.reject(new NonRetryableError('no'))));
  await app.drain();
  await app.deadLetters();
  await listUntilCut((chunk) => chunk.includes(BASIC_CANCEL));
  await listUntilCut((chunk) => chunk.includes(BASIC_CANCEL));
  expect(getNumbers(await app.deadLetters())).toEqual(range(20));
});
