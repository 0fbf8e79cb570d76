import { UseInterceptors } from '@nestjs/common';
import pg from 'pg';
import {
  credit,
  insert,
  rows,
  shared,
  total,
  url,
  useAccounts,
  WAYS,
} from '../support/accounts.js';
import { gate, handler, numbered, range, useBroker } from '../support/app.js';
import { sql } from '../support/postgres.js';
import { until } from '../support/wait.js';

const t = useBroker();
useAccounts();

describe('a transactional handler', () => {
  test("sees earlier messages' writes, has its own transaction, and keeps the order through a retry", async () => {
    const count = async ({ n }, { tx, attempt }) => {
      await credit(tx, 0);
      if (n === 30 && attempt === 1) throw new Error('once');
      return (
        await tx.query('SELECT balance, txid_current()::text AS tx FROM accounts WHERE id = 0')
      ).rows.map((row) => ({ n, ...row }))[0];
    };
    await t.feed(numbered(60));
    await t.start(handler(count, { transaction: true, retry: { delay: 50 } }), shared());
    const outputs = await t.client.values(t.out, 60);
    expect(outputs.map(({ n, balance }) => [n, balance])).toEqual(range(60).map((n) => [n, n + 1]));
    expect(new Set(outputs.map(({ tx }) => tx)).size).toBe(60);
  });

  test.each([1, 4])(
    'keeps state and timers in step with its writes, through an interceptor, at concurrency %d',
    async (concurrency) => {
      const add = async ({ n }, ctx) => {
        ctx.state.set(ctx.state.get() + 1);
        await insert(ctx.tx, n);
        if (n >= 97) ctx.timers.set('report', 0);
      };
      const report = async ({ key }, ctx) => (
        await credit(ctx.tx, Number(key)),
        { key, count: ctx.state.get() }
      );
      const stage = handler(
        add,
        {
          transaction: true,
          concurrency,
          key: ({ n }) => n % 3,
          state: { initial: 0 },
          onTimer: 'report',
          retry: { delay: 1 },
        },
        { report },
      );
      UseInterceptors({ intercept: (_, next) => next.handle() })(stage);
      await t.feed(numbered(100));
      await (await t.start(stage, shared())).drain();
      expect(
        (await t.client.values(t.out, 3)).map(({ key, count }) => `${key}:${count}`).sort(),
      ).toEqual(['0:34', '1:32', '2:33']);
      expect([(await rows()).length, await total()]).toEqual([99, 3]);
    },
  );

  test('in batches commits nothing of an item that fails', async () => {
    const each = async (values, [{ tx }]) => {
      for (const { n } of values) await insert(tx, n);
      return values.map((value) => (value.n === 20 ? new Error('no') : value));
    };
    await t.feed(numbered(40));
    await (
      await t.start(
        handler(each, { transaction: true, batch: { size: 10 }, retry: { delay: 1 } }),
        shared(),
      )
    ).drain();
    const good = range(40).filter((n) => n !== 13 && n !== 20);
    expect([await rows(), (await t.numbers(38)).sort((a, b) => a - b)]).toEqual([good, good]);
  });

  test('that times out writes nothing afterwards', async () => {
    const [late, failed] = [gate(), gate()];
    const slow = async ({ n }, { tx }) => {
      if (n === 1) await late.opened;
      await insert(tx, n).catch(() => {});
    };
    await t.feed(numbered(3));
    const watched = (...args) => slow(...args).catch(failed.open);
    await (
      await t.start(
        handler(watched, { transaction: true, timeout: 200, retry: { attempts: 1 } }),
        shared(),
      )
    ).drain();
    late.open();
    expect([String(await failed.opened), await rows()]).toEqual([
      expect.stringMatching(/transaction is over/),
      [0, 2],
    ]);
  });

  test('needs a store with transactions', () =>
    expect(
      t.start(WAYS['transaction: true'](insert), { source: { guarantee: 'exactly-once' } }),
    ).rejects.toThrow(/transaction: needs a PostgresStore/));
});

test('a handler that reads what onCommit writes does not oversell', async () => {
  await sql(url, 'UPDATE accounts SET balance = 5 WHERE id = 0');
  const sell = async (_, ctx) => {
    if ((await total()) > 0)
      ctx.onCommit((tx) => tx.query('UPDATE accounts SET balance = balance - 1 WHERE id = 0'));
  };
  await t.feed(numbered(20));
  await (await t.start(handler(sell, { key: () => 'item', concurrency: 8 }), shared())).drain();
  expect(await total()).toBe(0);
});

test('the onCommit callbacks of a batch share one transaction, and a failure is traced to its message', async () => {
  const transactionIds = new Map();
  const write = async (tx, n) => {
    await insert(tx, n);
    transactionIds.set(n, (await tx.query('SELECT txid_current() AS id')).rows[0].id);
  };
  const register = (values, contexts) =>
    values.map(({ n }, index) => void contexts[index].onCommit((tx) => write(tx, n)));
  await t.feed(numbered(20));
  const options = { batch: { size: 10, maxWait: 60_000 }, retry: { delay: 1 } };
  await (await t.start(handler(register, options), shared())).drain();
  expect(new Set(range(10).map((n) => transactionIds.get(n))).size).toBe(1);
  expect(await rows()).toEqual(range(20).filter((n) => n !== 13));
});

test('no onCommit callback is called twice', async () => {
  const unitOfWork = ({ n }, ctx) => {
    const unflushed = [n % 20 === 19 ? 13 : n + 100];
    ctx.onCommit((tx) => Promise.all(unflushed.splice(0).map((row) => insert(tx, row))));
  };
  await t.feed(numbered(40));
  await (
    await t.start(handler(unitOfWork, { concurrency: 20, retry: { delay: 1 } }), shared())
  ).drain();
  expect(await rows()).toHaveLength(38);
});

describe.each(Object.keys(WAYS))('with %s', (way) => {
  const writing = WAYS[way];

  test('a commit that waits for a lock holds up no other commit', async () => {
    const holder = new pg.Client(url);
    await holder.connect();
    t.defer(() => holder.end());
    await holder.query(`
      CREATE OR REPLACE FUNCTION wait_for_lock() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
        AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
      CREATE CONSTRAINT TRIGGER slow_commit AFTER INSERT ON invoices INITIALLY DEFERRED
        FOR EACH ROW WHEN (NEW.n = 0) EXECUTE FUNCTION wait_for_lock();
      SELECT pg_advisory_lock(1)`);
    await t.feed(numbered(10));
    const app = await t.start(writing(insert, { concurrency: 2 }), shared({ prefetch: 10 }));
    expect(await t.numbers(9)).toEqual(range(9, 1));
    await holder.query('SELECT pg_advisory_unlock(1)');
    await app.drain();
    await holder.query('DROP TRIGGER slow_commit ON invoices');
    expect([await t.numbers(1), await rows()]).toEqual([[0], range(10)]);
  });

  test('a row that is locked fails its own message, and the rest go on', async () => {
    const holder = new pg.Client(url);
    await holder.connect();
    t.defer(() => holder.end());
    await holder.query('BEGIN; SELECT FROM accounts WHERE id = 7 FOR UPDATE');
    await t.feed(numbered(50));
    await t.start(
      writing(credit, { key: ({ n }) => n, concurrency: 8, retry: { attempts: 1 } }),
      shared(),
    );
    await t.numbers(49);
    expect(await t.client.depth(t.dead)).toBe(0);
    expect((await t.letters(1))[0].dead.error).toMatch(/lock timeout/);
  });

  test('a write that breaks a constraint repeats no other message', async () => {
    let calls = 0;
    await t.feed(numbered(200));
    await (
      await t.start(
        writing((tx, n) => (calls++, insert(tx, n % 50 === 49 ? 13 : n + 100)), {
          concurrency: 50,
        }),
        shared(),
      )
    ).drain();
    expect((await rows()).length).toBe(196);
    expect(calls).toBe(196 + 4 * 3);
  });

  test('slow writes run side by side, about once each', async () => {
    let [calls, running, most] = [0, 0, 0];
    const slow = async (tx, n) => {
      most = Math.max(most, ++running);
      await tx
        .query('SELECT pg_sleep(0.04)')
        .then(() => (calls++, credit(tx, n)))
        .finally(() => running--);
    };
    await t.feed(numbered(200));
    await (await t.start(writing(slow, { concurrency: 8 }), shared())).drain();
    expect([await total(), calls, most > 4 && most <= 8]).toEqual([200, 200, true]);
  });

  test('three replicas update the same accounts without deadlocks', async () => {
    let calls = 0;
    const deadlocks = async () =>
      (
        await sql(url, 'SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()')
      )[0].deadlocks;
    const before = await deadlocks();
    const apps = [];
    for (let replica = 0; replica < 3; replica++)
      apps.push(
        await t.start(
          writing((tx, n) => (calls++, credit(tx, (n * n + n * 7919) % 1000)), { concurrency: 4 }),
          shared(),
        ),
      );
    await t.feed(numbered(600));
    await until(async () => (await total()) === 600);
    for (const app of apps) await app.close();
    expect([await total(), await deadlocks()]).toEqual([600, before]);
    expect(calls).toBe(600);
  });

  test('long writes on more partitions than the pool has connections keep their leases', async () => {
    const pool = new pg.Pool({ connectionString: url, max: 4 });
    t.defer(() => pool.end());
    let calls = 0;
    const app = await t.start(
      writing((tx) => (calls++, tx.query('SELECT pg_sleep(2.5)'))),
      shared({ partitions: 6 }, { connectionString: undefined, pool, lease: 1000 }),
    );
    await app.drain();
    for (const n of range(6)) await t.client.publish(`${t.in}.${n}`, numbered(1, n));
    await t.numbers(6);
    expect([calls, t.logged(/did not reach/)]).toEqual([6, []]);
  });

  test.each([
    [
      'has too few parameters',
      (tx) => tx.query('SELECT $1::int, $2::int', [1]),
      /supplies 1 parameters/,
    ],
    [
      'commits after a comment',
      (tx) => tx.query('/* done */ COMMIT'),
      /already runs in a transaction/,
    ],
    [
      'commits in the same text',
      (tx) => tx.query('UPDATE accounts SET balance = 1; COMMIT'),
      /already runs in a transaction/,
    ],
  ])(
    'a write that %s becomes a letter, and its neighbours are written once',
    async (_, bad, error) => {
      await t.feed(numbered(20, 230));
      await (
        await t.start(
          writing((tx, n) => (n === 240 ? bad(tx) : insert(tx, n)), { concurrency: 4 }),
          shared(),
        )
      ).drain();
      expect([await rows(), await total()]).toEqual([range(20, 230).filter((n) => n !== 240), 0]);
      expect((await t.letters(1))[0].dead.error).toMatch(error);
    },
  );
});
