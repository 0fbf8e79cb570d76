import { setTimeout as sleep } from 'node:timers/promises';
import { gate, handler, numbered, range, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const exact = { source: { guarantee: 'exactly-once' } };
const key = ({ n }) => `${n % 5}`;

test('messages of one key run one at a time and in order, through retries, while keys overlap', async () => {
  const running = new Set();
  let [overlaps, widest] = [0, 0];
  const work = async (value, ctx) => {
    if (running.has(ctx.key)) overlaps++;
    widest = Math.max(widest, running.add(ctx.key).size);
    await sleep(value.n % 3);
    running.delete(ctx.key);
    if (value.n % 7 === 0 && ctx.attempt === 1) throw new Error('once');
    return value;
  };
  await t.feed(numbered(200));
  await t.start(handler(work, { key, concurrency: 4, retry: { delay: 5 } }), exact);
  const out = await t.numbers(200);
  for (const rest of range(5))
    expect(out.filter((n) => n % 5 === rest)).toEqual(range(40).map((n) => n * 5 + rest));
  expect([overlaps, widest]).toEqual([0, 4]);
});

test.each(['classic', 'quorum'])(
  'a slow key on a %s queue holds up neither other keys nor their acknowledgements',
  async (type) => {
    await t.feed(numbered(3000), type);
    const stuck = handler((value) => (value.n === 0 ? gate().opened : value), {
      key: ({ n }) => (n % 50 === 0 || n < 30 ? 'slow' : `${n}`),
      concurrency: 4,
    });
    const app = await t.start(stuck, { ...exact, shutdown: { timeout: 0 } });
    await t.numbers(3000 - 89);
    await until(async () => (await app.status()).inFlight === 89);
    expect(await t.leftAfter(app)).toBe(89);
  },
);

describe('batches', () => {
  test('fill from a backlog with the default prefetch, and go out short after maxWait', async () => {
    const sizes = [];
    await t.feed(numbered(5010));
    await t.start(
      handler((values) => (sizes.push(values.length), values), {
        batch: { size: 2500, maxWait: 2500 },
      }),
    );
    expect(await t.numbers(5010)).toEqual(range(5010));
    expect(sizes).toEqual([2500, 2500, 10]);
  });

  test('give the same output IDs wherever they are cut', async () => {
    const runs = [];
    for (const size of [3, 10]) {
      await t.feed(numbered(10));
      const app = await t.start(
        handler(
          (values, contexts) => (contexts.forEach((ctx) => ctx.emit('out', 'side')), values),
          { batch: { size } },
        ),
      );
      runs.push((await t.client.take(t.out, 20)).map(({ properties }) => properties.messageId));
      await app.close();
    }
    expect(runs[0]).toEqual(runs[1]);
    expect(new Set(runs[0]).size).toBe(20);
  });

  test.each([
    [
      'returns its error',
      (values) => values.map((value) => (value.n === 13 ? new Error('guilty') : value)),
    ],
    [
      'makes the whole call throw',
      async (values) =>
        values.some(({ n }) => n === 13) ? Promise.reject(new Error('guilty')) : values,
    ],
  ])('lose only the item that %s', async (_, handle) => {
    await t.feed([...numbered(20), [Buffer.from('{'), { correlationId: 'bad' }], ...numbered(40)]);
    const app = await t.start(handler(handle, { batch: { size: 32 }, retry: { delay: 1 } }), exact);
    await app.drain();
    expect(await t.numbers(39)).toEqual(range(40).filter((n) => n !== 13));
    expect((await t.letters(2)).map(({ dead }) => [dead.reason, dead.attempts])).toEqual([
      ['handler-failed', 3],
      ['undecodable', 1],
    ]);
  });
});
