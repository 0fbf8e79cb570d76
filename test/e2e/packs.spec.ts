import { gzipSync } from 'node:zlib';
import { gate, handler, numbered, range, useBroker } from '../support/app.js';

const t = useBroker();
const echo = handler((value) => value);

/** Runs a stage that packs `count` messages into the source queue, and stops it. */
async function packInto(count, guarantee = 'exactly-once') {
  const raw = t.name('raw');
  await t.client.declare(raw);
  await t.client.publish(raw, numbered(count));
  const app = await t.start(
    handler((value) => ({ ...value, pad: 'x'.repeat(200) })),
    {
      source: { queue: raw, guarantee },
      sink: { queue: t.in, pack: true, properties: ({ n }) => ({ type: `type-${n}` }) },
    },
  );
  await app.drain();
  await app.close();
}

test.each(['exactly-once', 'at-least-once'])(
  'carry many records in few bounded messages, under %s',
  async (guarantee) => {
    await packInto(5000, guarantee);
    const packs = await t.client.take(t.in, 1);
    expect(packs.length).toBeLessThan(500);
    expect(Math.max(...packs.map(({ content }) => content.length))).toBeLessThan(128 * 1024);

    await t.feed([...packs, ...packs].map(({ content, properties }) => [content, properties]));
    const app = await t.start(
      handler(({ n }, ctx) => ({ n, type: ctx.properties.type, id: ctx.id })),
      { source: { guarantee: 'exactly-once' } },
    );
    await app.drain();
    const out = await t.client.values(t.out, 5000);
    expect(out.map(({ n, type }) => [n, type])).toEqual(range(5000).map((n) => [n, `type-${n}`]));
    expect(new Set(out.map(({ id }) => id)).size).toBe(5000);
  },
);

test('a failing record is retried and dead-lettered alone, and can be replayed', async () => {
  let broken = true;
  await packInto(50);
  const app = await t.start(
    handler((value) => (broken && value.n === 40 ? Promise.reject(new Error('no')) : value), {
      retry: { delay: 1 },
    }),
    { source: { guarantee: 'exactly-once' } },
  );
  await app.drain();
  expect(await app.deadLetters()).toMatchObject([{ attempts: 3, properties: { type: 'type-40' } }]);
  broken = false;
  await app.source().replayDeadLetters();
  expect(await t.numbers(50)).toEqual([...range(40), ...range(9, 41), 40]);
});

test('a pack that stops in the middle goes on with the records that have no result', async () => {
  const held = gate();
  const slow = handler(async (value) => (value.n % 10 === 3 && (await held.opened), value), {
    concurrency: 8,
  });
  const source = { guarantee: 'exactly-once' };
  await packInto(50);
  const first = await t.start(slow, { source, shutdown: { timeout: 0 } });
  expect(await t.numbers(45)).toHaveLength(45);
  await first.close();
  held.open();
  await (await t.start(slow, { source })).drain();
  expect((await t.numbers(5)).sort((a, b) => a - b)).toEqual([3, 13, 23, 33, 43]);
});

test("a record's ID can be asked about and forgotten by itself", async () => {
  await packInto(3);
  const packs = (await t.client.take(t.in, 1)).map(({ content, properties }) => [
    content,
    properties,
  ]);
  const app = await t.start(
    handler(({ n }, { id }) => ({ n, id })),
    { source: { guarantee: 'exactly-once' } },
  );
  await t.feed(packs);
  const { id } = (await t.client.values(t.out, 3))[1];
  expect([
    await app.checkpoints.hasSeen('in', id),
    await app.checkpoints.forget('in', id),
    await app.checkpoints.hasSeen('in', id),
  ]).toEqual([true, true, false]);
  await t.feed(packs);
  await app.drain();
  expect(await t.numbers(1)).toEqual([1]);
});

test('the copy of a pack waits for records that are being retried, and leaves them their slots', async () => {
  await packInto(4);
  const packs = (await t.client.take(t.in, 1)).map(({ content, properties }) => [
    content,
    properties,
  ]);
  await t.feed([...packs, ...packs]);
  const flaky = handler(
    (value, { attempt }) => (attempt === 1 ? Promise.reject(new Error('no')) : value),
    { concurrency: 2 },
  );
  await t.start(flaky, { source: { guarantee: 'exactly-once' } });
  expect((await t.numbers(4)).sort()).toEqual(range(4));
});

test('a record that is given a correlation ID still gets a message ID', async () => {
  await t.feed(numbered(2));
  const sink = { pack: true, properties: { correlationId: 'shared' } };
  await t.start(echo, { source: { guarantee: 'exactly-once' }, sink });
  const last = t.name('last');
  await t.start(echo, {
    source: { queue: t.out, guarantee: 'exactly-once', dedup: { id: 'messageId' } },
    sink: { queue: last },
  });
  expect(await t.numbers(2, last)).toEqual([0, 1]);
});

test('a pack that is damaged, or of a newer format, is a dead letter with its bytes', async () => {
  await packInto(1);
  const [{ content, properties }] = await t.client.take(t.in, 1);
  const damaged = Buffer.from(String.fromCharCode(...content).replace('xxx', 'xyx'), 'latin1');
  await t.feed([
    [damaged, properties],
    [content, { ...properties, headers: { 'rmq-stream-pack': 3 } }],
  ]);
  await t.start(echo);
  const letters = await t.letters(2);
  expect(letters.map(({ dead }) => dead.error)).toEqual([
    expect.stringMatching(/checksum/),
    expect.stringMatching(/format version 3/),
  ]);
  expect(letters[0].content.equals(damaged)).toBe(true);
});

test('a Spring AMQP batch gives a record for each body, compressed or not', async () => {
  const batch = (...numbers) =>
    Buffer.concat(numbers.map((n) => Buffer.from(`\0\0\0\x07{"n":${n}}`)));
  const headers = { springBatchFormat: 'lengthHeader4' };
  await t.feed([
    [batch(0, 0, 1), { headers, correlationId: 'a' }],
    [batch(0, 0, 1), { headers, correlationId: 'a' }],
    [gzipSync(batch(2, 3)), { headers, correlationId: 'b', contentEncoding: 'gzip:UTF-8' }],
    [batch(4, 5).subarray(0, -1), { headers, correlationId: 'c' }],
    [Buffer.alloc(4 * 100_001), { headers, correlationId: 'd' }],
  ]);
  await (await t.start(echo, { source: { guarantee: 'exactly-once' } })).drain();
  expect(await t.numbers(5)).toEqual([0, 0, 1, 2, 3]);
  expect((await t.letters(2)).map(({ dead }) => dead.error)).toEqual([
    expect.stringMatching(/middle of a record/),
    expect.stringMatching(/more than 100000 records/),
  ]);
});
