import { crc32 } from 'node:zlib';
import { NonRetryableError } from 'nestjs-rmq-stream';
import { pack } from '../../libs/rmq-stream/src/codecs/packs.js';
import { handler, range, useBroker } from '../support/app.js';
import { count, countsOf, exact, key, keyed, stepsFor, valueOf } from '../support/repartition.js';
import { until } from '../support/wait.js';

const t = useBroker();
const { repartition, counts, send, run } = stepsFor(t);

test('moves state, IDs, packs and dead letters from no partitions to three, and on to two', async () => {
  let isBroken = true;
  const stage = handler(
    (value, ctx) =>
      isBroken && value.n === 15 ? Promise.reject(new NonRetryableError('no')) : count(value, ctx),
    keyed,
  );
  await send(range(16));
  await run(stage, { source: exact() });
  await expect(t.start(stage, { source: exact(3) })).rejects.toThrow(
    /rmq-stream store repartition .* --to 3/,
  );
  const records = range(7, 16).map((n) => ({
    routingKey: '',
    body: Buffer.from(JSON.stringify(valueOf(n))),
    properties: {},
  }));
  await t.client.publish(
    t.in,
    [...pack(records).keys()].map(({ body, properties }) => [body, properties]),
  );
  await send([0]);

  expect(await repartition(t.in, '--to', '3', '--yes')).toEqual({
    code: 1,
    output: expect.stringMatching(/Pass --key-field/),
  });
  expect(await repartition(t.in, '--to', '3', '--key-field', 'key', '--yes')).toEqual({
    code: 0,
    output: expect.stringMatching(/of 8 keys.*move 2 queued/s),
  });
  await send([1, 2], 3);
  await run(stage, { source: exact(3) }, async ({ checkpoints, drain }) => {
    await drain();
    expect([
      await checkpoints.hasSeen('in', 'id-5'),
      await checkpoints.forget('in', 'id-5'),
      await checkpoints.hasSeen('in', 'id-5'),
    ]).toEqual([true, true, false]);
  });

  expect((await repartition(t.in, '--to', '2', '--key-field', 'key', '--yes')).code).toBe(0);
  await expect(t.start(stage, { source: exact(3) })).rejects.toThrow(/has 2 partitions, not 3/);
  await send([3, 4], 2);
  isBroken = false;
  await run(stage, { source: exact(2) }, async (app) =>
    expect(await app.source().replayDeadLetters()).toEqual({ replayed: 1, failed: [] }),
  );
  expect([await counts(23), await t.client.depth(t.dead)]).toEqual([countsOf(range(23)), 0]);
});

test('moves a state that two queues share, with a message that waits for a retry', async () => {
  const [other, name] = [t.name('other'), t.name('shared')];
  let isDown = true;
  const options = { key, state: { name, initial: 0 }, retry: { attempts: 1, delayed: [3000] } };
  const stages = [
    handler(count, options),
    handler(
      (value, ctx) =>
        isDown && value.n === 8
          ? Promise.reject(new Error('down'))
          : { ...count(value, ctx), n: 100 + value.n },
      { ...options, source: 'other' },
    ),
  ];
  const sourcesOf = (partitions) => ({
    source: exact(partitions),
    sources: { other: { queue: other, ...exact(partitions) } },
  });
  await send(range(8), 2);
  await run(stages, sourcesOf(2), async (app) => {
    await app.drain();
    await send([8], 2, other);
    await until(async () => (await app.status('other')).deferred === 1);
  });
  await send(range(7, 9), 2, other);
  expect(
    (
      await repartition(
        t.in,
        other,
        '--state',
        `${name}s`,
        '--to',
        '4',
        '--key-field',
        'key',
        '--yes',
      )
    ).output,
  ).toMatch(/no state .* Check --state/);
  expect(
    (await repartition(t.in, '--state', name, '--to', '4', '--key-field', 'key', '--yes')).output,
  ).toMatch(/2 queues share the state/);
  expect(
    (await repartition(t.in, other, '--state', name, '--to', '4', '--key-field', 'key', '--yes'))
      .code,
  ).toBe(0);

  isDown = false;
  await send([1], 4);
  await t.start(stages, sourcesOf(4));
  expect(await counts(16)).toEqual(
    countsOf(range(16)).map(([n, seen]) => [n < 8 ? n : 100 + n, seen]),
  );
});

test('moves open windows, and opens none again that has closed', async () => {
  const window = {
    size: 1000,
    grace: 0,
    time: ({ n }) => Date.UTC(2026, 0) + 125 * n,
    initial: 0,
    add: (sum) => sum + 1,
  };
  const stage = handler(({ key, value }) => ({ key, value }), { key, window });
  await send(range(16));
  await run(stage, { source: exact() });
  expect(await t.client.values(t.out, 8)).toHaveLength(8);
  expect((await repartition(t.in, '--to', '2', '--yes')).code).toBe(0);
  await t.client.publish(`${t.in}.${crc32('k0') % 2}`, [[valueOf(0), { correlationId: 'late' }]]);
  await send(range(8, 16), 2);
  await run(stage, { source: exact(2) });
  expect((await t.client.values(t.out, 8)).map(({ key, value }) => key + value).sort()).toEqual(
    range(8).map((n) => `k${n}1`),
  );
  expect((await t.letters(1)).map(({ dead }) => dead.reason)).toEqual(['late']);
});

test('a retry that waits in the broker for a queue that is gone still comes back', async () => {
  const stage = handler(
    (value, { attempt }) => (attempt === 1 ? Promise.reject(new Error('down')) : value),
    { retry: { attempts: 1, delayed: [2000] } },
  );
  await send([0]);
  await run(stage, { source: exact() }, (app) =>
    until(async () => (await app.status()).deferred === 1),
  );
  expect((await repartition(t.in, '--to', '2', '--yes')).code).toBe(0);
  await t.start(stage, { source: exact(2) });
  expect(await t.numbers(1)).toEqual([0]);
});

test('a message that waited through the move and then failed can be replayed', async () => {
  let isDown = true;
  const stage = handler((value) => (isDown ? Promise.reject(new Error('down')) : value), {
    key,
    retry: { attempts: 1, delayed: [2000] },
  });
  await send([0]);
  await run(stage, { source: exact() }, (app) =>
    until(async () => (await app.status()).deferred === 1),
  );
  await repartition(t.in, '--to', '2', '--yes');
  const app = await t.start(stage, { source: exact(2) });
  await app.deadLetters();
  isDown = false;
  await app.source().replayDeadLetters();
  expect(await t.numbers(1)).toEqual([0]);
});

test('leaves the dead letters of another source alone, and must be told where they are', async () => {
  const [other, letters] = [t.name('other'), t.name('letters')];
  const fail = () => Promise.reject(new NonRetryableError('no'));
  const deadLetter = { queue: letters };
  await send([0]);
  await send([1], undefined, other);
  await run([handler(fail), handler(fail, { source: 'other' })], {
    source: { ...exact(), deadLetter },
    sources: { other: { queue: other, deadLetter } },
  });
  const flags = ['--to', '1', '--key-field', 'key', '--yes'];
  expect((await repartition(t.in, ...flags)).output).toMatch(/Pass --dead-letter-queue/);
  await repartition(t.in, ...flags, '--dead-letter-queue', letters);
  expect(
    (await t.client.take(letters, 2))
      .map(({ properties }) => properties.headers['rmq-stream-dead-queue'])
      .sort(),
  ).toEqual([`${t.in}.0`, other]);
});

test('IDs from before a move follow their source into a named state', async () => {
  await send(range(8));
  await run(handler(count, keyed), { source: exact() });
  await repartition(t.in, '--to', '2', '--yes');
  await send(range(9), 2);
  await run(handler(count, { key, state: { name: t.name('named'), initial: 0 } }), {
    source: exact(2),
  });
  expect(await counts(9)).toEqual(countsOf(range(9)));
});
