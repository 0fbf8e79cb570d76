import { usePrivateBroker } from '../support/private-broker.js';
import { EXACT, killRepeatedly, LONG, NONE_LOST, times, useTrials } from './trial.js';

const broker = usePrivateBroker();
const newTrial = useTrials(() => broker.url);

test.each([
  ['in the broker', { job: 'relay' }, EXACT],
  ['in the store', { job: 'totals', backlog: 500 }, { ...EXACT, keysOutOfOrder: 0 }],
])('messages that wait %s give one result each through kills', async (_, options, verdict) => {
  const trial = (
    await newTrial({ ...options, delayed: [options.job === 'relay' ? 1000 : 20] })
  ).feed();
  await killRepeatedly(trial, times(4, 50));
  expect(await trial.finish()).toMatchObject(verdict);
});

test('a kill of the broker loses no waiting message, and brings none back early', async () => {
  const trial = await newTrial({ delayed: [8000] });
  await trial.send(400);
  const sentAt = Date.now();
  const worker = trial.spawn();
  await worker.until(
    async () => (await worker.status()).processed === 380,
    'those that do not wait',
  );
  await broker.node.kill();
  await broker.node.start();
  expect(await trial.finish()).toMatchObject(NONE_LOST);
  expect(trial.values.filter(({ n, ranAt }) => n % 20 === 1 && ranAt < sentAt + 8000)).toEqual([]);
});

(LONG ? test : test.skip)('100,000 waiting messages take no memory', async () => {
  const trial = await newTrial({ delayed: [3_600_000], source: { guarantee: 'at-least-once' } });
  await trial.client.publish(
    trial.in,
    Array.from({ length: 100_000 }, (_, n) => [{ n: 20 * n + 1, pad: 'x'.repeat(2000) }]),
  );
  const worker = trial.spawn({ concurrency: 200 });
  await worker.until(
    async () => (await worker.status()).deferred === 100_000,
    'all to wait',
    600_000,
  );
  expect((await worker.status()).peakBytes).toBeLessThan(300e6);
});
