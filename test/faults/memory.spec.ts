import { ownBytes } from '../support/peak-memory.js';
import { usePrivateBroker } from '../support/private-broker.js';
import { LONG, times, useTrials } from './trial.js';

const broker = usePrivateBroker();
const newTrial = useTrials(() => broker.url);
const MB = 1e6;

async function peakOf(guarantee, type, count, bytes) {
  const trial = await newTrial({ type, source: { guarantee } });
  const pad = 'x'.repeat(bytes);
  function* backlog() {
    for (let n = 0; n < count; n++) yield [{ n, pad }, { correlationId: `${n}` }];
  }
  await trial.client.publish(trial.in, backlog());
  const worker = trial.spawn();
  await worker.until(
    async () => (await trial.client.depth(trial.out)) >= count,
    'all outputs',
    1_200_000,
  );
  const { peakBytes } = await worker.status();
  if (LONG)
    process.stderr.write(
      `      ${guarantee}, ${count} x ${bytes} bytes: peak ${Math.round(peakBytes / MB)} MB\n`,
    );
  return peakBytes;
}

test.each([
  ['exactly-once', 'quorum'],
  ['none', 'classic'],
  ...(LONG ? [['at-least-once', 'classic']] : []),
])('under %s, a %s backlog of 1 MB messages takes under 512 MB', async (guarantee, type) => {
  expect(await peakOf(guarantee, type, times(500, 2000), MB)).toBeLessThan(512 * MB);
});

const onLinux = process.platform === 'linux' ? test : test.skip;

onLinux('large states whose timers are due together take under 512 MB', async () => {
  const keys = times(500, 1200);
  const trial = await newTrial({ job: 'timers', stateBytes: 2 ** 20 });
  await trial.send(keys);
  const first = trial.spawn({ clockShift: -3_600_000, timerMs: 60_000 });
  await first.until(async () => (await first.status()).processed === keys, 'all states');
  await first.kill();
  const second = trial.spawn({ slowMs: 10 });
  let peak = 0;
  await second.until(async () => {
    peak = Math.max(peak, ownBytes(second.process.pid));
    return (await trial.client.depth(trial.out)) >= keys;
  }, 'all timers');
  expect(peak).toBeLessThan(512 * MB);
});

test('a backlog of many small messages takes flat memory', async () => {
  expect(await peakOf('at-least-once', 'classic', times(150_000, 2_000_000), 200)).toBeLessThan(
    300 * MB,
  );
});
