// What the library relies on in a broker. The harness and the simulator are trustworthy as far as their brokers pass this too.
import { connectionSchema } from '../../libs/rmq-stream/src/options/connection-schema.js';
import { RabbitBroker } from '../../libs/rmq-stream/src/rabbitmq/rabbit-broker.js';
import { MemoryBroker } from '../../libs/rmq-stream/src/testing/memory-broker.js';
import { MemoryServer } from '../../libs/rmq-stream/src/testing/memory-server.js';
import { useBroker } from '../support/app.js';
import { useSimulatedServers } from '../support/simulated-servers.js';
import { until } from '../support/wait.js';

const t = useBroker();
const server = new MemoryServer();
const simulated = useSimulatedServers();
const quorum = { 'x-queue-type': 'quorum' };
const outputs = (routingKey, texts, properties = {}) =>
  [...texts].map((text) => ({
    routingKey,
    body: Buffer.from(text),
    properties: { messageId: text, ...properties },
  }));

describe.each([
  ['RabbitBroker', () => new RabbitBroker(connectionSchema.parse(t.url))],
  ['MemoryBroker', () => new MemoryBroker(server)],
  ['SimulatedBroker', () => simulated.connectBroker().broker],
])('%s', (_, create) => {
  let broker, publisher;
  const connect = () => {
    const one = create();
    t.defer(() => one.close());
    return one;
  };
  const depthIs = (queue, depth) =>
    until(async () => (await broker.inspectQueue(queue)).messages === depth);

  async function read(queue, count, prefetch = 100, args = undefined) {
    const channel = await broker.openConsumer();
    const got = [];
    await channel.consume(queue, prefetch, (delivery) => got.push(delivery), args);
    await until(() => got.length >= count);
    return { channel, got, text: () => got.map(({ content }) => content).join('') };
  }

  beforeEach(async () => {
    broker = connect();
    publisher = await broker.openPublisher();
    await broker.declareQueue(t.in, { arguments: quorum });
  });

  test('delivers in order, with properties, as far as the prefetch allows', async () => {
    expect(await publisher.publish('', outputs(t.in, 'abcd', { headers: { n: 1 } }))).toEqual([]);
    const { channel, got, text } = await read(t.in, 2, 2);
    await depthIs(t.in, 2);
    expect(got[0]).toMatchObject({
      properties: { messageId: 'a', headers: { n: 1 } },
      fields: { routingKey: t.in, redelivered: false },
    });
    channel.ack(got[0], false);
    await until(() => text() === 'abc');
    expect(await broker.inspectQueue(t.in)).toEqual({ messages: 1, consumers: 1 });
  });

  test('gives each header value in the form that its wire type is read as', async () => {
    const typed = (type, value) => ({ '!': type, value });
    const big = 2n ** 60n + 1n;
    const pairs = [
      [5n, 5],
      [big, big],
      [1e18, 10n ** 18n],
      [1e300, 1e300],
      [typed('long', 2), 2],
      [typed('int64', big), big],
      [typed('double', 1e18), 1e18],
      [typed('float', 0.1), Math.fround(0.1)],
      [typed('timestamp', 7n), typed('timestamp', 7)],
      [typed('decimal', { places: 1, digits: 5 }), typed('decimal', { places: 1, digits: 5 })],
      [typed('table', { n: 5n, gone: undefined }), { n: 5 }],
      [typed('table', { '!': 5n }), typed('table', { '!': 5 })],
    ];
    const headers = { list: pairs.map(([sent]) => sent) };
    expect(await publisher.publish('', outputs(t.in, 'a', { headers }))).toEqual([]);
    const { got } = await read(t.in, 1);
    expect(got[0].properties.headers.list).toEqual(pairs.map(([, delivered]) => delivered));
  });

  test('returns what a closed channel has not acknowledged, and counts the returns', async () => {
    await publisher.publish('', outputs(t.in, 'abcde'));
    const { channel, got } = await read(t.in, 5);
    await channel.cancel();
    channel.ack(got[1], true);
    channel.ack(got[3], false);
    await channel.ping();
    await channel.close();
    await depthIs(t.in, 2);
    const again = await read(t.in, 2);
    expect(again.text()).toBe('ce');
    expect(again.got[0]).toMatchObject({
      fields: { redelivered: true },
      properties: { headers: { 'x-delivery-count': 1 } },
    });
  });

  test('puts a second return behind what is left of the first', async () => {
    await publisher.publish('', outputs(t.in, 'abcde'));
    for (const prefetch of [4, 2]) {
      await (await read(t.in, prefetch, prefetch)).channel.close();
      await depthIs(t.in, 5);
    }
    expect((await read(t.in, 5)).text()).toBe('cdabe');
  });

  test('dead-letters what is rejected', async () => {
    const staging = t.name('staging');
    await broker.declareQueue(staging, {
      arguments: { ...quorum, 'x-dead-letter-exchange': '', 'x-dead-letter-routing-key': t.in },
    });
    await publisher.publish('', outputs(staging, 'abc'));
    const { channel, got } = await read(staging, 3);
    channel.ack(got[0], false);
    channel.reject(got[2], true);
    expect((await read(t.in, 2)).text()).toBe('bc');
  });

  test('refuses what is unroutable, what meets a full queue, and what has no exchange', async () => {
    await broker.declareQueue(t.out, {
      arguments: { 'x-max-length': 1, 'x-overflow': 'reject-publish' },
    });
    await publisher.publish('', outputs(t.out, 'a'));
    const refusals = await publisher.publish('', [
      ...outputs(t.name('missing'), 'b'),
      ...outputs(t.in, 'c'),
      ...outputs(t.out, 'd'),
    ]);
    expect(refusals.map(({ kind, output }) => `${output.body} ${kind}`)).toEqual([
      'b unroutable',
      'd full',
    ]);
    expect(await publisher.publish(t.name('missing'), outputs('', 'e'))).toMatchObject([
      { kind: 'interrupted' },
    ]);
    expect(publisher.lost.aborted).toBe(true);
  });

  test('routes through exchanges', async () => {
    const exchange = t.name('events');
    expect(await broker.hasExchange(exchange)).toBe(false);
    await expect(broker.bind(t.in, { exchange, routingKey: 'a.*' })).rejects.toMatchObject({
      code: 'NOT_FOUND',
    });
    await broker.declareExchange(exchange, { type: 'topic' });
    await broker.bind(t.in, { exchange, routingKey: 'a.*' });
    expect(
      await publisher.publish(exchange, [...outputs('a.b', 'x'), ...outputs('a.b.c', 'y')]),
    ).toMatchObject([{ kind: 'unroutable' }]);
    expect((await read(t.in, 1)).got).toMatchObject([{ fields: { exchange, routingKey: 'a.b' } }]);
  });

  test("refuses a declaration that differs, and tells a queue's arguments", async () => {
    await expect(
      broker.declareQueue(t.in, { arguments: { ...quorum, 'x-max-length': 1 } }),
    ).rejects.toMatchObject({ code: 'TOPOLOGY_CONFLICT' });
    await broker.declareQueue(t.out, {
      arguments: {
        ...quorum,
        'x-dead-letter-exchange': '',
        'x-max-length': 9,
        'x-delivery-limit': 4,
      },
    });
    await broker.declareQueue(t.dead, {});
    const single = t.name('single');
    await broker.declareQueue(single, { arguments: { 'x-single-active-consumer': true } });
    expect(
      await Promise.all([t.in, t.out, t.dead, single].map((queue) => broker.queueArguments(queue))),
    ).toEqual([
      quorum,
      { ...quorum, 'x-dead-letter-exchange': '', 'x-max-length': 9, 'x-delivery-limit': 4 },
      { 'x-queue-type': 'classic' },
      { 'x-queue-type': 'classic', 'x-single-active-consumer': true },
    ]);
  });

  test('deletes a message that is redelivered more often than the limit allows', async () => {
    await broker.declareQueue(t.out, { arguments: { ...quorum, 'x-delivery-limit': 2 } });
    await publisher.publish('', outputs(t.out, 'ab'));
    for (const left of [2, 2, 1]) {
      const channel = await broker.openConsumer();
      const first = await channel.get(t.out);
      expect(String(first.content)).toBe('a');
      await channel.close();
      await depthIs(t.out, left);
    }
    expect((await read(t.out, 1)).text()).toBe('b');
  });

  test('gives a queue with a single active consumer to the next when the first is cancelled', async () => {
    await broker.declareQueue(t.out, {
      arguments: { ...quorum, 'x-single-active-consumer': true },
    });
    const [first, second] = [await read(t.out, 0), await read(t.out, 0)];
    await publisher.publish('', outputs(t.out, 'ab'));
    await until(() => first.text() === 'ab');
    first.channel.ack(first.got[1], true);
    await first.channel.cancel();
    await publisher.publish('', outputs(t.out, 'c'));
    await until(() => second.text() === 'c');
  });

  test('tells a consumer that its queue is gone', async () => {
    const { channel } = await read(t.in, 0);
    await broker.deleteQueue(t.in);
    await until(() => channel.lost.aborted);
    expect(await broker.inspectQueue(t.in)).toBeUndefined();
  });

  test('gives a lock to one holder, until its connection ends', async () => {
    const name = `${t.in}.lock`;
    const holder = connect();
    const lock = await holder.lock(name);
    expect([await broker.lock(name), await holder.lock(name)]).toEqual([undefined, undefined]);
    await holder.close();
    expect(lock.lost.aborted).toBe(true);
    await (await until(() => broker.lock(name))).release();
  });

  test('reads a stream from an offset', async () => {
    await broker.declareQueue(t.out, { arguments: { 'x-queue-type': 'stream' } });
    await publisher.publish('', outputs(t.out, 'abc'));
    const { got, text } = await read(t.out, 2, 10, { 'x-stream-offset': 1 });
    expect([text(), got[0].properties.headers['x-stream-offset']]).toEqual(['bc', 1]);
  });
});

test('RabbitBroker names the queue that the broker does not answer about', async () => {
  const proxy = await t.proxy();
  const broker = new RabbitBroker(connectionSchema.parse(proxy.url));
  t.defer(() => broker.close());
  await broker.declareQueue(t.in, { arguments: quorum });
  const channel = await broker.openConsumer();
  proxy.stall('down');
  const named = `did not answer about the queue "${t.in}" in 10 s`;
  await Promise.all(
    [broker.inspectQueue(t.in), channel.get(t.in)].map((it) => expect(it).rejects.toThrow(named)),
  );
  proxy.cut();
});
