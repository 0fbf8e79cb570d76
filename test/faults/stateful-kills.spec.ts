import { EXACT, killRepeatedly, times, useTrials } from './trial.js';

const newTrial = useTrials(() => process.env.TEST_BROKER_URL);

describe.each([
  ['running totals', { job: 'totals' }, 100],
  ['windows', { job: 'windows' }, 100],
  ['timers', { job: 'timers' }, 15],
  ['batches with state', { job: 'batchedTotals' }, 15],
  ['an enhanced generator', { job: 'generator' }, 15],
  ['packs with state, retries and dead letters', { job: 'totals', packed: true }, 30],
  [
    'a stream source with state',
    { job: 'totals', type: 'stream', sinkType: 'quorum', source: { stream: {} } },
    30,
  ],
])('%s', (_, options, kills) => {
  test('equal an undisturbed run after kills and shutdowns', async () => {
    const trial = (await newTrial(options)).feed();
    await killRepeatedly(trial, times(2, kills));
    const last = trial.workers.at(-1);
    await last.working();
    await last.stop();
    await killRepeatedly(trial, times(0, 4), 'SIGTERM');
    expect(await trial.finish()).toMatchObject(EXACT);
  });
});

test('stops that come as soon as the app has started keep the order on a quorum queue', async () => {
  const trial = (await newTrial({ job: 'totals' })).feed();
  const first = trial.spawn();
  await first.until(async () => (await first.status()).prefetch > 500, 'a wide prefetch');
  await first.stop();
  for (let stops = 0; stops < times(4, 6); stops++) {
    const worker = trial.spawn();
    await worker.until(async () => (await worker.status()).state === 'running', 'a consumer');
    await trial.jitter(20);
    await worker.stop();
  }
  trial.spawn();
  expect(await trial.finish()).toMatchObject(EXACT);
});
