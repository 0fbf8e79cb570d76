import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { handler } from './app.js';
import { INVOICES } from './clients/index.js';
import { createDatabase, sql } from './postgres.js';

export let url;

/** Gives the test file a database of its own, which is reset before each test. */
export function useAccounts() {
  beforeAll(
    async () =>
      (url = await createDatabase(
        process.env.TEST_POSTGRES_URL,
        `${INVOICES}; CREATE TABLE accounts (id int PRIMARY KEY, balance int)`,
      )),
  );
  beforeEach(() =>
    sql(
      url,
      'TRUNCATE invoices, accounts; INSERT INTO accounts SELECT n, 0 FROM generate_series(0, 999) n',
    ),
  );
}

export const shared = (source = {}, store = {}) => ({
  source: { guarantee: 'exactly-once', ...source },
  sink: { guarantee: 'at-least-once' },
  checkpoint: { store: new PostgresStore({ connectionString: url, ...store }) },
});
export const rows = async () =>
  (await sql(url, 'SELECT n FROM invoices ORDER BY n')).map(({ n }) => n);
export const insert = (tx, n) => tx.query('INSERT INTO invoices (n) VALUES ($1)', [n]);
export const credit = (tx, id) =>
  tx.query('UPDATE accounts SET balance = balance + 1 WHERE id = $1', [id]);
export const total = async () => (await sql(url, 'SELECT sum(balance)::int FROM accounts'))[0].sum;

/** The same write in a transactional handler, and in `onCommit`. */
export const WAYS = {
  'transaction: true': (write, options = {}) =>
    handler(async (value, ctx) => (await write(ctx.tx, value.n), value), {
      transaction: true,
      retry: { delay: 1 },
      ...options,
    }),
  onCommit: (write, options = {}) =>
    handler((value, ctx) => (ctx.onCommit((tx) => write(tx, value.n)), value), {
      retry: { delay: 1 },
      ...options,
    }),
};
