import { Kysely, PostgresDialect } from 'kysely';
import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import pg from 'pg';
import { gate, handler, numbered, range, useBroker } from '../support/app.js';
import { sql, startPooler } from '../support/postgres.js';
import { until } from '../support/wait.js';

const t = useBroker();
const url = process.env.TEST_POSTGRES_URL;
const unique = (prefix) => `${prefix}_${crypto.randomUUID().slice(0, 8)}`;
const shared = (source = {}, store = {}, more = {}) => ({
  source: { guarantee: 'exactly-once', ...source },
  checkpoint: { store: new PostgresStore({ connectionString: url, ...store }) },
  ...more,
});
let table;
const rows = async () => (await sql(url, `SELECT n FROM ${table} ORDER BY n`)).map(({ n }) => n);
const insert = (tx, n) => tx.query(`INSERT INTO ${table} VALUES ($1)`, [n]);
const writing = (write = insert, options = {}) =>
  handler((value, ctx) => (ctx.onCommit((tx) => write(tx, value.n)), value), {
    retry: { delay: 1 },
    ...options,
  });

beforeEach(() => sql(url, `CREATE TABLE ${(table = unique('rows'))} (n int CHECK (n <> 13))`));

describe('onCommit', () => {
  test("writes once with plain pg, from the app's own pool, which stays open", async () => {
    const pool = new pg.Pool({ connectionString: url });
    t.defer(() => pool.end());
    await t.feed([...numbered(10), ...numbered(10)]);
    const app = await t.start(writing(), shared({}, { connectionString: undefined, pool }));
    await app.drain();
    await app.close();
    expect((await pool.query(`SELECT n FROM ${table}`)).rows.map(({ n }) => n)).toEqual(range(10));
  });

  test('writes once with Kysely', async () => {
    const on = (tx) =>
      new Kysely({
        dialect: new PostgresDialect({ pool: { connect: async () => tx, end: async () => {} } }),
      });
    await t.feed(numbered(3, 12));
    await (
      await t.start(
        writing((tx, n) => on(tx).insertInto(table).values({ n }).execute()),
        shared(),
      )
    ).drain();
    expect([await rows(), await t.numbers(2)]).toEqual([
      [12, 14],
      [12, 14],
    ]);
  });

  test.each([
    ['throws', insert, /violates check constraint/],
    ['is not awaited', (tx, n) => void insert(tx, n), /not awaited: .*violates check constraint/],
    ['swallows its error', (tx, n) => insert(tx, n).catch(() => {}), /its error was caught/],
    [
      'rolls back',
      (tx, n) => (n === 13 ? tx.query('ROLLBACK') : insert(tx, n)),
      /already runs in a transaction/,
    ],
  ])(
    'a write that %s fails its own message, and later ones of its key rerun without it',
    async (_, write, error) => {
      const summing = handler(
        async ({ n }, ctx) => {
          ctx.state.set(ctx.state.get() + n);
          ctx.onCommit((tx) => write(tx, n));
          return { n, sum: ctx.state.get() };
        },
        { key: ({ n }) => `${n % 2}`, state: { initial: 0 }, concurrency: 2, retry: { delay: 1 } },
      );
      await t.feed(numbered(60));
      await (await t.start(summing, shared({ prefetch: 100 }))).drain();
      const good = range(60).filter((n) => n !== 13);
      const sumTo = (last) =>
        good.filter((n) => n <= last && n % 2 === last % 2).reduce((a, b) => a + b);
      expect((await t.client.values(t.out, 59)).sort((a, b) => a.n - b.n)).toEqual(
        good.map((n) => ({ n, sum: sumTo(n) })),
      );
      expect(await rows()).toEqual(good);
      expect(await t.letters(1)).toMatchObject([
        { dead: { reason: 'commit-failed', error: expect.stringMatching(error) } },
      ]);
    },
  );

  test('a broken deferred constraint is traced to its message', async () => {
    await sql(url, `ALTER TABLE ${table} ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED`);
    await t.feed(numbered(6));
    await (
      await t.start(
        writing((tx, n) => insert(tx, n === 3 ? 2 : n)),
        shared(),
      )
    ).drain();
    expect(await t.numbers(5)).toEqual([0, 1, 2, 4, 5]);
    expect((await t.letters(1))[0].dead).toMatchObject({
      attempts: 3,
      error: expect.stringMatching(/duplicate key/),
    });
  });

  test("a timer's failing write becomes a dead letter, and the timer is gone", async () => {
    const fire = (_, ctx) => ctx.onCommit((tx) => insert(tx, 13));
    await t.feed(numbered(1));
    const app = await t.start(
      handler(
        (_, ctx) => ctx.timers.set('now', 0),
        { key: () => 'key', onTimer: 'fire', retry: { delay: 1 } },
        { fire },
      ),
      shared(),
    );
    await app.drain();
    expect(await t.letters(1)).toMatchObject([
      { dead: { kind: 'firing', reason: 'commit-failed', attempts: 3 } },
    ]);
  });

  test('a commit whose reply was lost is not made twice', async () => {
    const proxy = await t.proxy(url);
    let armed = false;
    let lost = 0;
    proxy.onSend = (chunk, link) => {
      if (!armed || !chunk.includes('COMMIT\0')) return;
      armed = link.down = false;
      link.server.once('data', () => (lost++, link.client.destroy()));
    };
    await t.feed(numbered(1));
    let runs = 0;
    const app = await t.start(
      writing((tx, n) => ((armed = runs++ === 0), insert(tx, n))),
      shared({}, { connectionString: proxy.url }),
    );
    await app.drain();
    expect([lost, runs, await rows(), await t.numbers(1), (await app.status()).duplicates]).toEqual(
      [1, 1, [0], [0], 0],
    );
  });
});

test('works behind a transaction-mode pooler', async () => {
  const pooler = await startPooler(url);
  t.defer(pooler.stop);
  const options = () => shared({}, { connectionString: pooler.url, schema: `pooled_${table}` });
  const apps = await Promise.all([t.start(writing(), options()), t.start(writing(), options())]);
  await t.feed([...numbered(500, 100), ...numbered(500, 100)]);
  await t.numbers(500);
  await Promise.all(apps.map((app) => app.drain()));
  expect(await rows()).toEqual(range(500, 100));
});

describe('migrations', () => {
  const acquire = async (options) => {
    const store = new PostgresStore({ connectionString: url, ...options });
    return store.acquire(unique('queue'), 0).finally(() => store.close());
  };

  test('are safe when replicas start together, under any schema name', async () => {
    const schema = unique('Odd";\n $$ \\ \' name');
    expect(
      (await Promise.all(range(8).map(() => acquire({ schema })))).filter(Boolean),
    ).toHaveLength(8);
  });

  test('can be run as SQL, and a newer schema is refused', async () => {
    const schema = unique('manual');
    await expect(acquire({ schema, migrate: false })).rejects.toThrow(
      'PostgresStore.migrationSql({ from: 0 })',
    );
    await sql(url, PostgresStore.migrationSql({ schema }));
    expect(await acquire({ schema, migrate: false })).toBeDefined();
    await sql(url, `UPDATE ${schema}.version SET version = 4`);
    await expect(acquire({ schema })).rejects.toThrow(/format version 4.*Upgrade/);
  });
});

test('an unknown database user fails the start at once, without the password', async () => {
  const error = await t
    .start(writing(), shared({}, { connectionString: url.replace('postgres@', 'nobody:hunter2@') }))
    .catch((thrown) => thrown);
  expect([error.code, [error.stack, ...t.logs].join().includes('hunter2')]).toEqual([
    'ACCESS_REFUSED',
    false,
  ]);
});

test('tables do not grow for ever', async () => {
  const schema = unique('pruned');
  await t.feed(numbered(6000));
  const app = await t.start(
    handler((value) => value),
    shared({ dedup: { retention: 1000 } }, { schema }),
  );
  await app.drain();
  const left = `SELECT FROM ${schema}.ids UNION ALL SELECT FROM ${schema}.data WHERE position('outbox'::bytea IN key) = 1`;
  await until(async () => (await sql(url, left)).length === 0);
  expect(await t.numbers(6000)).toHaveLength(6000);
});

test('when two replicas run one ID at once, one result commits', async () => {
  const bothRunning = gate();
  let running = 0;
  const racing = handler(async (value, ctx) => {
    if (++running === 2) bothRunning.open();
    await bothRunning.opened;
    ctx.onCommit((tx) => insert(tx, value.n));
    return value;
  });
  const apps = [
    await t.start(racing, shared({ prefetch: 1 })),
    await t.start(racing, shared({ prefetch: 1 })),
  ];
  await t.feed([...numbered(1), ...numbered(1)]);
  await bothRunning.opened;
  await Promise.all(apps.map((app) => app.drain()));
  expect([running, await rows(), await t.numbers(1)]).toEqual([2, [0], [0]]);
  expect(
    (await Promise.all(apps.map((app) => app.status()))).map(({ duplicates }) => duplicates).sort(),
  ).toEqual([0, 1]);
});

test('a lease that another replica has taken can commit nothing', async () => {
  const [one, other] = range(2).map(
    () => new PostgresStore({ connectionString: url, lease: 1000 }),
  );
  t.defer(() => Promise.all([one.close(), other.close()]));
  const frozen = await one.acquire(t.in, 0);
  // Closing stops the renewals, as a freeze would.
  await one.close();
  const taken = await until(() => other.acquire(t.in, 0));
  await expect(
    frozen.commit({
      token: 'late',
      clock: 0,
      ids: [],
      writes: new Map([['key', Buffer.from('x')]]),
    }),
  ).rejects.toMatchObject({ code: 'STORE_FENCED' });
  expect([frozen.lost.aborted, await taken.read(['key'])]).toEqual([true, [undefined]]);
});
