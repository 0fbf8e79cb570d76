// What an operator can see of a running app, from its code and from a terminal.
import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { gate, handler, numbered, range, useBroker } from '../support/app.js';
import { runCli } from '../support/cli.js';
import { until } from '../support/wait.js';

const t = useBroker();
const source = { guarantee: 'exactly-once' };
const cli = (...args) => runCli(...args, '--url', t.url, '--directory', t.directory);
const reportWhere = (app, holds) =>
  until(async () => {
    const report = await app.source().inFlight();
    return holds(report) && report;
  });

function hang() {
  const held = gate();
  t.defer(held.open);
  return held.opened;
}

test('names what is running, retrying and waiting, in code and in the CLI', async () => {
  const stage = handler(
    ({ n }) => (n === 0 ? hang() : Promise.reject(new Error('no \x1b[31mstock'))),
    {
      key: ({ n }) => `k${n % 2}`,
      concurrency: 2,
      retry: { delay: 60_000, maxDelay: 60_000 },
    },
  );
  await t.feed(numbered(3));
  const app = await t.start(stage, { source, shutdown: { timeout: 0 } });
  const { pending } = await reportWhere(app, (it) => it.pending.length === 3);
  expect(pending.toSorted((a, b) => a.id.localeCompare(b.id))).toMatchObject([
    {
      id: 'id-0',
      key: 'k0',
      handler: 'Stage.handle',
      state: 'running',
      attempt: 1,
      lastError: undefined,
    },
    { id: 'id-1', key: 'k1', state: 'retrying', attempt: 2, lastError: 'no \x1b[31mstock' },
    { id: 'id-2', key: 'k0', state: 'waiting', attempt: 1 },
  ]);

  const { code, output } = await cli('status', t.in);
  expect([code, output.includes('\x1b')]).toEqual([0, false]);
  expect(output).toMatch(/^in flight +3$/m);
  expect(output).toMatch(
    /^retrying +[\d.]+ m?s +id-1 +k1 +Stage.handle +2 +no \\u001b\[31mstock$/m,
  );
  await app.close();
  expect(await cli('status', t.in)).toEqual({
    code: 1,
    output: expect.stringMatching(/No instance that reads .* has answered/),
  });
});

test.each([
  ['the broker', undefined, []],
  [
    'the store',
    ({ n }) => n,
    [{ state: 'delayed', id: 'id-0', key: '0', attempt: 2, lastError: 'not yet' }],
  ],
])('counts the retries that wait in %s', async (_, key, pending) => {
  await t.feed(numbered(1));
  const app = await t.start(
    handler(() => Promise.reject(new Error('not yet')), {
      key,
      retry: { attempts: 1, delayed: [600_000] },
    }),
    { source },
  );
  expect(await reportWhere(app, (it) => it.delayed === 1 && it.inFlight === 0)).toMatchObject({
    pending,
  });
});

test("shows a stream's lag, and the watermark", async () => {
  const window = { size: 1000, grace: 0, time: ({ at }) => at, initial: 0, add: (sum) => sum + 1 };
  const at = Date.now() - 3_600_000;
  await t.feed(
    range(50).map((n) => [{ n, at }]),
    'stream',
  );
  const app = await t.start(
    handler(() => {}, { window }),
    { source: { ...source, stream: {} } },
  );
  await app.drain();
  const report = await app.source().inFlight();
  expect(report).toMatchObject({ streamLag: 0, watermark: new Date(at).toISOString() });
  expect(report.watermarkLagMs).toBeGreaterThanOrEqual(3_600_000);

  const behind = await t.start(handler(hang), {
    source: { stream: { reader: 'slow' }, prefetch: 10 },
    shutdown: { timeout: 0 },
  });
  await reportWhere(behind, ({ streamLag }) => streamLag === 40);
});

test('any replica tells who owns each partition, and what the others are running', async () => {
  const start = () =>
    t.start(handler(hang), {
      source: { ...source, partitions: 2 },
      checkpoint: { store: new PostgresStore({ connectionString: process.env.TEST_POSTGRES_URL }) },
      shutdown: { timeout: 0 },
    });
  const apps = [await start(), await start()];
  await reportWhere(apps[0], ({ owners }) => new Set(owners).size === 2 && !owners.includes(null));
  for (const n of range(2)) await t.client.publish(`${t.in}.${n}`, numbered(1, n));
  for (const app of apps)
    expect(
      (await reportWhere(app, ({ pending }) => pending.length === 2)).pending
        .map(({ id }) => id)
        .sort(),
    ).toEqual(['id-0', 'id-1']);
  expect(
    JSON.parse(
      (
        await cli(
          'store',
          'inspect',
          `${t.in}.1`,
          '--postgres',
          process.env.TEST_POSTGRES_URL,
          '--json',
        )
      ).output,
    ).lanes,
  ).toHaveLength(1);
});

test("the CLI shows a key's state and timers while the app has its embedded store", async () => {
  const at = '2099-01-01T00:00:00.000Z';
  const remember = (_, ctx) => (
    ctx.state.set({ big: 2n ** 60n, tags: new Set(['a']) }),
    ctx.timers.set('due', at)
  );
  await t.feed(numbered(1));
  await (
    await t.start(
      handler(remember, { key: () => 'k', state: {}, onTimer: 'fire' }, { fire() {} }),
      { source },
    )
  ).drain();
  expect(JSON.parse((await cli('key', t.in, 'k', '--json')).output)).toEqual({
    key: 'k',
    state: { big: '1152921504606846976', tags: ['a'] },
    timers: [{ name: 'due', at }],
    windows: [],
    delayed: 0,
  });
  expect((await cli('key', t.in, 'other')).output).toMatch(/^state +none\ntimers +none$/m);
});

test('an app with remoteAdmin: false takes no questions', async () => {
  const app = await t.start(
    handler(() => {}),
    { remoteAdmin: false },
  );
  await app.drain();
  expect([(await cli('status', t.in)).code, (await app.source().inFlight()).state]).toEqual([
    1,
    'running',
  ]);
});

test('the CLI pauses and resumes a source', async () => {
  const app = await t.start(handler((value) => value));
  await reportWhere(app, ({ state }) => state === 'running');
  expect([(await cli('pause', t.in)).code, (await app.status()).state]).toEqual([0, 'paused']);
  await t.feed(numbered(1));
  await cli('resume', t.in);
  expect(await t.numbers(1)).toEqual([0]);
});
