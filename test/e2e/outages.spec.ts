import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { NonRetryableError } from 'nestjs-rmq-stream';
import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { handler, numbered, range, useBroker } from '../support/app.js';
import { runCli } from '../support/cli.js';
import { seeded, until } from '../support/wait.js';

const t = useBroker();
const LONG = process.env.CHAOS === 'long';
const exact = { source: { guarantee: 'exactly-once' } };
const failIf = (isBad, options = {}) =>
  handler((value) => (isBad(value) ? Promise.reject(new Error('down')) : value), options);

test('messages that wait between attempts leave their slots to others', async () => {
  await t.feed(numbered(110));
  await t.start(
    failIf(({ n }) => n < 10, { concurrency: 10, retry: { delay: 600_000, maxDelay: 600_000 } }),
  );
  expect(await t.numbers(100)).toHaveLength(100);
});

test('messages that can never succeed are not paced', async () => {
  await t.feed([...range(200).map(() => [Buffer.from('{')]), ...numbered(1)]);
  const app = await t.start(failIf(() => false));
  expect([await t.numbers(1), app.health().status]).toEqual([[0], 'up']);
});

test('timers that fail now and then cause no stall', async () => {
  const fire = ({ key }) => (key % 50 === 0 ? Promise.reject(new Error('no')) : { n: Number(key) });
  await t.feed(numbered(3000));
  await t.start(
    handler(
      (_, ctx) => ctx.timers.set('now', 0),
      { key: ({ n }) => n, onTimer: 'fire', retry: { delay: 1 } },
      { fire },
    ),
    exact,
  );
  await t.numbers(2940);
  expect(t.logged(/slowing down/)).toEqual([]);
});

test('while nine calls in ten fail, messages are kept and keys stay in order', async () => {
  const [random, endsAt] = [seeded(1), Date.now() + (LONG ? 60_000 : 8000)];
  await t.feed(numbered(5000));
  const app = await t.start(
    failIf(() => Date.now() < endsAt && random() < 0.9, {
      concurrency: 50,
      key: ({ n }) => n % 200,
    }),
  );
  await app.down(/slowing down and keeping messages/);
  await app.drain();
  const outputs = await t.numbers(4901);
  for (const key of range(200)) {
    const own = outputs.filter((n) => n % 200 === key);
    expect(own).toEqual(own.toSorted((a, b) => a - b));
  }
  expect(app.health().status).toBe('up');
});

test.each([{}, { concurrency: 20 }, { batch: { size: 50 } }])(
  'a total outage costs few messages, and ends at once (%j)',
  async (options) => {
    let isDown = true;
    await t.feed(numbered(500));
    const app = await t.start(failIf(() => isDown, { retry: { delay: 1 }, ...options }));
    await app.down(/slowing down/);
    isDown = false;
    await app.drain();
    expect([(await t.client.depth(t.dead)) < 25, app.health().status]).toEqual([true, 'up']);
  },
);

test('a run of messages that always throw does not hold a good one up for long', async () => {
  const count = LONG ? 200 : 30;
  await t.feed(numbered(count + 1));
  await t.start(failIf(({ n }) => n < count, LONG ? {} : { retry: { delay: 1 } }));
  await t.client.take(t.out, 1, 180_000);
});

test('when most messages are simply bad, the good ones go on', async () => {
  await t.feed(numbered(1000));
  await t.start(failIf(({ n }) => n % 4 > 0, { concurrency: 10, retry: { delay: 1 } }));
  await t.numbers(250);
});

test('a delayed message holds no prefetch, comes no sooner than its delay, and is still read once the option is gone', async () => {
  const failedAt = [];
  const once = ({ n }) =>
    failedAt[n]
      ? { n, waited: Date.now() - failedAt[n] }
      : ((failedAt[n] = Date.now()), Promise.reject(new Error('no')));
  await t.feed(numbered(50));
  const first = await t.start(handler(once, { retry: { attempts: 1, delayed: [2000] } }), {
    source: { ...exact.source, prefetch: 2 },
  });
  await first.drain();
  expect(await first.status()).toMatchObject({ deferred: 50, inFlight: 0 });
  await first.close();
  await t.start(handler(once), exact);
  expect((await t.client.values(t.out, 50)).filter(({ waited }) => waited >= 2000)).toHaveLength(
    50,
  );
});

test('a copy of a waiting message, as a crash leaves one, gives no second letter', async () => {
  const retry = `${t.in}.rmq-stream.retry`;
  const stage = failIf(({ n }) => n === 0, { retry: { attempts: 1, delayed: [2000] } });
  await t.feed(numbered(1));
  const first = await t.start(stage, exact);
  await until(async () => (await first.status()).deferred === 1);
  await first.close();
  const [{ content, properties }] = await t.client.take(retry, 1);
  const { deliveryMode, headers } = properties;

  for (const n of [1, 2]) {
    await t.client.publish(retry, [[content, { deliveryMode, headers }]]);
    const app = await t.start(stage, exact);
    await until(async () => (await t.client.depth(retry)) === 0);
    await app.drain();
    await t.feed(numbered(1, n));
    await app.drain();
    await app.close();
  }
  expect(await t.client.depth(t.dead)).toBe(1);
});

test('a rate limit holds across replicas, which do not hoard', async () => {
  const starts = [];
  const stage = handler((value) => (starts.push(performance.now()), value), {
    concurrency: 50,
    rateLimit: { max: 10, duration: 500 },
  });
  const options = () => ({
    checkpoint: { store: new PostgresStore({ connectionString: process.env.TEST_POSTGRES_URL }) },
  });
  const apps = [await t.start(stage, options()), await t.start(stage, options())];
  await t.feed(numbered(1000));
  await t.numbers(60);
  expect(starts.filter((at, index) => at - starts[index - 10] < 500)).toEqual([]);
  for (const app of apps) expect((await app.status()).inFlight).toBeLessThanOrEqual(100);
});

describe('dead letters', () => {
  const cli = (...args) => runCli('dead-letters', args[0], t.in, ...args.slice(1), '--url', t.url);
  const picky = handler((value) =>
    value.mended ? value : Promise.reject(new NonRetryableError('no')),
  );

  test('are mended and discarded from the CLI', async () => {
    await t.feed(numbered(2));
    const app = await t.start(picky, exact);
    await app.drain();
    const file = join(t.directory, 'mended.json');
    writeFileSync(file, '{"n":5,"mended":true}');
    expect((await cli('discard', '--id', 'id-0')).code).toBe(2);
    expect(await cli('discard', '--id', 'id-0', '--yes')).toEqual({
      code: 0,
      output: `This will:\n  - delete for good the dead letters of "${t.in}" with the ID "id-0"\n1 discarded\n`,
    });
    expect((await cli('replay', '--id', 'id-1', '--body', file)).code).toBe(0);
    expect([await t.numbers(1), await t.client.depth(t.dead)]).toEqual([[5], 0]);
  });

  test('are listed up to a limit, and two readers each get the truth or a refusal', async () => {
    const app = await t.start(picky);
    await t.client.publish(t.dead, numbered(5000));
    expect(await app.source().listDeadLetters({ limit: 3 })).toHaveLength(3);

    const answers = await Promise.all(['id-10', 'id-4000'].map((id) => cli('list', '--id', id)));
    for (const { output } of answers)
      expect(output).toMatch(/\n1 dead letter|Another program is reading/);
    await until(async () => (await t.client.depth(t.dead)) === 5000);
  });
});
