import { sql, startPostgres } from '../support/postgres.js';
import { startProxy } from '../support/proxy.js';
import { until } from '../support/wait.js';
import { EXACT, times, useTrials } from './trial.js';

const newTrial = useTrials(() => process.env.TEST_BROKER_URL);
let postgres, toBroker, toDatabase;
beforeAll(async () => {
  postgres = await startPostgres();
  [toBroker, toDatabase] = await Promise.all([
    startProxy(process.env.TEST_BROKER_URL),
    startProxy(postgres.url),
  ]);
});
afterAll(() => Promise.all([postgres.stop(), toBroker.stop(), toDatabase.stop()]));

test('through kills, cuts and database crashes, each input has one row and each committed send one message', async () => {
  await sql(
    postgres.url,
    'CREATE TABLE invoices (id serial, n int); CREATE TABLE orders (id serial)',
  );
  const placed = `placed.${crypto.randomUUID()}`;
  const settings = {
    job: 'invoices',
    invoices: 'invoices',
    placed,
    url: toBroker.url,
    background: true,
    backlog: 1000,
  };
  const trial = (
    await newTrial({ ...settings, postgres: { connectionString: toDatabase.url, lease: 1000 } })
  ).feed();
  const replicas = [trial.spawn({ orders: 'orders' }), trial.spawn({ orders: 'orders' })];

  for (let round = 0; round < times(6, 100); round++) {
    await replicas[0].working();
    await trial.jitter(300);
    if (round % 6 === 1) toBroker.cut();
    if (round % 6 === 2) toDatabase.cut();
    if (round % 6 === 4) await postgres.crash().then(postgres.start);
    if (round % 2 === 0) await replicas[0].working();
    await replicas.shift().kill();
    replicas.push(trial.spawn({ orders: 'orders' }));
  }
  await replicas[1].working();
  await Promise.all(replicas.map((it) => it.kill()));
  trial.spawn();
  const orders = await until(async () => {
    const [{ open }] = await sql(
      postgres.url,
      `SELECT count(*)::int AS open FROM pg_stat_activity WHERE query LIKE '%pg_sleep($1)' OR query = 'COMMIT' AND state = 'active'`,
    );
    return open === 0 && sql(postgres.url, 'SELECT id FROM orders ORDER BY id');
  });
  await until(
    async () => (await trial.client.depth(placed)) >= orders.length,
    'every committed send',
    90_000,
  );

  expect(await trial.finish()).toMatchObject(EXACT);
  const byId = (a, b) => a.id - b.id;
  expect(trial.values.map(({ row, n }) => ({ id: row, n })).sort(byId)).toEqual(
    await sql(postgres.url, 'SELECT id, n FROM invoices ORDER BY id'),
  );
  expect((await trial.client.values(placed)).sort(byId)).toEqual(orders);
  expect(orders.length).toBeGreaterThan(20);
});
