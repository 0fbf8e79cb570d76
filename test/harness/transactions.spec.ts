import { PGlite } from '@electric-sql/pglite';
import { getSinkToken } from 'nestjs-rmq-stream';
import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { fromPglite } from 'nestjs-rmq-stream/testing';
import { handler, range } from '../support/app.js';
import { startHarness, turns } from '../support/harness.js';

let streams;
afterEach(() => streams.close());
const options = () => ({
  checkpoint: { store: new PostgresStore({ connectionString: 'postgres://127.0.0.1:1/none' }) },
});
const bill = handler(
  async (n, { tx }) =>
    (await tx.query('INSERT INTO invoices (n) VALUES ($1) RETURNING id, n', [n])).rows[0],
  { transaction: true },
);

async function sendOnCommit() {
  const sink = streams.module.get(getSinkToken('side'));
  await streams.transaction((tx) => sink.sendOnCommit(tx, 'kept'));
  await expect(
    streams.transaction((tx) =>
      sink.sendOnCommit(tx, 'lost').then(() => Promise.reject(new Error('no'))),
    ),
  ).rejects.toThrow('no');
  await streams.crash();
  await streams.restart();
  await streams.settled();
  return streams.outputs('side');
}

test('records what transactions commit', async () => {
  streams = await startHarness(bill, options());
  streams.send('in', 1);
  await streams.settled();
  expect([streams.queries.map(({ values }) => values), await sendOnCommit()]).toEqual([
    [[1]],
    ['kept'],
  ]);
});

test('runs SQL on PGlite, through crashes', async () => {
  const db = new PGlite();
  await db.exec('CREATE TABLE invoices (id serial, n int CHECK (n <> 13))');
  streams = await startHarness(bill, options(), { database: fromPglite(db) });
  for (const n of range(20)) {
    streams.send('in', n);
    if (n % 5 === 0)
      await turns(10 * n)
        .then(() => streams.crash())
        .then(() => streams.restart());
  }
  await streams.settled();
  const { rows } = await db.query('SELECT id, n FROM invoices ORDER BY id');
  expect([rows.length, streams.outputs('out'), await sendOnCommit()]).toEqual([19, rows, ['kept']]);
  await streams.close();
  await db.close();
});
