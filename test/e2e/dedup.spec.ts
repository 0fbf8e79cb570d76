import { gate, handler, numbered, QUEUE_TYPES, range, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const echo = handler((value) => value);
const exact = (dedup = undefined, more = {}) => ({
  source: { guarantee: 'exactly-once', dedup, ...more },
});

test.each(QUEUE_TYPES)(
  'drops repeats on a %s queue, next to each other or after a restart',
  async (type) => {
    await t.feed(
      numbered(200).flatMap((message) => [message, message]),
      type,
    );
    const first = await t.start(echo, exact());
    await first.drain();
    expect(await first.status()).toMatchObject({ processed: 200, duplicates: 200 });
    await first.close();

    // Far more repeats than the prefetch, ahead of one new message.
    await t.feed(numbered(201));
    const second = await t.start(echo, exact(undefined, { prefetch: 10 }));
    await second.drain();
    expect(await t.numbers(201)).toEqual(range(201));
    expect(await t.leftAfter(second)).toBe(0);
  },
);

test('at-least-once handles a repeat again, under the same output ID, and opens no store', async () => {
  const store = { acquire: () => Promise.reject(new Error('opened')), close: async () => {} };
  await t.feed([...numbered(1), ...numbered(1), [{}], [{}]]);
  await t.start(echo, { checkpoint: { store } });
  const ids = (await t.client.take(t.out, 4)).map(({ properties }) => properties.correlationId);
  expect(ids[0]).toBe(ids[1]);
  expect(new Set(ids).size).toBe(3);
});

test('a repeat of work in flight is not acknowledged before the original is', async () => {
  const [started, held] = [gate(), gate()];
  let calls = 0;
  await t.feed([...numbered(1), ...numbered(2)]);
  const slow = handler(
    async (value) => (value.n === 0 && (calls++, started.open(), await held.opened), value),
    { concurrency: 5 },
  );
  const app = await t.start(slow, { ...exact(), shutdown: { timeout: 0 } });
  await started.opened;
  expect(await t.numbers(1)).toEqual([1]);
  expect(await t.leftAfter(app)).toBe(2);

  held.open();
  await (await t.start(slow, exact())).drain();
  expect(await t.numbers(1)).toEqual([0]);
  expect(calls).toBe(2);
});

describe('a known ID with other content', () => {
  const variants = [
    [{ n: 0 }, {}],
    [{ n: 1 }, {}],
    [{ n: 0 }, { type: 'other' }],
    [{ n: 0 }, {}],
  ];
  test.each([
    [undefined, [0], 2],
    ['drop', [0], 0],
    ['handle', [0, 1, 0], 0],
  ])('with onConflict %s', async (onConflict, outputs, letters) => {
    await t.feed(variants.map(([body, more]) => [body, { correlationId: 'request', ...more }]));
    await (await t.start(echo, exact({ onConflict }))).drain();
    expect(await t.numbers(outputs.length)).toEqual(outputs);
    expect((await t.letters(letters)).map(({ dead }) => dead.reason)).toEqual(
      range(letters).map(() => 'id-conflict'),
    );
  });

  test('runs when it is replayed', async () => {
    await t.feed(variants.slice(0, 2).map(([body]) => [body, { correlationId: 'request' }]));
    const app = await t.start(echo, exact());
    await app.deadLetters();
    await app.source().replayDeadLetters({ reason: 'id-conflict' });
    expect(await t.numbers(2)).toEqual([0, 1]);
  });
});

test.each([undefined, '', 'binary\ufffd'])(
  'the ID %j is a dead letter that names the ways out, and runs on replay',
  async (correlationId) => {
    await t.feed([[{ n: 0 }, { correlationId }]]);
    const app = await t.start(echo, exact());
    await app.drain();
    expect(await app.deadLetters()).toMatchObject([
      { reason: 'missing-id', error: expect.stringMatching(/dedup\.id.*at-least-once/) },
    ]);
    await app.source().replayDeadLetters();
    expect(await t.numbers(1)).toEqual([0]);
  },
);

test.each([
  ['messageId', (n) => [{ n }, { messageId: `m${n}`, correlationId: 'shared' }]],
  [(value) => value.n, (n) => [{ n }]],
  [(value) => `\0${'long'.repeat(5000)}${value.n}`, (n) => [{ n }]],
])('dedup.id can be %s', async (id, message) => {
  await t.feed([0, 1, 0].map(message));
  await (await t.start(echo, exact({ id }))).drain();
  expect(await t.numbers(2)).toEqual([0, 1]);
});

test('output IDs differ by sink and index, fit in 255 bytes, and let the next stage drop repeats', async () => {
  const middle = t.name('middle');
  const fan = handler((value, ctx) =>
    ['left', 'left', 'right'].forEach((sink) => ctx.emit(sink, value)),
  );
  const message = [{ n: 0 }, { correlationId: 'é'.repeat(127) }];
  await t.feed([message, message]);
  const app = await t.start([fan, handler((_, ctx) => ctx.id, { source: 'middle' })], {
    sources: { middle: { queue: middle, guarantee: 'exactly-once' } },
    sinks: { left: { queue: middle }, right: { queue: middle } },
  });
  await app.drain();
  const ids = await t.client.values(t.out, 3);
  expect(new Set(ids).size).toBe(3);
  expect(ids.every((id) => Buffer.byteLength(id) <= 255)).toBe(true);
  expect(await app.status('middle')).toMatchObject({ processed: 3, duplicates: 3 });
});

test('an ID is forgotten after the retention', async () => {
  const app = await t.start(echo, exact({ retention: 1000 }));
  await until(async () => {
    await t.feed(numbered(1));
    await app.drain();
    return (await app.status()).processed === 2;
  });
  expect((await app.status()).duplicates).toBeGreaterThan(0);
});
