// Whole packs and the stream protocol, which keep their progress in ways of their own.
import { usePrivateBroker } from '../support/private-broker.js';
import {
  describeTrials,
  EXACT,
  IN_ORDER,
  killRepeatedly,
  NONE_LOST,
  times,
  useTrials,
} from './trial.js';

const broker = usePrivateBroker({ streams: true });
const newTrial = useTrials(() => broker.url);
const stream = { declare: { type: 'stream' } };
// A producer that sends again after a broker's death repeats messages, which only their IDs show.
const streams = () => ({
  type: 'stream',
  streamPort: broker.streamPort,
  source: { ...stream, dedup: {} },
  sink: stream,
});
const packs = () => ({ packed: 'whole' });

test.each([
  ['whole packs', packs, IN_ORDER],
  ['whole packs with state and concurrency', () => ({ ...packs(), job: 'totals' }), EXACT],
  ['the stream protocol', () => ({ ...streams(), source: stream }), IN_ORDER],
])('kill -9 of the app with %s: 0 lost, 0 repeated', async (_, options, result) => {
  const trial = (await newTrial({ ...options(), backlog: 20_000 })).feed();
  await killRepeatedly(trial, times(3, 100));
  expect(await trial.finish()).toMatchObject(result);
});

test('kill -9 of the app at its first checkpoint, three times in a row, is not a crash loop', async () => {
  const trial = await newTrial({ ...streams(), source: stream, noneBad: true });
  for (let killCount = 0; killCount < 3; killCount++) {
    await trial.send(10);
    await trial.spawn().killAtCheckpoint();
  }
  trial.spawn();
  expect(await trial.finish()).toMatchObject(IN_ORDER);
  expect(trial.workers.map(({ output }) => output).join()).not.toMatch(/starts died/);
});

test("describeTrials names an unfinished wait and the app's status", async () => {
  const trial = await newTrial(streams());
  const worker = trial.spawn();
  await worker.until(async () => (await worker.status()).state === 'running', 'a consumer');
  const checkpoint = worker.working();
  expect(await describeTrials([trial])).toMatch(/ms for a checkpoint.*"state":"running"/s);
  await trial.send(1);
  await checkpoint;
});

test('a stream sink drops what is sent again after a kill between its confirm and the next commit', async () => {
  const trial = (await newTrial(streams())).feed();
  await trial.spawn({ tripwire: 'publish' }).exited;
  trial.spawn();
  expect(await trial.finish()).toEqual(IN_ORDER);
});

test('replicas that compete for copies of one pack give each record once', async () => {
  const postgres = { connectionString: process.env.TEST_POSTGRES_URL };
  const trial = await newTrial({
    ...packs(),
    postgres,
    source: { prefetch: 1 },
    concurrency: 20,
    slowMs: 2,
  });
  for (const worker of [trial.spawn(), trial.spawn()])
    await worker.until(async () => (await worker.status()).state === 'running', 'a consumer');
  await trial.send(times(3000, 30_000));
  expect(await trial.finish()).toMatchObject(EXACT);
});

test.each(
  [
    ['the stream protocol: 0 lost, 0 repeated, order kept', streams, IN_ORDER, 1],
    ['whole packs: 0 lost, and repeats are identical', packs, NONE_LOST, 0],
  ].filter(([, , , short]) => times(short, 1)),
)('kill -9 of the broker with %s', async (_, options, result) => {
  // A dead letter goes to a queue, which the broker's death can give a repeat.
  const trial = (await newTrial({ ...options(), background: true, noneBad: true })).feed();
  let worker = trial.spawn();
  await trial.established(worker);
  for (let kills = 0; kills < times(1, 20); kills++) {
    await worker.working();
    await trial.jitter(400);
    await broker.node.kill();
    if (kills % 2 === 1) {
      await worker.kill();
      worker = trial.spawn();
    }
    await broker.node.start();
  }
  expect(await trial.finish()).toMatchObject(result);
});
