// A crash redelivers all that the process holds, and a quorum queue deletes after 20 redeliveries.
import { usePrivateBroker } from '../support/private-broker.js';
import { until } from '../support/wait.js';
import { EXACT, LONG, NONE_LOST, times, useTrials } from './trial.js';

const broker = usePrivateBroker();
const newTrial = useTrials(() => broker.url);
const atLeastOnce = { guarantee: 'at-least-once' };
const NOTHING_LOST = { lost: 0, wrong: 0 };

/** Leaves a backlog, of which a killed worker has held as much as its prefetch allows. */
async function growPrefetch(trial, count = 5000) {
  trial.feed();
  const worker = trial.spawn();
  await worker.until(async () => (await worker.status()).prefetch > 1000, 'a wide prefetch');
  await worker.kill();
  await trial.stopFeeding();
  await trial.send(count);
}

/** Starts workers until one survives with `letters` dead letters, and gives the number that died. */
async function crashesUntilLetter(trial, settings = {}, letters = 1) {
  for (let crashes = 0; crashes < 40; crashes++) {
    const worker = trial.spawn(settings);
    await worker.until(
      async () => !worker.alive || (await trial.client.depth(`${trial.in}.dead-letter`)) >= letters,
      'a crash or a dead letter',
    );
    if (worker.alive) return crashes;
  }
  return Infinity;
}

describe('a release that dies within half a second of each start', () => {
  const cases = [
    ['from outside', 'exactly-once', { job: 'totals' }],
    ['in a handler', 'exactly-once', { job: 'totals' }],
    ['in a timer', 'exactly-once', { job: 'timers' }],
    ['from outside', 'at-least-once', { source: atLeastOnce }],
    ['in any of those ways', 'exactly-once', { job: 'totals' }],
  ];
  test.each(LONG ? cases : cases.slice(-1))(
    '%s, under %s, loses nothing',
    async (way, guarantee, options) => {
      const trial = await newTrial(options);
      await growPrefetch(trial);
      const ways = cases.slice(0, 3).map(([name]) => name);
      for (let start = 0; start < 30; start++) {
        const how = ways.includes(way) ? way : ways[start % 2];
        const ms = trial.random() * 500;
        // A worker that is still waiting to take anything dies a little later, of something else.
        const worker = trial.spawn({ dieAfter: ms + 50, dieIn: { how, ms } });
        await worker.until(() => worker.started || !worker.alive, 'the start');
        if (how === 'from outside') await trial.jitter(ms).then(() => worker.kill());
        await worker.exited;
      }
      trial.spawn();
      const verdict = await trial.finish({ mayGiveUp: true });
      expect(verdict).toMatchObject(guarantee === 'exactly-once' ? EXACT : NOTHING_LOST);
      if (options.job !== 'timers') expect(verdict.keysOutOfOrder).toBe(0);
      // Only a message that ran alone in three crashes may be given up.
      expect(trial.givenUp.length).toBeLessThanOrEqual(way === 'from outside' ? 2 : 10);
    },
    times(600_000, 3_600_000),
  );
});

test('a release that dies as soon as it has taken messages loses none', async () => {
  const trial = await newTrial({
    source: { ...atLeastOnce, prefetch: 300 },
    sourceArguments: { 'x-delivery-limit': 8 },
  });
  await trial.send(400);
  for (let start = 0; start < 10; start++)
    await trial.spawn({ dieOnDelivery: true, hurry: true }).exited;
  trial.spawn();
  expect(await trial.finish()).toMatchObject(NOTHING_LOST);
});

test.each([
  ['classic', 'exactly-once', { job: 'totals' }],
  ['quorum', 'at-least-once', {}],
  ...times(
    [],
    [
      ['classic', 'at-least-once', {}],
      ['quorum', 'exactly-once', { job: 'totals', packed: true }],
      ['quorum', 'exactly-once', { job: 'batchedTotals' }],
      ['quorum', 'exactly-once', { job: 'totals', poisonMs: 100 }],
    ],
  ),
  ['quorum', 'exactly-once', { sourceArguments: { 'x-delivery-limit': 5 }, poisonIn: 'codec' }],
  ['stream', 'exactly-once', { sinkType: 'quorum', job: 'totals' }],
])(
  'on a %s queue under %s, a poison message alone becomes a letter (%j)',
  async (type, guarantee, options) => {
    const source = { guarantee, ...(type === 'stream' && { stream: {} }) };
    const trial = await newTrial({ type, source, poison: 301, ...options });
    await trial.send(900);
    expect(await crashesUntilLetter(trial)).toBeLessThan(type === 'stream' ? 13 : 10);
    expect(await trial.finish()).toMatchObject(
      guarantee === 'exactly-once' ? { ...EXACT, keysOutOfOrder: 0 } : NOTHING_LOST,
    );
  },
);

test('a timer that kills the process becomes a letter, and no message is lost', async () => {
  const trial = await newTrial({ job: 'timers', poison: 301 });
  await trial.send(900);
  expect(await crashesUntilLetter(trial)).toBeLessThan(13);
  expect(await trial.finish()).toMatchObject(EXACT);
});

test('a crash loop in one partition leaves the totals of another exact', async () => {
  const trial = await newTrial({ job: 'totals', poison: 0, source: { partitions: 2 } });
  await trial.send(300);
  // Nothing else can finish before a crash, so all messages are redelivered as often as the poison.
  expect(await crashesUntilLetter(trial, { poisonMs: 200, slowMs: 600 })).toBeLessThan(10);
  await trial.workers.at(-1).kill();
  trial.spawn();
  expect(await trial.finish()).toMatchObject(EXACT);
});

test.each([
  ['exactly-once', 'quorum', 0],
  ...times(
    [],
    [
      ['at-least-once', 'classic', 0],
      ['at-least-once', 'quorum', 100],
    ],
  ),
])(
  'an %s source outlives the poison messages of a %s queue beside it (fatal after %d ms)',
  async (guarantee, type, poisonMs) => {
    const trial = await newTrial({ source: { guarantee }, slowMs: 200, poisonMs, hurry: true });
    const killer = `a.${trial.in}`;
    const count = times(3, 8);
    await trial.client.declare(killer, type);
    await trial.client.publish(
      killer,
      Array.from({ length: count }, (_, n) => [{ n }]),
    );
    await trial.send(6);
    await trial.client.giveBack(trial.in, 12);
    const letters = () => trial.client.depth(`${killer}.dead-letter`);
    while (!((await letters()) >= count)) {
      const worker = trial.spawn({ killer });
      await worker.until(async () => !worker.alive || (await letters()) >= count, 'a crash');
    }
    expect(await trial.finish()).toMatchObject(guarantee === 'exactly-once' ? EXACT : NOTHING_LOST);
  },
);

test('replicas that pass a poison message from one to the next make it a letter', async () => {
  const postgres = { connectionString: process.env.TEST_POSTGRES_URL, lease: 1000 };
  const trial = await newTrial({ postgres, poison: 301, poisonMs: 50, hurry: true });
  await trial.send(900);
  const replicas = [trial.spawn(), trial.spawn()];
  await until(
    async () => {
      replicas.forEach((it, index) => it.alive || (replicas[index] = trial.spawn()));
      return (await trial.client.depth(`${trial.in}.dead-letter`)) > 0;
    },
    'the dead letter',
    100_000,
  );
  expect(trial.workers.length).toBeLessThan(25);
  expect(await trial.finish()).toMatchObject(EXACT);
});

test('under an alarm the app starts, takes no input and says why', async () => {
  const trial = await newTrial({ sourceArguments: { 'x-delivery-limit': 1 }, source: atLeastOnce });
  const exact = await newTrial({ sourceArguments: { 'x-delivery-limit': 1 } });
  await Promise.all([trial.send(100), exact.send(100)]);
  await Promise.all([trial.client.close(), exact.client.close()]);
  await broker.node.ctl('set_disk_free_limit', '1000000GB');
  try {
    for (let start = 0; start < times(2, 25); start++) {
      const workers = [trial.spawn(), exact.spawn()];
      await Promise.all(
        workers.map((it) =>
          it.stalled(/Taking no input, since a broker alarm/).then(() => it.stop()),
        ),
      );
    }
    for (const it of [trial, exact]) it.spawn();
  } finally {
    await broker.node.ctl('set_disk_free_limit', '50MB');
  }
  expect(await trial.finish()).toMatchObject(NOTHING_LOST);
  expect(await exact.finish()).toMatchObject(NONE_LOST);
});
