import { fromPg, PostgresStore } from 'nestjs-rmq-stream/postgres';
import pg from 'pg';
import { gate, range, useBroker } from '../support/app.js';
import { createDatabase, sql } from '../support/postgres.js';
import { until } from '../support/wait.js';

const t = useBroker();
let database, schema;
beforeEach(() => {
  const pool = new pg.Pool({ connectionString: process.env.TEST_POSTGRES_URL });
  t.defer(() => pool.end());
  [database, schema] = [fromPg(pool), `s${crypto.randomUUID().slice(0, 8)}`];
});
const start = (options = {}) =>
  t.start([], {
    sources: { in: undefined },
    checkpoint: { store: new PostgresStore({ database, schema }) },
    ...options,
  });
const send = (app, numbers, sink = 'out', properties = undefined) =>
  database.transaction(async (tx) => {
    for (const n of numbers) await app.sink(sink).sendOnCommit(tx, { n }, properties);
  });

test('a slow transaction is delivered after later ones have been', async () => {
  const app = await start();
  const [written, held] = [gate(), gate()];
  const slow = database.transaction((tx) =>
    app
      .sink()
      .sendOnCommit(tx, { n: 0 })
      .then(written.open)
      .then(() => held.opened),
  );
  await written.opened;
  await send(app, [1]);
  expect(await t.numbers(1)).toEqual([1]);
  held.open();
  await slow;
  expect(await t.numbers(1)).toEqual([0]);
});

test.each(['exactly-once', 'at-least-once'])(
  'an %s sink gets more than a page in order, from whichever replica',
  async (guarantee) => {
    const [first, second] = [
      await start({ sink: { guarantee } }),
      await start({ sink: { guarantee } }),
    ];
    await send(first, range(1200));
    await send(second, range(1200, 1200));
    await first.drain();
    await second.drain();
    await first.close();
    await send(second, [2400]);
    expect(await t.numbers(2401)).toEqual(range(2401));
  },
);

test('a stuck sink shows in health with its backlog, and holds up no other', async () => {
  const exchange = t.name('events');
  const app = await start({
    sinks: { stuck: { exchange, declare: { type: 'fanout' }, guarantee: 'at-least-once' } },
  });
  for (const n of range(4)) await send(app, [n], 'stuck').then(() => app.down(/no binding/));
  await send(app, [9]);
  expect(await t.numbers(1)).toEqual([9]);
  await until(() => app.health().outbox.backlog > 0 && app.health().outbox.oldestMs > 0);
  await t.client.use((channel) => channel.bindQueue(t.out, exchange, ''));
  expect([...new Set(await t.numbers(4))]).toEqual(range(4));
  await app.up();
});

test('what the broker can never take becomes a letter', async () => {
  const app = await start();
  await send(app, [0], 'out', { userId: 'someone-else' });
  await send(app, [1]);
  expect([
    await t.numbers(1),
    await t.numbers(1, `${t.out}.rmq-stream.outbox.dead-letter`),
  ]).toEqual([[1], [0]]);
});

test('a bad value, sink or store is refused in the call', async () => {
  const app = await start({ sinks: { events: { exchange: 'amq.topic' } } });
  await expect(send(app, [NaN])).rejects.toThrow(/cannot be written as JSON/);
  await expect(send(app, [1], 'events')).rejects.toThrow(/guarantee: must be stated/);
  await expect(app.sink().sendOnCommit(undefined, 1)).rejects.toThrow(/first argument/);
  await expect(send(await start({ checkpoint: {} }), [1])).rejects.toThrow(/needs a PostgresStore/);
});

test("an app relays no row of another app's sink, and is neither unhealthy nor undrained for it", async () => {
  const declare = { arguments: { 'x-max-length': 1000 } };
  const owner = await start({ sink: { declare, guarantee: 'at-least-once' } });
  const other = await start({ sink: { queue: t.name('other') } });
  await database.transaction(async (tx) => {
    await owner.sink().sendOnCommit(tx, { n: 0 });
    await owner.close();
    await t.client.remove(t.out);
  });
  await until(() => t.logged(/this app has no sink for them/).length > 0);
  await other.drain();
  expect([other.health().status, await t.client.inspect(t.out)]).toEqual(['up', undefined]);
  await start({ sink: { declare, guarantee: 'at-least-once' } });
  expect(await t.numbers(1)).toEqual([0]);
});

test.each([
  ['no statistics', ''],
  ['current statistics', 'ANALYZE'],
])(
  'with %s, reading a backlog scans each row a few times, although an old snapshot keeps the deleted ones',
  async (_, analyzeSql) => {
    const rowCount = 30_000;
    const url = await createDatabase(process.env.TEST_POSTGRES_URL, 'SELECT');
    const store = new PostgresStore({ connectionString: url });
    const lease = await store.acquire('relay', 0);
    await sql(
      url,
      `INSERT INTO rmq_stream.outbox (topic, payload) SELECT 'topic', 'payload' FROM generate_series(1, ${rowCount}); ${analyzeSql}`,
    );
    const reporting = new pg.Client(url);
    await reporting.connect();
    await reporting.query('BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1');
    for (let takenCount = 0; takenCount < rowCount;) {
      const ids = (await store.outbox.read('topic')).map(({ id }) => id);
      const outboxRows = { topic: 'topic', ids };
      await lease.commit({ token: ids[0], clock: 0, ids: [], writes: new Map(), outboxRows });
      takenCount += ids.length;
    }
    await Promise.all([store.close(), reporting.end()]);
    const { scanned } = await until(async () => {
      const [statistics] = await sql(
        url,
        `SELECT n_tup_del::int AS deleted, (seq_tup_read + idx_tup_read)::int AS scanned
      FROM pg_stat_user_tables JOIN pg_stat_user_indexes USING (relid, relname) WHERE relname = 'outbox'`,
      );
      return statistics.deleted === rowCount && statistics;
    });
    expect(scanned).toBeLessThan(8 * rowCount);
  },
);
