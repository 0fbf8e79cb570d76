// What must hold on every database client, also behind a transaction-mode pooler.
import { setImmediate } from 'node:timers/promises';
import { fromDrizzle, fromPrisma, fromTypeOrm, PostgresStore } from 'nestjs-rmq-stream/postgres';
import { storeConformance } from 'nestjs-rmq-stream/testing';
import { handler, numbered, range, useBroker } from '../support/app.js';
import { CLIENTS, EARLIER_CLIENTS, INVOICES, requireExtra } from '../support/clients/index.js';
import { createDatabase, sql, startPooler } from '../support/postgres.js';

const t = useBroker();
const server = process.env.TEST_POSTGRES_URL;
const ALL_CLIENTS = { ...CLIENTS, ...EARLIER_CLIENTS };
const tenantRole = `tenant_${crypto.randomUUID().slice(0, 8)}`;
const SETUP_SQL = `${INVOICES};
  CREATE TABLE counter AS SELECT 0 AS value;
  CREATE TABLE notes AS SELECT tenant FROM unnest('{a,b}'::text[]) tenant;
  ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
  CREATE POLICY own_tenant ON notes USING (tenant = current_setting('app.tenant', true));
  GRANT SELECT ON notes TO ${tenantRole}`;

let pooler;
beforeAll(async () => {
  await sql(server, `CREATE ROLE ${tenantRole}`);
  pooler = await startPooler(server);
});
afterAll(() => pooler.stop());

let url, client;
const createStore = () => new PostgresStore({ database: client.database });
const listRows = () => sql(url, 'SELECT id, n FROM invoices ORDER BY n');
const listNumbers = async () => (await listRows()).map(({ n }) => n);
const execute = (tx, text, ...values) => client.database.query(tx, text, values);

function useClient(name, { isPooled = false, databaseSetting = undefined } = {}) {
  beforeAll(async () => {
    url = await createDatabase(server, SETUP_SQL);
    const { pathname } = new URL(url);
    if (databaseSetting) {
      await sql(url, `ALTER DATABASE ${pathname.slice(1)} SET ${databaseSetting}`);
    }
    client = await ALL_CLIENTS[name](isPooled ? new URL(pathname, pooler.url).href : url);
  });
  afterAll(() => client.close());
  beforeEach(() => sql(url, 'DELETE FROM invoices; UPDATE counter SET value = 0'));
}

/** Runs a transactional handler on `messageCount` messages, and returns the drained app. */
async function runHandler(messageCount, handle, options = {}) {
  await t.feed(numbered(messageCount));
  const app = await t.start(
    handler(handle, { transaction: true, retry: { delay: 1 }, ...options }),
    {
      source: { guarantee: 'exactly-once', prefetch: 200 },
      sink: { guarantee: 'at-least-once' },
      checkpoint: { store: createStore() },
    },
  );
  await app.drain();
  return app;
}

async function listErrors(app) {
  return (await app.source().listDeadLetters()).map(({ error }) => error);
}

describe.each([
  ...Object.keys(ALL_CLIENTS).map((name) => [name, 'directly']),
  ...Object.keys(CLIENTS).map((name) => [name, 'behind PgBouncer']),
])('%s, %s', (name, route) => {
  useClient(name, { isPooled: route !== 'directly' });

  for (const { name: title, run } of storeConformance(createStore)) test(title, run);

  test('each message gives one row and one output that names it, and one that fails gives neither', async () => {
    const bill = async ({ n }, ctx) => ({
      id: await client.insert(ctx.tx, n),
      n: n === 30 ? n.no.such : n,
    });
    await t.feed(numbered(5));
    await runHandler(40, bill, { concurrency: 2 });
    const outputs = (await t.client.values(t.out, 38)).sort((a, b) => a.n - b.n);
    expect(outputs.map(({ n }) => n)).toEqual(range(40).filter((n) => n !== 13 && n !== 30));
    expect(await listRows()).toEqual(outputs);
    expect((await t.letters(2)).map(({ dead }) => dead.attempts)).toEqual([3, 3]);
  });

  test('under row-level security, a message sees only the tenant and the role that it has set', async () => {
    const tenants = ['a', undefined, 'b', undefined];
    const readNotes = async ({ n }, { tx }) => {
      const [{ name: initialRole }] = await execute(tx, 'SELECT current_user::text AS name');
      await execute(tx, `SET LOCAL ROLE ${tenantRole}`);
      if (tenants[n % 4]) {
        await execute(tx, "SELECT set_config('app.tenant', $1::text, true)", tenants[n % 4]);
      }
      const notes = await execute(tx, 'SELECT tenant FROM notes');
      return { initialRole, tenants: notes.map(({ tenant }) => tenant) };
    };
    await runHandler(12, readNotes);
    expect(await t.client.values(t.out)).toEqual(
      range(12).map((n) => ({ initialRole: 'postgres', tenants: [tenants[n % 4] ?? []].flat() })),
    );
  });

  test('sendOnCommit sends what is committed, in order and under any role, and refuses a root client', async () => {
    const app = await t.start([], {
      checkpoint: { store: createStore() },
      sources: { in: undefined },
      sink: { guarantee: 'at-least-once' },
    });
    const send = (tx, ...numbers) =>
      Promise.all(numbers.map((n) => app.sink().sendOnCommit(tx, { n })));
    await client.transaction((tx) => send(tx, 0, 1));
    await expect(
      client.transaction((tx) => send(tx, 99).then(() => client.insert(tx, 13))),
    ).rejects.toThrow();
    for (const root of client.roots) {
      await expect(send(root, 98)).rejects.toThrow(/is not an open transaction/);
    }
    await client.transaction(async (tx) => {
      await execute(tx, `SET LOCAL ROLE ${tenantRole}`);
      await send(tx, 2);
      expect(await execute(tx, 'SELECT current_user::text AS name')).toEqual([
        { name: tenantRole },
      ]);
    });
    await app.drain();
    expect([await t.numbers(3), app.health().outbox]).toEqual([
      [0, 1, 2],
      { backlog: 0, oldestMs: 0 },
    ]);
  });
});

describe.each(Object.keys(ALL_CLIENTS))('%s, on a serializable database', (name) => {
  useClient(name, { databaseSetting: "default_transaction_isolation = 'serializable'" });

  test('read-then-write increments all count, and a serialization failure uses no attempt', async () => {
    let callCount = 0;
    const increment = async (_, { tx }) => {
      callCount++;
      const [{ value }] = await execute(tx, 'SELECT value FROM counter');
      await execute(tx, 'UPDATE counter SET value = $1::int', value + 1);
    };
    const app = await runHandler(40, increment, { concurrency: 8, retry: { attempts: 1 } });
    expect(await listErrors(app)).toEqual([]);
    expect(await sql(url, 'SELECT value FROM counter')).toEqual([{ value: 40 }]);
    expect(callCount).toBeGreaterThan(40);
  });

  test('a stated isolation level replaces the default', async () => {
    const readLevel = async (_, { tx }) =>
      (await execute(tx, "SELECT current_setting('transaction_isolation') AS level"))[0];
    await runHandler(1, readLevel, { transaction: { isolationLevel: 'repeatable read' } });
    expect(await t.client.values(t.out)).toEqual([{ level: 'repeatable read' }]);
  });

  test('a failed attempt writes nothing through a handle that it has derived', async () => {
    const loops = [];
    const insertUntilRefused = async (insert) => {
      for (let count = 0; count < 200; count++) {
        await insert(1000);
        await setImmediate();
      }
    };
    const failOnce = async ({ n }, { tx, attempt }) => {
      await client.insert(tx, n);
      if (attempt === 1) {
        loops.push(insertUntilRefused(client.deriveInsert(tx)).catch(() => 'refused'));
        throw new Error('once');
      }
    };
    await runHandler(10, failOnce, { concurrency: 3 });
    expect(await Promise.all(loops)).toEqual(range(10).map(() => 'refused'));
    expect(await listNumbers()).toEqual(range(10));
  });

  test.each(['ROLLBACK', 'COMMIT'])(
    'a handler that sends %s fails only its own message',
    async (statement) => {
      const endTransaction = async ({ n }, { tx }) => {
        await client.insert(tx, n);
        await (n === 5 && execute(tx, statement));
      };
      const app = await runHandler(10, endTransaction, { retry: { attempts: 1 } });
      expect(await listNumbers()).toEqual(range(10).filter((n) => n !== 5));
      expect(await listErrors(app)).toEqual([
        expect.stringMatching(/already runs in a transaction/),
      ]);
    },
  );

  test('a nested transaction is a savepoint, where the client has them', async () => {
    const insertNested = async (_, { tx }) => {
      await client.insert(tx, 1);
      await client.nested?.(tx, (inner) => client.insert(inner, 13)).catch(() => {});
      await client.nested?.(tx, (inner) => client.insert(inner, 2));
    };
    await runHandler(1, insertNested);
    expect(await listNumbers()).toEqual(client.nested ? [1, 2] : [1]);
  });
});

describe.each(['TypeORM', 'TypeORM 0.3'])('%s', (name) => {
  useClient(name);

  const subscribe = (subscriber) => {
    client.dataSource.subscribers.push(subscriber);
    t.defer(() => client.dataSource.subscribers.pop());
  };

  test('subscribers see the commit or the rollback of each insert', async () => {
    const events = [];
    const insertedByRunner = new WeakMap();
    const announce = (kind, { queryRunner }) =>
      insertedByRunner.has(queryRunner) && events.push([kind, insertedByRunner.get(queryRunner)]);
    subscribe({
      afterInsert: ({ queryRunner, entity }) => insertedByRunner.set(queryRunner, [entity.n]),
      afterTransactionCommit: (event) => announce('commit', event),
      afterTransactionRollback: (event) => announce('rollback', event),
    });
    const failSecond = async ({ n }, { tx }) => {
      await client.insert(tx, n);
      if (n === 1) throw new Error('no');
    };
    await runHandler(3, failSecond, { retry: { attempts: 1 } });
    expect(events).toEqual([
      ['commit', [0]],
      ['rollback', [1]],
      ['commit', [2]],
    ]);
  });

  test('a ROLLBACK in the middle of a backlog repeats no write of another message', async () => {
    const rollBackOne = async ({ n }, { tx }) => {
      await client.insert(tx, n + 100);
      await (n === 160 && tx.query('ROLLBACK'));
    };
    await runHandler(180, rollBackOne, { retry: { attempts: 1 } });
    expect(await listNumbers()).toEqual(range(180, 100).filter((n) => n !== 260));
  });

  test('a subscriber can write before the commit, and fail the attempt by throwing', async () => {
    const insertedByRunner = new WeakMap();
    subscribe({
      afterInsert: ({ queryRunner, entity }) => insertedByRunner.set(queryRunner, entity.n),
      async beforeTransactionCommit({ queryRunner }) {
        const n = insertedByRunner.get(queryRunner);
        if (n === 1) throw new Error('vetoed');
        await (n === 0 && queryRunner.query('INSERT INTO invoices (n) VALUES (100)'));
      },
    });
    const app = await runHandler(2, ({ n }, { tx }) => client.insert(tx, n));
    expect([await listNumbers(), await listErrors(app)]).toEqual([[0, 100], ['vetoed']]);
  });

  test('a nested transaction that a failed attempt left open is rolled back with it', async () => {
    const leaveOpen = async ({ n }, { tx }) => {
      await client.insert(tx, n);
      await (n < 2 && tx.queryRunner.startTransaction());
      if (n === 0) throw new Error('no');
    };
    const app = await runHandler(3, leaveOpen, { retry: { attempts: 1 } });
    expect([await listNumbers(), await listErrors(app)]).toEqual([
      [2],
      ['no', expect.stringMatching(/nested transaction was still open/)],
    ]);
  });
});

describe('MikroORM', () => {
  useClient('MikroORM');

  test('flushes the unit of work with its message', async () => {
    const create = ({ n }, { tx }) => void client.createWithoutFlush(tx, n + 12);
    const app = await runHandler(3, create);
    expect([await listNumbers(), await listErrors(app)]).toEqual([
      [12, 14],
      [expect.stringMatching(/violates check constraint/)],
    ]);
  });
});

describe('an adapter refuses by name', () => {
  test('Drizzle on postgres.js, or on a single pg.Client', async () => {
    const onClient = requireExtra('drizzle-orm/node-postgres').drizzle(
      new (requireExtra('pg').Client)(server),
    );
    // postgres.js is an ES module, which Jest cannot require.
    const { drizzle } =
      await import('../support/clients/extra/node_modules/drizzle-orm/postgres-js/index.js');
    const onPostgresJs = drizzle(server);
    expect(() => fromDrizzle(onPostgresJs)).toThrow(/pg.Pool, and this one is on postgres.js/);
    expect(() => fromDrizzle(onClient)).toThrow(/pg.Pool, and this one is on a single pg.Client/);
  });

  test('Prisma on its Rust engine', () => {
    // The engine is a binary that Prisma downloads, so this has only the two fields that tell it apart.
    const prisma: any = { _clientVersion: '6.19.3', _engine: { name: 'LibraryEngine' } };
    expect(() => fromPrisma(prisma)).toThrow(/Prisma 6.19.3 on its Rust engine.*engineType/);
  });

  test('TypeORM on another database', () => {
    expect(() => fromTypeOrm({ options: { type: 'mysql' } } as any)).toThrow(/not 'mysql'/);
  });
});
