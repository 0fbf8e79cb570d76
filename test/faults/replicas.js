// Replicas that share a private PostgreSQL, which runs for the whole spec file that imports this one.
import { sql, startPostgres } from '../support/postgres.js';
import { times } from './trial.js';
import { expectationsOf } from './workload.js';

export let postgres;
beforeAll(async () => (postgres = await startPostgres()));
afterAll(() => postgres.stop());

/** The long run keeps the default lease, which is what the ten seconds are promised for. */
export const lease = times(2000, 5000);

/** Three replicas whose handlers each insert a row, into a table that would take repeats. */
export async function startReplicas(newTrial, options, count = 3) {
  const table = `rows_${crypto.randomUUID().slice(0, 8)}`;
  await sql(postgres.url, `CREATE TABLE ${table} (n int)`);
  const trial = await newTrial({
    table,
    postgres: { connectionString: postgres.url, lease },
    heartbeat: 1,
    background: true,
    backlog: 1000,
    ...options,
  });
  const replicas = Array.from({ length: count }, () => trial.spawn());
  // These tests mostly wait for leases. At full load they would leave the other suites no CPU.
  trial.feed(times(200, 20));
  await Promise.all(replicas.map((replica) => replica.working()));

  async function finish(finishOptions) {
    const counts = await trial.finish(finishOptions);
    if (options.job === 'windows') return counts;
    const expectedCount = expectationsOf(trial.sent, 'relay').outputs.size;
    expect(
      await sql(
        postgres.url,
        `SELECT count(*)::int AS rows, count(DISTINCT n)::int AS distinct FROM ${table}`,
      ),
    ).toEqual([{ rows: expectedCount, distinct: expectedCount }]);
    return counts;
  }
  return { trial, replicas, finish };
}
