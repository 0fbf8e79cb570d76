import { join } from 'node:path';
import { NonRetryableError } from 'nestjs-rmq-stream';
import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { handler, numbered, range, useBroker } from '../support/app.js';
import { Child } from '../support/process.js';
import { ROOT } from '../support/programs.js';
import { until } from '../support/wait.js';

const t = useBroker();
const exact = { source: { guarantee: 'exactly-once' } };
const spawn = (...args) =>
  new Child(join(ROOT, 'dist/esm/cli/main.js'), args, {
    env: { PATH: process.env.PATH, RABBITMQ_URL: t.url },
  });

async function cli(...args) {
  const child = spawn(...args);
  await new Promise((resolve) => child.process.on('close', resolve));
  return { code: await child.exited, output: child.output };
}
const json = async (...args) => JSON.parse((await cli(...args, '--json')).output);

/** Leaves id-0 and id-1 as failures and id-2 as undecodable, and the app stopped. */
async function makeLetters() {
  await t.feed([...numbered(2), [Buffer.from([0xff]), { correlationId: 'id-2' }]]);
  const app = await t.start(
    handler(() => Promise.reject(new NonRetryableError('red \x1b[31m'))),
    exact,
  );
  await until(async () => (await t.client.depth(t.dead)) === 3);
  await app.close();
}

test('lists and shows dead letters without taking them', async () => {
  await makeLetters();
  const { code, output } = await cli('dead-letters', 'list', t.in);
  expect([code, output.includes('\x1b')]).toEqual([0, false]);
  expect(output).toMatch(
    /^ID +FAILED AT +CORRELATION ID +REASON.*\n.*handler-failed +1 +red \\u001b\[31m\n.*\n.*undecodable.*\n3 dead letters\n$/,
  );
  expect(
    await json('dead-letters', 'list', t.in, '--reason', 'handler-failed', '--limit', '1'),
  ).toMatchObject({ total: 2, letters: [{ body: '{"n":0}' }] });
  expect(await json('dead-letters', 'show', t.in, 'id-2')).toMatchObject({
    body: '/w==',
    bodyEncoding: 'base64',
  });
  expect((await cli('dead-letters', 'show', t.in, 'id-1')).output).toMatch(/^body +\{"n":1\}$/m);
  expect(await t.letters(3)).toHaveLength(3);
});

test('shows a header integer past 2^53 digit for digit', async () => {
  const headers = { nanos: { '!': 'long', value: 1798761600000000001n } };
  await t.client.declare(t.dead);
  await t.client.publish(t.dead, [[{}, { messageId: 'm', headers }]]);
  expect((await cli('dead-letters', 'show', t.in, 'm')).output).toContain('"1798761600000000001"');
  expect((await json('dead-letters', 'show', t.in, 'm')).properties.headers.nanos).toBe(
    '1798761600000000001',
  );
});

test('replays by ID, by reason, and all', async () => {
  await makeLetters();
  expect(await json('dead-letters', 'replay', t.in, '--id', 'id-1')).toEqual({
    replayed: 1,
    failed: [],
    interrupted: false,
  });
  expect(await cli('dead-letters', 'replay', t.in, '--reason', 'handler-failed')).toEqual({
    code: 0,
    output: '1 replayed, 0 failed\n',
  });
  expect((await json('dead-letters', 'replay', t.in, '--all')).replayed).toBe(1);
  await t.start(
    handler((value) => value),
    exact,
  );
  expect(await t.numbers(2)).toEqual([1, 0]);
  expect((await t.letters(1))[0].dead).toMatchObject({ reason: 'undecodable', deaths: 2 });
});

test.each([
  ['SIGINT', 130],
  ['SIGKILL', 'SIGKILL'],
])('a replay that gets %s loses nothing, and each message runs once', async (signal, exit) => {
  await makeLetters();
  const [{ properties }] = await t.letters(3);
  await t.client.publish(
    t.dead,
    range(8000).map((n) => [{ n }, { ...properties, correlationId: `many-${n}` }]),
  );
  const replay = spawn('dead-letters', 'replay', t.in, '--all');
  await until(() => t.client.depth(t.in));
  expect(await replay.kill(signal)).toBe(exit);
  expect((await json('dead-letters', 'replay', t.in, '--all')).replayed).toBeGreaterThan(0);
  await (
    await t.start(
      handler((value) => value),
      exact,
    )
  ).drain();
  expect((await t.numbers(8000)).sort((a, b) => a - b)).toEqual(range(8000));
});

test('exit codes are honest', async () => {
  await makeLetters();
  expect(await cli('--help')).toMatchObject({
    code: 0,
    output: expect.stringContaining('dead-letters'),
  });
  expect((await cli('dead-letters', 'replay', t.in)).code).toBe(2);
  expect((await cli('dead-letters', 'list', t.in, '--limit', 'many')).code).toBe(2);
  expect((await cli('dead-letters', 'replay', t.in, '--id', 'none')).code).toBe(1);
  expect((await cli('dead-letters', 'replay', t.in, '--reason', 'time_out')).code).toBe(2);
  expect(
    (await cli('store', 'reset', t.name('typo'), '--yes', '--directory', t.directory)).code,
  ).toBe(1);
  expect(await cli('dead-letters', 'list', t.name('typo'))).toMatchObject({
    code: 1,
    output: expect.stringContaining('no dead-letter queue'),
  });
  const denied = await cli(
    'dead-letters',
    'list',
    t.in,
    '--url',
    t.url.replace(/\/\/(.*@)?/, '//me:hunter2@'),
  );
  expect([denied.code, denied.output.includes('hunter2')]).toEqual([1, false]);
  await t.client.remove(t.in);
  expect(await cli('dead-letters', 'replay', t.in, '--all')).toMatchObject({
    code: 1,
    output: expect.stringContaining('0 replayed, 3 failed'),
  });
  expect(await t.letters(3)).toHaveLength(3);
});

const counter = handler(
  (_, ctx) => (
    ctx.state.set(ctx.state.get() + 1),
    ctx.timers.set('far', 9e12),
    { n: ctx.state.get() }
  ),
  { key: ({ n }) => `${n % 2}`, state: { initial: 0 }, onTimer: 'fire' },
  { fire() {} },
);

test('inspects a store at any time, and resets it only while no app has it', async () => {
  const where = [t.in, '--directory', t.directory];
  await t.feed(numbered(5));
  const app = await t.start(counter, exact);
  await app.drain();
  expect((await json('store', 'inspect', ...where)).lanes).toMatchObject([
    { ids: 5, stateKeys: 2 },
  ]);
  expect(await cli('store', 'reset', '--yes', ...where)).toMatchObject({
    code: 1,
    output: expect.stringContaining('in use'),
  });
  await app.close();
  expect((await json('store', 'inspect', ...where)).lanes).toMatchObject([
    { ids: 5, stateKeys: 2, dueKeys: 2, outboxEntries: 0 },
  ]);
  expect((await cli('store', 'reset', ...where)).code).toBe(2);
  expect((await cli('store', 'reset', ...where, '--yes')).code).toBe(0);

  await t.numbers(5);
  await t.feed(numbered(1));
  await t.start(counter, exact);
  expect(await t.numbers(1)).toEqual([1]);
});

test('copies an embedded store into PostgreSQL, whole', async () => {
  const connectionString = process.env.TEST_POSTGRES_URL;
  await t.feed(numbered(2500));
  const app = await t.start(counter, exact);
  await t.numbers(2500);
  await app.close();
  const copy = ['store', 'copy', t.in, '--directory', t.directory, '--postgres', connectionString];
  expect(await json(...copy)).toMatchObject({ ids: 2500 });
  expect((await json('store', 'inspect', t.in, '--postgres', connectionString)).lanes).toEqual(
    (await json('store', 'inspect', t.in, '--directory', t.directory)).lanes,
  );
  expect(await cli(...copy)).toMatchObject({
    code: 1,
    output: expect.stringContaining('already has a store'),
  });

  await t.feed(numbered(2501));
  const moved = await t.start(counter, {
    ...exact,
    checkpoint: { store: new PostgresStore({ connectionString }) },
  });
  await moved.drain();
  expect(await t.numbers(1)).toEqual([1251]);
  await moved.close();
  await expect(t.start(counter, exact)).rejects.toThrow('rolled back');
});
