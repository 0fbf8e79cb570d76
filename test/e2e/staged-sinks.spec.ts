// On the broker's default settings, under which it retries a refused output after three minutes.
import { handler, numbered, QUEUE_TYPES, range, useBroker } from '../support/app.js';
import { usePrivateBroker } from '../support/private-broker.js';
import { until } from '../support/wait.js';

const broker = usePrivateBroker({ impatient: false });
const t = useBroker(() => broker.url);
const echo = handler((value) => value);
const source = { guarantee: 'exactly-once' };
const bounded = { 'x-max-length': 100, 'x-overflow': 'reject-publish' };
const exchangeSink = (more = {}) => ({
  exchange: t.name('events'),
  declare: { type: 'topic' },
  routingKey: ({ n }) => `n.${n}`,
  guarantee: 'exactly-once',
  ...more,
});
const bind = async (exchange, key) => {
  await t.client.declare(t.out);
  await t.client.use((channel) => channel.bindQueue(t.out, exchange, key));
};

/** Consumes the sink until it has given `count` outputs. */
const read = (count) =>
  t.client.use(async (channel) => {
    const seen = [];
    await channel.prefetch(50);
    await channel.consume(
      t.out,
      (message) => (seen.push(JSON.parse(message.content).n), channel.ack(message)),
    );
    await until(
      () => seen.length >= count,
      () => `${count} outputs, not ${seen.length}`,
    );
    return seen;
  });

/** The timeout is below the check's interval of one minute, which a first check must not wait for. */
async function waitUntilUnhealthy(app, pattern) {
  await until(() => pattern.test(app.health().reason ?? ''), `health to match ${pattern}`, 40_000);
}

test.each([
  ['classic', 'its argument', bounded],
  ['quorum', 'its argument', bounded],
  ['classic', 'its size in bytes', { 'x-max-length-bytes': 1000, 'x-overflow': 'reject-publish' }],
  ['quorum', 'a policy', {}],
])('a %s sink that %s bounds flows again once it is read', async (type, by, args) => {
  await t.client.declare(t.out, type, args);
  if (by === 'a policy')
    await broker.node.ctl(
      'set_policy',
      t.out,
      `^${t.out}$`,
      '{"max-length":100,"overflow":"reject-publish"}',
    );
  await t.feed(numbered(3000));
  const app = await t.start(echo, { source, sink: by === 'a policy' ? { maxLength: 100 } : {} });
  await waitUntilUnhealthy(app, /the sink is full/);
  expect((await app.status()).staged).toBeGreaterThan(0);
  await expect(app.checkpoints.drain({ signal: AbortSignal.timeout(300) })).rejects.toThrow();
  expect(await read(3000)).toEqual(range(3000));
  await app.drain();
  await app.up();
});

test.each(QUEUE_TYPES)(
  'outputs that wait for room in a %s sink keep their order through a restart',
  async (type) => {
    await t.client.declare(t.out, type, bounded);
    await t.feed(numbered(500));
    const first = await t.start(echo, { source, shutdown: { timeout: 0 } });
    await until(async () => (await first.status()).published === 500);
    await first.close();
    await t.start(echo, { source });
    expect(await read(500)).toEqual(range(500));
  },
);

test.each([1, 40, 10_000])(
  '%d outputs that match no binding are reported, and hold the input back',
  async (count) => {
    await t.feed(numbered(count));
    const app = await t.start(echo, { source, sink: exchangeSink(), shutdown: { timeout: 0 } });
    await waitUntilUnhealthy(app, /the broker is holding outputs/);
    await expect(app.checkpoints.drain({ signal: AbortSignal.timeout(300) })).rejects.toThrow();
    expect((await app.status()).published).toBeLessThan(8000);
  },
);

test('a few outputs that a policy-bound sink refuses are reported', async () => {
  await t.client.declare(t.out);
  await broker.node.ctl(
    'set_policy',
    t.out,
    `^${t.out}$`,
    '{"max-length":10,"overflow":"reject-publish"}',
  );
  await t.feed(numbered(13));
  await waitUntilUnhealthy(await t.start(echo, { source }), /the broker is holding outputs/);
});

test("with onUnroutable: 'drop', outputs that match no binding hold nothing up", async () => {
  const sink = exchangeSink({ onUnroutable: 'drop' });
  const app = await t.start(echo, { source, sink });
  await bind(sink.exchange, 'n.999');
  await t.feed(numbered(1000));
  await app.drain();
  expect([await t.numbers(1), app.health().status]).toEqual([[999], 'up']);
});

test("no canary reaches the consumers of a sink's exchange, which may be made again", async () => {
  const sink = exchangeSink({ declare: { type: 'fanout' } });
  const app = await t.start(echo, { source, sink });
  await bind(sink.exchange, '');
  await t.feed(numbered(1000));
  await app.drain();
  expect(await t.numbers(1000)).toEqual(range(1000));
  const deletedAt = Date.now();
  await t.client.use(async (channel) => {
    await channel.deleteExchange(sink.exchange);
    await channel.assertExchange(sink.exchange, 'fanout');
  });
  await bind(sink.exchange, '');
  await until(() => Date.now() > deletedAt + 500);
  await t.feed(numbered(1, 1000));
  expect(await t.numbers(1)).toEqual([1000]);
});

test.each(['queue', 'exchange'])(
  'a lost connection that overfills the staging queue holds nothing up, for a sink %s',
  async (kind) => {
    const sink = kind === 'queue' ? {} : exchangeSink({ declare: { type: 'fanout' } });
    const proxy = await t.proxy();
    const many = handler(function* () {
      for (const n of range(12_000)) yield { n };
    });
    const app = await t.start(many, { source, sink, connection: proxy.url });
    if (kind === 'exchange') await bind(sink.exchange, '');
    await t.feed(numbered(1));
    for (const arrived of [500, 2500, 4500]) {
      await until(async () => (await t.client.depth(t.out)) > arrived);
      proxy.cut();
    }
    await app.checkpoints.drain({ signal: AbortSignal.timeout(30_000) });
    expect(await t.client.depth(t.out)).toBe(12_000);
  },
);

test('a sink that is deleted under load flows again, or is reported', async () => {
  await t.feed(numbered(20_000));
  const app = await t.start(echo, { source, shutdown: { timeout: 0 } });
  for (let round = 0; round < 2 && app.health().status === 'up'; round++) {
    await until(async () => (await t.client.depth(t.out)) > 500 || app.health().status === 'down');
    await t.client.remove(t.out);
  }
  const isHeld = () => /holding outputs/.test(app.health().reason ?? '');
  const drained = app.drain().then(
    () => 'drained',
    () => {},
  );
  expect(await Promise.race([drained, until(isHeld).catch(() => {})])).toBeTruthy();
});

test('the staging queue of a sink that is gone is removed, and rare queues are not made at all', async () => {
  const staging = `${t.in}.rmq-stream.staging.0.q.${t.out}`;
  const canaries = `${staging}.rmq-stream.canaries`;
  await t.feed(numbered(1));
  const first = await t.start(echo, { source });
  await first.drain();
  await first.close();
  const listed = (await broker.node.ctl('list_queues', 'name'))
    .split('\n')
    .filter((it) => it.startsWith(`${t.in}.`));
  expect(listed.map((it) => it.slice(t.in.length + 1)).sort()).toEqual([
    'dead-letter',
    ...['crashes', 'lock', 'marker.0'].map((suffix) => `rmq-stream.${suffix}`),
    ...[staging, canaries].map((it) => it.slice(t.in.length + 1)),
  ]);
  await t.start(echo, { source, sink: { queue: t.name('other') } });
  for (const queue of [staging, canaries])
    await until(async () => !(await t.client.inspect(queue)));
});

test('a staging queue of 0.1.0 works, and is replaced once it is empty', async () => {
  const staging = t.name(`in.rmq-stream.staging.0.q.${t.out}`);
  await t.client.declare(staging, 'quorum', {
    'x-dead-letter-exchange': '',
    'x-dead-letter-routing-key': t.out,
    'x-dead-letter-strategy': 'at-least-once',
    'x-overflow': 'reject-publish',
    'x-max-length': 20_000,
    'x-max-length-bytes': 2 ** 28,
    'x-delivery-limit': -1,
  });
  await t.feed(numbered(500));
  const app = await t.start(echo, { source });
  await until(
    async () =>
      !/x-dead-letter-routing-key/.test(
        (await broker.node.ctl('list_queues', 'name', 'arguments'))
          .split('\n')
          .find((it) => it.startsWith(`${staging}\t`)),
      ),
  );
  await t.feed(numbered(500, 500));
  await app.drain();
  expect(await t.numbers(1000)).toEqual(range(1000));
});

test('a direct exchange sink with one full queue waits long between copies', async () => {
  const sink = exchangeSink({ guarantee: 'at-least-once', declare: { type: 'fanout' } });
  const app = await t.start(echo, { sink, shutdown: { timeout: 0 } });
  await bind(sink.exchange, '');
  await t.client.declare(t.name('full'), 'classic', { ...bounded, 'x-max-length': 0 });
  await t.client.use((channel) => channel.bindQueue(t.name('full'), sink.exchange, ''));
  await t.feed(numbered(1));
  await app.down(/the queue is full/);
  const refusedAt = Date.now();
  await until(async () => (await t.client.depth(t.out)) > 1);
  expect(Date.now() - refusedAt).toBeGreaterThan(2000);
});
