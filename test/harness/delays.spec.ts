import { getSourceToken, RetryLaterError } from 'nestjs-rmq-stream';
import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { handler, range } from '../support/app.js';
import { START, startHarness } from '../support/harness.js';

const [SECOND, MINUTE, HOUR] = [1000, 60_000, 3_600_000];
let streams;
afterEach(() => streams.close());
const retry = { attempts: 2, delayed: [10 * SECOND, MINUTE] };
/** Fails until the attempt that the message names. */
const work = ({ n, until = 0 }, ctx) => {
  if (ctx.attempt < until) throw new Error('not yet');
  return [n, ctx.attempt, ctx.now() - START];
};
const send = (...values) =>
  values.forEach((it) => streams.send('in', it, { correlationId: `${it.n}` }));
const onPostgres = () => ({
  checkpoint: { store: new PostgresStore({ connectionString: 'postgres://127.0.0.1:1/none' }) },
});
const inBatches = (values, contexts) =>
  values.map((value, at) => {
    try {
      return work(value, contexts[at]);
    } catch (error) {
      return error;
    }
  });

test.each([
  ['exactly-once', {}, {}],
  ['at-least-once', {}, { source: { guarantee: 'at-least-once' } }],
  ['none', {}, { source: { guarantee: 'none' } }],
  ['a stream', {}, { source: { stream: {} } }],
  ['keys', { key: ({ n }) => n }, {}],
  ['keys on a stream', { key: ({ n }) => n }, { source: { stream: {} } }],
  ['batches', { batch: { size: 3 } }, {}],
  ['transactions', { transaction: true }, onPostgres()],
  ['keys in transactions', { transaction: true, key: ({ n }) => n }, onPostgres()],
])(
  'with %s, a message waits out each delay through a crash, and holds nothing up',
  async (_, options, app) => {
    streams = await startHarness(
      handler('batch' in options ? inBatches : work, { retry, ...options }),
      app,
    );
    send({ n: 0, until: 5 }, { n: 1, until: 3 }, { n: 2, until: 99 }, { n: 3 });
    await streams.advance(10 * SECOND - 1);
    expect(streams.outputs('out')).toEqual([[3, 1, 0]]);
    await streams.crash();
    await streams.restart();
    await streams.advance(HOUR);
    expect(streams.outputs('out')).toEqual([
      [3, 1, 0],
      [1, 3, 10 * SECOND],
      [0, 5, 70 * SECOND],
    ]);
    expect(await streams.deadLetters('in')).toMatchObject([
      { attempts: 6, properties: { correlationId: '2' } },
    ]);
  },
);

test.each([{}, { key: () => 'key' }])(
  "a producer's repeat is dropped during the wait and after it (%j)",
  async (options) => {
    let calls = 0;
    const counted = (value, ctx) => (calls++, work(value, ctx));
    streams = await startHarness(handler(counted, { retry, ...options }));
    for (const wait of [SECOND, HOUR, 0]) {
      send({ n: 0, until: 3 });
      await streams.advance(wait);
    }
    expect([streams.outputs('out'), calls]).toEqual([[[0, 3, 10 * SECOND]], 3]);
  },
);

test("a key's later messages and timers wait behind its delayed one, while other keys flow", async () => {
  const count = (value, ctx) => {
    ctx.state.set(ctx.state.get() + 1);
    if (value.n === 0) ctx.timers.set('report', START + SECOND);
    return [work(value, ctx)[0], ctx.state.get()];
  };
  const report = (_, ctx) => (work({ until: 3 }, ctx), ['report', ctx.state.get()]);
  const stage = handler(
    count,
    { retry, key: ({ n }) => `${n < 0}`, state: { initial: 0 }, onTimer: 'report' },
    { report },
  );
  streams = await startHarness(stage, { source: { prefetch: 5 } });
  send(
    { n: 0 },
    { n: 1, until: 3 },
    ...range(600, 2).map((n) => ({ n, until: n === 300 ? 3 : 0 })),
    { n: -1 },
  );
  await streams.settled();
  expect(streams.outputs('out')).toEqual([
    [0, 1],
    [-1, 1],
  ]);
  await streams.restart();
  await streams.advance(HOUR);
  expect(streams.outputs('out').slice(2)).toEqual([
    ...range(601, 1).map((n) => [n, n + 1]),
    ['report', 602],
  ]);
});

test.each([{}, { key: () => 'key' }])('an error can name its own wait (%j)', async (options) => {
  const polite = (value, ctx) => {
    if (ctx.attempt === 1) throw new RetryLaterError('busy', 45 * SECOND);
    return work(value, ctx);
  };
  streams = await startHarness(handler(polite, { retry, ...options }));
  send({ n: 0 });
  await streams.advance(HOUR);
  expect(streams.outputs('out')).toEqual([[0, 2, 45 * SECOND]]);
});

test.each([
  [3, SECOND],
  [2, HOUR],
])('a limit of %d in %d ms counts retries, and is used to the full', async (max, duration) => {
  const starts = [];
  const noting = (value, ctx) => (starts.push(ctx.now() - START), work(value, ctx));
  streams = await startHarness(handler(noting, { rateLimit: { max, duration }, concurrency: 4 }));
  send(...range(4).map((n) => ({ n, until: n % 2 ? 0 : 2 })));
  await streams.advance(10 * duration);
  expect(streams.outputs('out')).toHaveLength(4);
  expect(starts.slice(0, 6)).toEqual(range(6).map((index) => Math.floor(index / max) * duration));
});

test('a letter can be discarded, or replayed with a new body', async () => {
  streams = await startHarness(handler(work));
  const source = streams.module.get(getSourceToken('in'));
  send({ n: 0, until: 9 }, { n: 1, until: 9 });
  await streams.settled();
  await expect(source.discardDeadLetters({})).rejects.toThrow(
    /needs "id", "reason", "where" or "all"/,
  );
  await expect(source.replayDeadLetters({ value: 1 })).rejects.toThrow(/needs the "id"/);
  expect(await source.discardDeadLetters({ id: '0' })).toBe(1);
  await source.replayDeadLetters({ id: '1', value: { n: 7 } });
  await streams.settled();
  expect([streams.outputs('out'), await streams.deadLetters('in')]).toEqual([[[7, 1, 0]], []]);
});
