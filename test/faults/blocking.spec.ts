// A handler that blocks the event loop sends no heartbeat and renews no lease.
import { until } from '../support/wait.js';
import { EXACT, times, useTrials } from './trial.js';

const newTrial = useTrials(() => process.env.TEST_BROKER_URL);
const onPostgres = (lease) => ({ connectionString: process.env.TEST_POSTGRES_URL, lease });

test.each([
  ['competing', {}],
  ['with state', { job: 'totals' }],
])('two replicas, %s, commit work that outlasts their lease once', async (_, options) => {
  const postgres = onPostgres(times(1000, 5000));
  const trial = await newTrial({ ...options, postgres, block: { n: 3, ms: times(3000, 8000) } });
  const replicas = [trial.spawn(), trial.spawn()];
  await until(() => replicas.every(({ started }) => started));
  await trial.send(10);
  expect(await trial.finish()).toMatchObject(EXACT);
});

test('one instance acknowledges work that outlasts its heartbeat', async () => {
  const block = { n: 3, ms: times(4000, 50_000) };
  const trial = await newTrial({
    source: { guarantee: 'at-least-once' },
    heartbeat: times(1, 15),
    block,
  });
  await trial.send(10);
  const worker = trial.spawn();
  await worker.until(
    async () => (await trial.client.depth(trial.out)) >= 10,
    'the outputs',
    240_000,
  );
  const { lost, repeated } = await trial.finish();
  expect(lost).toBe(0);
  expect(repeated).toBeLessThanOrEqual(10);
});

test('past its timeout, such work becomes a letter', async () => {
  const trial = await newTrial({
    postgres: onPostgres(1000),
    block: { n: 3, ms: 2500 },
    timeout: 2000,
  });
  trial.spawn();
  trial.spawn();
  await trial.send(10);
  const [letter] = await trial.client.take(`${trial.in}.dead-letter`, 1, 90_000);
  expect(letter.properties.headers['rmq-stream-dead-reason']).toBe('timeout');
});
