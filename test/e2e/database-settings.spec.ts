// Transactions under the pools and database settings that users have.
import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fromPg, PostgresStore } from 'nestjs-rmq-stream/postgres';
import pg from 'pg';
import { insert, rows, shared, url, useAccounts, WAYS } from '../support/accounts.js';
import { gate, numbered, range, useBroker } from '../support/app.js';
import { CLIENTS, INVOICES } from '../support/clients/index.js';
import { createDatabase, sql, startPostgres } from '../support/postgres.js';
import { ROOT } from '../support/programs.js';
import { until } from '../support/wait.js';

const t = useBroker();
useAccounts();
const createWriter = WAYS['transaction: true'];

function createPool(max) {
  const pool = new pg.Pool({ connectionString: url, max });
  t.defer(() => pool.end());
  return pool;
}

function useDatabase(database, source = {}) {
  return shared(source, { connectionString: undefined, database });
}

test.each(Object.keys(WAYS))(
  'with %s, the source waits while the database is read-only',
  async (way) => {
    const postgres = await startPostgres();
    t.defer(postgres.stop);
    await sql(postgres.url, INVOICES);
    const setReadOnly = async (value) => {
      await sql(postgres.url, `ALTER SYSTEM SET default_transaction_read_only = ${value}`);
      await sql(postgres.url, 'SELECT pg_reload_conf()');
    };
    const app = await t.start(
      WAYS[way](insert, { retry: { attempts: 1 } }),
      shared({}, { connectionString: postgres.url, lease: 60_000 }),
    );
    await app.drain();
    await setReadOnly('on');
    await until(
      async () =>
        (await sql(postgres.url, 'SHOW transaction_read_only'))[0].transaction_read_only === 'on',
    );
    await t.feed(numbered(10));
    await app.down(/read-only/);
    await setReadOnly('off');
    await app.drain();
    expect([await t.numbers(10), await t.client.depth(t.dead)]).toEqual([range(10), 0]);
  },
);

test('a handler that makes its own transaction read-only fails its message', async () => {
  const writeReadOnly = (tx, n) => tx.query('SET TRANSACTION READ ONLY').then(() => insert(tx, n));
  await t.feed(numbered(1));
  await t.start(createWriter(writeReadOnly), shared());
  expect((await t.letters(1))[0].dead.error).toMatch(/read-only transaction/);
});

test('under a publication FOR ALL TABLES the store works, and each of its tables has a primary key', async () => {
  const publishedUrl = await createDatabase(
    process.env.TEST_POSTGRES_URL,
    `${INVOICES}; CREATE PUBLICATION changes FOR ALL TABLES`,
  );
  await t.feed(numbered(3));
  await (
    await t.start(createWriter(insert), shared({}, { connectionString: publishedUrl }))
  ).drain();
  const tablesWithoutKey = await sql(
    publishedUrl,
    `SELECT relname FROM pg_class WHERE relnamespace = 'rmq_stream'::regnamespace AND relkind = 'r'
    AND oid NOT IN (SELECT conrelid FROM pg_constraint WHERE contype = 'p')`,
  );
  expect([await t.numbers(3), tablesWithoutKey]).toEqual([range(3), []]);
});

test("the guide's example of row-level security shows each tenant its own rows", async () => {
  const guide = readFileSync(join(ROOT, 'docs/database.md'), 'utf8');
  const [, setupSql, code] = /### Row-level security.*?```sql(.*?)```.*?```ts(.*?)```/s.exec(
    guide,
  )!;
  const examplePath = join(ROOT, 'build/examples/row-level-security.ts');
  mkdirSync(join(examplePath, '..'), { recursive: true });
  writeFileSync(examplePath, code);
  const { Documents } = await import(examplePath);
  const client = await CLIENTS.TypeORM(
    await createDatabase(process.env.TEST_POSTGRES_URL, setupSql),
  );
  t.defer(client.close);
  const uploads = ['a1', 'b1', 'a2'].map((title) => ({ tenant: title[0], title }));
  await t.feed(uploads.map((upload) => [upload, { correlationId: upload.title }]));
  await t.start(Documents, {
    checkpoint: { store: new PostgresStore({ database: client.database }) },
    sources: { in: undefined, uploads: { queue: t.in, guarantee: 'exactly-once' } },
    sinks: { libraries: { queue: t.out } },
  });
  const libraries = await t.client.values(t.out, 3);
  expect(libraries.map(({ titles }) => titles)).toEqual([['a1'], ['b1'], ['a1', 'a2']]);
});

test("in a schema with the app's own tables, the store grants nothing, and names the grant that a role needs", async () => {
  const role = `role_${crypto.randomUUID().slice(0, 8)}`;
  await sql(url, `CREATE ROLE ${role}; CREATE SCHEMA app; CREATE TABLE app.secrets ()`);
  await t.feed(numbered(1));
  await t.start(
    createWriter((tx) => tx.query(`SET LOCAL ROLE ${role}`)),
    shared({}, { schema: 'app' }),
  );
  expect((await t.letters(1))[0].dead.error).toMatch(/GRANT USAGE ON SCHEMA "app" TO <role>/);
});

test("the store's functions give another role no access to its tables", async () => {
  const role = `role_${crypto.randomUUID().slice(0, 8)}`;
  await (await t.start(createWriter(insert), shared())).drain();
  await sql(url, `CREATE ROLE ${role} LOGIN`);
  await expect(
    sql(url.replace('postgres@', `${role}@`), "SELECT rmq_stream.add_outbox_row('a', 'b')"),
  ).rejects.toThrow(/permission denied for table outbox/);
});

test('an adapter that ignores the stated isolation level runs no handler, and health says so', async () => {
  const adapter = fromPg(createPool(10));
  const database = { query: adapter.query, transaction: (work) => adapter.transaction(work) };
  await t.feed(numbered(1));
  const options = { transaction: { isolationLevel: 'serializable' } };
  const app = await t.start(createWriter(insert, options), useDatabase(database));
  await app.down(/began a transaction at read committed, not at serializable/);
  expect(await rows()).toEqual([]);
});

describe('with as many handler calls as the pool has connections, each of which queries outside ctx.tx', () => {
  const createOutsideReader = (pool, timeout) =>
    createWriter(
      (tx, n) =>
        tx
          .query('SELECT pg_sleep(0.1)')
          .then(() => pool.query('SELECT 1'))
          .then(() => insert(tx, n + 100)),
      { concurrency: 4, timeout },
    );

  test('the store leaves a connection free', async () => {
    const pool = createPool(5);
    await t.feed(numbered(20));
    await (await t.start(createOutsideReader(pool), useDatabase(fromPg(pool)))).drain();
    expect(await rows()).toEqual(range(20, 100));
  });

  test('health names the pool if its size is unknown', async () => {
    const pool = createPool(5);
    await t.feed(numbered(20));
    const options = useDatabase({ ...fromPg(pool), poolSize: undefined }, { prefetch: 20 });
    const app = await t.start(createOutsideReader(pool), { ...options, shutdown: { timeout: 0 } });
    await app.down(/pool has had no free connection.*enlarge the pool or lower their concurrency/);
    expect(await rows()).toEqual([]);
  });
});

test('a call that waits for its rate limit has no transaction open', async () => {
  const adapter = fromPg(createPool(10));
  let handlerTransactionCount = 0;
  const transaction = (work, settings) => {
    handlerTransactionCount += settings?.isolationLevel ? 0 : 1;
    return adapter.transaction(work, settings);
  };
  const app = await t.start(
    createWriter(insert, { rateLimit: { max: 1, duration: 100_000 }, concurrency: 4 }),
    useDatabase({ ...adapter, transaction }),
  );
  await t.feed(numbered(4));
  await t.numbers(1);
  await until(async () => (await app.status()).received > 1);
  const idle = await sql(
    url,
    "SELECT FROM pg_stat_activity WHERE datname = current_database() AND state = 'idle in transaction' AND query LIKE '%begin_transaction%'",
  );
  expect([handlerTransactionCount, idle, await rows()]).toEqual([1, [], [0]]);
});

describe('a transaction that has committed before its checkpoint', () => {
  /** Commits one message on a lane, and stops as a crash would before the checkpoint that takes it over. */
  async function commitAndCrash(source) {
    const options = shared(source);
    const { store } = options.checkpoint;
    const acquire = store.acquire.bind(store);
    const blocked = gate();
    store.acquire = async (...args) => {
      const lease = await acquire(...args);
      const commit = lease.commit.bind(lease);
      lease.commit = (change) =>
        change.expectedKeys?.length ? new Promise(() => blocked.open()) : commit(change);
      return lease;
    };
    const app = await t.start(createWriter(insert), { ...options, shutdown: { timeout: 0 } });
    await t.feed(numbered(1));
    await blocked.opened;
    await app.close();
  }

  test.each([
    ['queue', {}],
    ['stream', { declare: { type: 'stream' }, stream: { reader: 'billing', from: 'first' } }],
  ])('of a %s is delivered by the next owner, and does not run again', async (_, source) => {
    await commitAndCrash(source);
    const app = await t.start(createWriter(insert), shared(source));
    await t.feed(numbered(1, 1));
    expect(await t.numbers(2)).toEqual([0, 1]);
    await app.drain();
    expect([await rows(), await t.client.depth(t.out)]).toEqual([[0, 1], 0]);
  });

  test('keeps a replica of schema version 2 from acquiring its lane', async () => {
    await commitAndCrash({});
    const acquired = await sql(
      url,
      `UPDATE rmq_stream.lanes SET owner = gen_random_uuid() WHERE queue = (SELECT id FROM rmq_stream.queues WHERE name = $1) RETURNING lane`,
      [Buffer.from(t.in)],
    );
    expect(acquired).toEqual([]);
  });
});

test('at repeatable read, a transaction outlasts a renewal of its lease, but not a takeover', async () => {
  const [store, other] = range(2).map(() => new PostgresStore({ connectionString: url }));
  t.defer(() => Promise.all([store.close(), other.close()]));
  const lease = await store.acquire(t.in, 0);
  const [first, second] = await Promise.all(
    range(2).map(() => lease.begin({ timeout: 60_000, isolationLevel: 'repeatable read' })),
  );
  const createCommit = (key) => ({
    recordKey: key,
    clock: 0,
    ids: [],
    writes: new Map([[key, Buffer.alloc(1)]]),
  });
  await lease.commit({ ...createCommit('renewal'), token: 'renewal' });
  expect(await first.commit(createCommit('first'))).toBeUndefined();
  const successor = await until(async () => {
    await sql(url, "UPDATE rmq_stream.lanes SET expires_at = '-infinity'");
    return other.acquire(t.in, 0);
  });
  expect(await second.commit(createCommit('second'))).toMatchObject({ cause: 'conflict' });
  expect((await successor.read(['first', 'second'])).map(Boolean)).toEqual([true, false]);
});
