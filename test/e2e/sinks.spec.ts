import { handler, numbered, QUEUE_TYPES, range, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const echo = handler((value) => value);
const bind = (exchange, key) =>
  t.client
    .declare(t.out)
    .then(() => t.client.use((channel) => channel.bindQueue(t.out, exchange, key)));
const exchangeSink = (more = {}) => ({
  exchange: t.name('events'),
  declare: { type: 'topic' },
  routingKey: ({ n }) => `n.${n}`,
  ...more,
});

test.each(['exactly-once', 'at-least-once'])(
  'an %s exchange sink computes routing keys and properties',
  async (guarantee) => {
    const sink = exchangeSink({
      guarantee,
      properties: ({ n }) => ({ type: `type-${n}`, headers: { n } }),
    });
    await t.start(echo, { source: { guarantee }, sink });
    await bind(sink.exchange, 'n.*');
    await t.feed(numbered(2));
    expect(await t.client.take(t.out, 2)).toMatchObject(
      [0, 1].map((n) => ({
        fields: { routingKey: `n.${n}` },
        properties: {
          type: `type-${n}`,
          deliveryMode: 2,
          contentType: 'application/json',
          headers: { n, 'rmq-stream-correlation-id': `id-${n}` },
        },
      })),
    );
  },
);

test("a handler's own properties win over the sink's and the derived ones", async () => {
  await t.feed(numbered(1));
  const emit = handler((value, ctx) =>
    ctx.emit('out', value, { correlationId: 'mine', type: 'own', headers: { b: 2 } }),
  );
  await t.start(emit, { sink: { properties: { type: 'fixed', appId: 'app', headers: { a: 1 } } } });
  const [{ properties }] = await t.client.take(t.out, 1);
  expect(properties).toMatchObject({
    correlationId: 'mine',
    type: 'own',
    appId: 'app',
    headers: { a: 1, b: 2 },
  });
});

test.each(['exactly-once', 'at-least-once'])(
  'a header has the wire type that is stated, under %s',
  async (guarantee) => {
    const proxy = await t.proxy();
    const sent = [];
    proxy.onSend = (chunk) => sent.push(chunk);
    await t.feed(numbered(1));
    const headers = { count: { '!': 'long', value: 2n ** 60n + 1n } };
    await t.start(echo, {
      connection: proxy.url,
      source: { guarantee },
      sink: { properties: { headers } },
    });
    await t.numbers(1);
    expect(
      Buffer.concat(sent).includes(Buffer.from('\x05countl\x10\0\0\0\0\0\0\x01', 'latin1')),
    ).toBe(true);
  },
);

describe('an unroutable output', () => {
  test.each([
    ['routing key', { routingKey: () => '😀'.slice(0, 1) }],
    ['message ID', { properties: { messageId: '😀'.slice(0, 1) } }],
  ])('is noticed although its %s ends in half a character', async (_, more) => {
    await t.feed(numbered(1));
    const app = await t.start(echo, { sink: exchangeSink(more), shutdown: { timeout: 0 } });
    await app.down(/no binding/);
    await expect(app.sink().send({ n: 1 })).rejects.toThrow('no binding matches');
    expect(await t.leftAfter(app)).toBe(1);
  });

  test('holds its input until a binding exists, and can be observed', async () => {
    const returns = [];
    const sink = exchangeSink({ onReturn: ({ routingKey }) => returns.push(routingKey) });
    await t.feed(numbered(1));
    const first = await t.start(echo, { sink, shutdown: { timeout: 0 } });
    await first.down(/no binding matches the routing key "n.0"/);
    expect(returns[0]).toBe('n.0');
    expect(await t.leftAfter(first)).toBe(1);

    const second = await t.start(echo, { sink });
    await second.down(/no binding/);
    await bind(sink.exchange, '#');
    await second.drain();
    expect(await t.numbers(1)).toEqual([0]);
  });

  test.each([{ onUnroutable: 'drop' }, { logFailuresOnly: true }])(
    'is dropped and logged with %j',
    async (options) => {
      const sink = exchangeSink(options);
      const app = await t.start(echo, { sink });
      await bind(sink.exchange, 'n.3');
      await t.feed(numbered(10));
      await app.drain();
      expect(await t.numbers(1)).toEqual([3]);
      expect(t.logged(/dropped an output/)).toHaveLength(1);
      expect(await t.leftAfter(app)).toBe(0);
    },
  );

  test.each(['on request', 'after parkAfter'])(
    'is parked %s, and its replay runs no handler',
    async (when) => {
      let calls = 0;
      const sink = exchangeSink({
        guarantee: 'at-least-once',
        parkAfter: when === 'on request' ? undefined : 100,
      });
      const app = await t.start(
        handler((value) => (calls++, value)),
        { source: { guarantee: 'exactly-once' }, sink },
      );
      await bind(sink.exchange, 'n.1');
      await t.feed(numbered(2));
      if (when === 'on request') {
        await app.down(/no binding/);
        expect(await app.source().parkStuckOutputs()).toBe(1);
      }
      await app.drain();
      expect(await t.numbers(1)).toEqual([1]);
      expect(await app.deadLetters()).toMatchObject([
        { kind: 'output', reason: 'undeliverable', exchange: sink.exchange, routingKey: 'n.0' },
      ]);

      expect(await app.source().replayDeadLetters()).toMatchObject({
        replayed: 0,
        failed: [{ error: expect.stringMatching(/no binding/) }],
      });
      await bind(sink.exchange, 'n.0');
      expect(await app.source().replayDeadLetters()).toEqual({ replayed: 1, failed: [] });
      expect(await t.numbers(1)).toEqual([0]);
      expect(calls).toBe(2);
    },
  );
});

test.each(QUEUE_TYPES)('a full %s sink holds the input, and nothing is lost', async (type) => {
  await t.client.declare(t.out, type, { 'x-max-length': 50, 'x-overflow': 'reject-publish' });
  await t.feed(numbered(400));
  const app = await t.start(echo, { source: { prefetch: 40 } });
  await app.down(/the queue is full/);
  expect((await app.status()).backlog).toBeGreaterThan(200);
  const seen = new Set();
  await until(async () => (await t.numbers(0)).forEach((n) => seen.add(n)) ?? seen.size === 400);
  await app.up();
});

test.each(['exactly-once', 'at-least-once'])(
  'an output with a false userId is parked under %s, and the rest flow',
  async (guarantee) => {
    await t.feed(numbered(3));
    const app = await t.start(echo, {
      source: { guarantee },
      sink: { properties: ({ n }) => ({ userId: n === 1 ? 'someone-else' : undefined }) },
    });
    await app.drain();
    expect([...new Set(await t.numbers(2))]).toEqual([0, 2]);
    expect(await app.deadLetters()).toMatchObject([
      { reason: 'unpublishable', properties: { userId: 'someone-else' } },
    ]);
  },
);

test('outputs for a deleted exactly-once sink can be parked, and a late request parks nothing', async () => {
  await t.client.declare(t.out);
  const app = await t.start(echo, {
    source: { guarantee: 'exactly-once' },
    sink: { declare: false },
  });
  await t.client.remove(t.out);
  await t.feed(numbered(1));
  expect(await until(() => app.source().parkStuckOutputs())).toBe(1);
  await t.client.declare(t.out);
  expect(
    await Promise.all([app.source().parkStuckOutputs(), app.source().parkStuckOutputs()]),
  ).toEqual([0, 0]);
  await t.feed(numbered(1, 1));
  expect(await t.numbers(1)).toEqual([1]);
  expect(await t.letters(1)).toMatchObject([{ dead: { reason: 'undeliverable' } }]);
});

test('shutdown ends, and keeps the input, while parking waits for a full dead-letter queue', async () => {
  await t.client.declare(t.dead, 'classic', { 'x-max-length': 0, 'x-overflow': 'reject-publish' });
  await t.feed(numbered(1));
  const app = await t.start(echo, { sink: exchangeSink(), shutdown: { timeout: 0 } });
  await app.down(/no binding/);
  const parking = app.source().parkStuckOutputs();
  await app.down(/dead-letter.*the queue is full/);
  expect([await t.leftAfter(app), await parking]).toEqual([1, 0]);
});

describe('send()', () => {
  test('gives each message an ID, keeps the order and resolves on confirm', async () => {
    const app = await t.start(echo);
    await Promise.all(range(10_000).map((n) => app.sink().send({ n })));
    expect(await t.client.depth(t.out)).toBe(10_000);
    const messages = await t.client.take(t.out);
    expect(messages.map(({ content }) => JSON.parse(content).n)).toEqual(range(10_000));
    expect(new Set(messages.map(({ properties }) => properties.correlationId)).size).toBe(10_000);
  });

  test('rejects what is unroutable, refused or invalid', async () => {
    await t.client.declare(t.name('full'), 'classic', {
      'x-max-length': 0,
      'x-overflow': 'reject-publish',
    });
    const app = await t.start(echo, {
      sink: exchangeSink(),
      sinks: { full: { queue: t.name('full') }, gone: { exchange: t.name('gone') } },
    });
    await expect(app.sink().send({ n: 1 })).rejects.toThrow('no binding matches');
    await expect(app.sink('full').send(1)).rejects.toThrow('the queue is full');
    await expect(app.sink('gone').send(1)).rejects.toThrow('does not exist');
    await expect(app.sink().send({ n: 1 }, { messageid: 'x' })).rejects.toThrow(
      '"messageid" is not a property',
    );
  });

  test('makes a deleted queue again', async () => {
    const app = await t.start(echo);
    await app.sink().send({ n: 0 });
    await t.client.remove(t.out);
    await app.sink().send({ n: 1 });
    expect(await t.numbers(1)).toEqual([1]);
  });

  test('while the broker is away, waits for it, times out, or is refused past the limit', async () => {
    const proxy = await t.proxy();
    const app = await t.start(echo, {
      connection: proxy.url,
      sinks: { brief: { queue: t.name('brief'), sendTimeout: 3000 } },
    });
    await app.sink().send({ n: 0 });
    proxy.refusing = true;
    proxy.cut();
    const patient = app.sink().send({ n: 1 });
    const flood = range(100_001).map((n) =>
      app
        .sink('brief')
        .send(n)
        .catch(({ message }) => message),
    );
    expect(await flood.at(-1)).toMatch(/100000 sends .* are already waiting/);
    expect(
      (await Promise.all(flood)).filter((text) => /no confirm in 3000 ms/.test(text)),
    ).toHaveLength(100_000);
    proxy.refusing = false;
    await patient;
    await app.sink('brief').send('back');
    expect(await t.numbers(2)).toEqual([0, 1]);
    expect(await t.client.values(t.name('brief'))).toEqual(['back']);
  });
});
