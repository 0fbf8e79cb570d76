import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { gate, handler, numbered, range, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const withIds = (values) => values.map((value) => [value, { correlationId: crypto.randomUUID() }]);
const saga = () =>
  handler(
    ({ at }, ctx) => {
      if (at) ctx.timers.set('unpaid', at);
      else ctx.timers.cancel('unpaid');
    },
    { key: ({ id }) => `${id}`, onTimer: 'unpaid' },
    { unpaid: ({ key }) => ({ n: Number(key) }) },
  );

test.each([
  ['classic', {}],
  ['quorum', {}],
  ['stream', { stream: {} }],
  ['quorum', { partitions: 1 }],
])(
  'on a %s queue %j, timers fire after the messages that were queued in time',
  async (type, more) => {
    const options = { source: { guarantee: 'exactly-once', declare: { type }, ...more } };
    const queue = 'partitions' in more ? t.name('in.0') : t.in;
    const first = await t.start(saga(), options);
    const at = Date.now() + 2500;
    await t.client.publish(queue, withIds(range(201).map((id) => ({ id, at }))));
    await until(async () => (await first.status()).processed === 201);
    await first.close();
    await t.client.publish(
      queue,
      withIds([...range(3000, 1000), ...range(200)].map((id) => ({ id }))),
    );
    await until(() => Date.now() > at);

    const second = await t.start(saga(), options);
    await until(async () => (await second.status()).processed === 3200);
    await second.drain();
    expect(await t.numbers(1)).toEqual([200]);
  },
);

test('under a backlog that never ends, a timer is late by that backlog and no more', async () => {
  let handled = 0;
  // Each message queues another, so 300 are always waiting.
  const stage = handler(
    ({ n }, ctx) => {
      if (n === 0 && handled === 0) ctx.timers.set('due', ctx.now());
      handled++;
      ctx.emit('again', { n: n + 1 }, { correlationId: crypto.randomUUID() });
    },
    { key: () => 'key', onTimer: 'due' },
    { due: () => ({ n: handled }) },
  );
  await t.feed(numbered(300));
  await t.start(stage, {
    source: { guarantee: 'exactly-once', prefetch: 10 },
    sinks: { again: { queue: t.in, guarantee: 'at-least-once' } },
  });
  const [firedAfter] = await t.numbers(1);
  expect(firedAfter).toBeGreaterThanOrEqual(290);
  expect(firedAfter).toBeLessThan(600);
});

test('three replicas keep an ID for as long as one does', async () => {
  const options = () => ({
    source: { guarantee: 'exactly-once', dedup: { retention: 8000 } },
    checkpoint: { store: new PostgresStore({ connectionString: process.env.TEST_POSTGRES_URL }) },
  });
  const apps = [];
  for (let replica = 0; replica < 3; replica++)
    apps.push(
      await t.start(
        handler((value) => value),
        options(),
      ),
    );
  await t.feed(numbered(1));
  const sentAt = Date.now();
  let next = 1;
  await until(async () => (await t.feed(numbered(3, (next += 3))), Date.now() - sentAt > 6000));
  expect(await apps[0].checkpoints.hasSeen('in', 'id-0')).toBe(true);
  await until(async () => !(await apps[0].checkpoints.hasSeen('in', 'id-0')));
});

test("from: 'last' keeps its start through a stop before the first commit", async () => {
  await t.feed(numbered(1), 'stream');
  await t.feed(numbered(1, 1));
  const options = {
    source: { guarantee: 'exactly-once', stream: { from: 'last' } },
    shutdown: { timeout: 0 },
  };
  const reached = gate();
  const first = await t.start(
    handler(() => (reached.open(), new Promise(() => {}))),
    options,
  );
  await reached.opened;
  await first.close();
  for (const n of [2, 3]) await t.feed(numbered(1, n));
  await t.start(
    handler((value) => value),
    options,
  );
  expect(await t.numbers(3)).toEqual([1, 2, 3]);
});
