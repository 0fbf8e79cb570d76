import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { partitionOf } from '../../libs/rmq-stream/src/output/route.js';
import { handler, numbered, range, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const shared = (source = {}, more = {}) => ({
  source: { guarantee: 'exactly-once', ...source },
  checkpoint: { store: new PostgresStore({ connectionString: process.env.TEST_POSTGRES_URL }) },
  ...more,
});
const key = ({ n }) => `key-${n % 10}`;
const counter = handler(
  ({ n }, ctx) => (ctx.state.set(ctx.state.get() + 1), { n, count: ctx.state.get() }),
  { key, state: { initial: 0 } },
);
const counted = async (count) =>
  (await t.client.values(t.out, count)).filter(({ n, count }) => count === Math.floor(n / 10) + 1)
    .length;

test('an unpartitioned source has one owner, and standbys that can read its state', async () => {
  const [first, second] = [await t.start(counter, shared()), await t.start(counter, shared())];
  await t.feed(numbered(20));
  expect(await counted(20)).toBe(20);
  expect([second.health().sources.in, await second.source().getState('key-3')]).toEqual([
    'standby',
    2,
  ]);
  await first.close();
  await t.feed(numbered(20, 20));
  expect(await counted(20)).toBe(20);
});

test.each([false, true])(
  'a sink spreads keys over partitions, which replicas share and hand over (packed: %s)',
  async (pack) => {
    const raw = t.name('raw');
    const options = () =>
      shared(
        { partitions: 4 },
        {
          sources: { raw: { queue: raw, guarantee: 'exactly-once', prefetch: 50 } },
          sinks: { spread: { queue: t.in, pack, partitions: { count: 4, key } } },
        },
      );
    const providers = [counter, handler((value) => value, { source: 'raw', sink: 'spread' })];
    const first = await t.start(providers, options());
    await t.client.publish(raw, numbered(100));
    expect(await counted(100)).toBe(100);

    const second = await t.start(providers, options());
    const shares = () =>
      Promise.all([first, second].map(async (app) => (await app.status()).partitions));
    await until(async () => (await shares()).every((owned) => owned.length === 2));
    expect((await shares()).flat().sort()).toEqual(range(4));
    await Promise.all(range(100, 100).map((n) => second.sink('spread').send({ n })));
    expect(await counted(100)).toBe(100);

    await first.close();
    await t.client.publish(raw, numbered(100, 200));
    expect(await counted(100)).toBe(100);
    expect(await second.source().getState('key-7')).toBe(30);
  },
);

test('a source that has gained state still delivers what its competing replicas left', async () => {
  await t.client.declare(t.out);
  const options = () => shared({}, { sink: { declare: false }, shutdown: { timeout: 0 } });
  const echo = handler((value) => value);
  const first = await t.start(echo, options());
  first.source().pause();
  const second = await t.start(echo, options());
  await t.client.remove(t.out);
  await t.feed(numbered(1));
  await until(async () => (await second.status()).processed === 1);
  await Promise.all([first.close(), second.close()]);
  await t.client.declare(t.out);
  await t.start(counter, options());
  expect(await t.client.values(t.out, 1)).toEqual([{ n: 0 }]);
});

test('another number of partitions is refused', async () => {
  await (await t.start(counter, shared({ partitions: 2 }))).close();
  await expect(t.start(counter, shared({ partitions: 3 }))).rejects.toThrow(
    'has 2 partitions, not 3',
  );
});

test('the partition of a key is its CRC-32', () => {
  expect(partitionOf('123456789', 1000)).toBe(0xcbf43926 % 1000);
});
