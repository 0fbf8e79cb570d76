import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { handler, numbered, range, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const exact = { guarantee: 'exactly-once' };
const STORES = {
  'the embedded store': () => ({}),
  PostgreSQL: () => ({
    store: new PostgresStore({ connectionString: process.env.TEST_POSTGRES_URL }),
  }),
};
const counter = (source, name, more = {}) =>
  handler((_, ctx) => (ctx.state.set(ctx.state.get() + 1), { n: ctx.state.get() }), {
    source,
    key: () => 'key',
    state: { name, initial: 0 },
    ...more,
  });

describe.each(Object.keys(STORES))('on %s', (store) => {
  const options = (more = {}) => ({
    source: exact,
    sources: { other: { ...exact, queue: t.name('other'), ...more } },
    checkpoint: STORES[store](),
  });
  async function run(stages, own, other) {
    const app = await t.start(stages, options());
    await t.feed(own);
    await app.drain();
    await t.client.publish(t.name('other'), other);
    await app.drain();
    await app.close();
  }

  test("giving state a name keeps it and both sources' IDs, and taking the name away is refused", async () => {
    const name = t.name('counts');
    await run(
      [counter('in', undefined), handler(() => {}, { source: 'other' })],
      numbered(2),
      numbered(1),
    );
    await run([counter('in', name), counter('other', name)], numbered(3), numbered(2));
    expect(await t.numbers(4)).toEqual([1, 2, 3, 4]);
    for (const other of [undefined, t.name('renamed')])
      await expect(
        t.start([counter('in', other), counter('other', other)], options()),
      ).rejects.toThrow(/have moved to the state/);
  });

  test('two states that have data are not merged', async () => {
    await run([counter('in', undefined), counter('other', undefined)], numbered(1), numbered(1));
    const name = t.name('counts');
    await expect(t.start([counter('in', name), counter('other', name)], options())).rejects.toThrow(
      /cannot be merged/,
    );
  });

  test('a backlog on one source does not starve the other', async () => {
    const name = t.name('counts');
    await t.feed(numbered(20_000));
    await t.client.declare(t.name('other'));
    await t.client.publish(t.name('other'), numbered(1));
    await t.start([counter('in', name, { sink: undefined }), counter('other', name)], options());
    expect((await t.numbers(1))[0]).toBeLessThan(10_000);
  });
});

test('a replica looks up partitions that another owns, once they have caught up', async () => {
  const [name, queue] = [t.name('customers'), t.name('other')];
  const stages = [
    handler(async ({ n }, ctx) => ({ n: (await ctx.lookup(name, n)) ?? -1 }), { concurrency: 20 }),
    handler(({ n }, ctx) => ctx.state.set(n), {
      source: 'other',
      key: ({ n }) => n,
      state: { name },
    }),
  ];
  const options = () => ({
    sources: { other: { ...exact, queue, partitions: 4 } },
    sinks: { customers: { queue, partitions: { count: 4, key: ({ n }) => n } } },
    checkpoint: STORES.PostgreSQL(),
  });
  const sender = await t.start(stages, { ...options(), consume: false });
  await Promise.all(range(3000).map((n) => sender.sink('customers').send({ n })));
  await t.feed(numbered(100, 2900));
  const apps = await Promise.all([t.start(stages, options()), t.start(stages, options())]);
  await until(async () => (await apps[1].status('other')).partitions.length === 2);
  await t.feed(numbered(100));
  expect((await t.numbers(200)).sort((a, b) => a - b)).toEqual([
    ...range(100),
    ...range(100, 2900),
  ]);
});
