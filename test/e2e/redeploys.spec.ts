// A second version of an app meets what the first has stored.
import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { handler, numbered, useBroker } from '../support/app.js';
import { runAdvice } from '../support/cli.js';
import { until } from '../support/wait.js';

const t = useBroker();
const exact = (source = {}, more = {}) => ({
  source: { guarantee: 'exactly-once', ...source },
  ...more,
});
const echo = handler((value) => value);
const send = (...values) =>
  t.feed(values.map((value) => [value, { correlationId: crypto.randomUUID() }]));
const refusal = (stage, options = exact()) =>
  t.start(stage, options).then(
    () => 'it started',
    ({ message }) => message,
  );

async function run(stage, values, options = exact()) {
  await send(...values);
  const app = await t.start(stage, options);
  await app.drain();
  await app.close();
}

const windowed = (window = {}, more = {}) =>
  handler(({ start, end, value }) => [start, end, value], {
    window: {
      size: 60,
      time: (at) => at,
      grace: 0,
      initial: { count: 0 },
      add: (it) => ({ ...it, count: it.count + 1 }),
      ...window,
    },
    ...more,
  });
const stateful = (state = {}, more = {}) =>
  handler((_, ctx) => (ctx.state.get().count++, ctx.state.get()), {
    key: () => 'key',
    state: { initial: { count: 0 }, ...state },
    ...more,
  });

describe('with windows open', () => {
  beforeEach(() => run(windowed(), [10]));

  test.each([
    [{ size: 300 }, {}, /window.size was 60 and is now 300.*Set window.version to 1/],
    [{ slide: 30 }, {}, /window.slide was 60/],
    [{ size: undefined, calendar: 'day' }, {}, /window.size was 60 and is now not set/],
    [{ time: undefined, grace: undefined }, {}, /window.time was set/],
    [{}, { key: () => 'key' }, /key was not set/],
    [{ initial: { count: 0, sum: 0 } }, {}, /window.initial.sum is new/],
    [{}, { window: undefined }, /has open windows/],
  ])('%j %j is refused', async (window, more, error) => {
    expect(await refusal(windowed(window, more))).toMatch(error);
    await run(windowed(), [60]);
    expect(await t.client.values(t.out, 1)).toEqual([[0, 60, { count: 1 }]]);
  });

  test('grace, idle, late and maxAhead may change', async () => {
    await run(windowed({ grace: 5, idle: 60_000, late: 'out', maxAhead: 1 }), [20, 65]);
    expect(await t.client.values(t.out, 1)).toEqual([[0, 60, { count: 2 }]]);
  });

  test('a new version closes them with their old bounds, and migrates them', async () => {
    const migrate = (old, from) => ({ ...old, from });
    await run(windowed({ size: 300, version: 1, migrate }), [100, 300]);
    expect(await t.client.values(t.out, 2)).toEqual([
      [0, 60, { count: 1, from: 0 }],
      [0, 300, { count: 1 }],
    ]);
  });
});

describe('with state', () => {
  const second = {
    initial: { count: 0, sum: 0 },
    version: 2,
    migrate: (old, from) => ({ ...old, sum: 100 + from }),
  };
  beforeEach(() => run(stateful(), [1]).then(() => t.client.take(t.out, 1)));

  test.each([
    [
      { initial: { count: 0, sum: 0 } },
      /state.initial.sum is new.*state.version to 1.*state.migrate/,
    ],
    [{ initial: { count: '' } }, /state.initial.count is new or has another type/],
    [{ initial: { count: 0, sum: 0 }, version: 1 }, /do not have it. Give state.migrate$/],
  ])('%j is refused', async (state, error) =>
    expect(await refusal(stateful(state))).toMatch(error),
  );

  test('migrate runs once for each key, also for getState, and a rollback is refused', async () => {
    const app = await t.start(stateful(second), exact());
    expect(await app.source().getState('key')).toEqual({ count: 1, sum: 100 });
    await app.close();
    await run(stateful(second), [1]);
    await run(stateful({ ...second, migrate: () => ({}) }), [1]);
    expect(await t.client.values(t.out, 2)).toEqual([
      { count: 2, sum: 100 },
      { count: 3, sum: 100 },
    ]);
    expect(await refusal(stateful())).toMatch(
      /state.version is 0, and the store has values of version 2/,
    );
  });

  test('a migration that throws fails its message, and keeps the old value', async () => {
    await run(
      stateful({ ...second, migrate: (old) => old.no.such }, { retry: { attempts: 1 } }),
      [1],
    );
    expect((await t.letters(1))[0].dead.error).toMatch(
      /^state.migrate failed on a value of version 0: Cannot read/,
    );
    await run(stateful(second), [1]);
    expect(await t.client.values(t.out, 1)).toEqual([{ count: 2, sum: 100 }]);
  });

  test('a release that has stored no value of its version can be rolled back', async () => {
    await run(stateful(second), []);
    await run(stateful(), [1]);
    expect(await t.client.values(t.out, 1)).toEqual([{ count: 2 }]);
  });

  test.each([exact(), {}])(
    'a handler without it is refused until the advice is followed (%j)',
    async (options) => {
      const error = await refusal(echo, options);
      expect(error).toMatch(/has state, and no handler has "state"/);
      expect(await runAdvice(error)).toMatchObject({ code: 0 });
      await run(echo, [{ n: 1 }], options);
      await run(stateful(), [1]);
      expect(await t.client.values(t.out, 2)).toEqual([{ n: 1 }, { count: 2 }]);
    },
  );

  test('another dedup.id is refused', async () =>
    expect(await refusal(stateful(), exact({ dedup: { id: 'messageId' } }))).toMatch(
      /dedup.id was correlationId and is now messageId/,
    ));

  test('partitions are refused until the old store is given up', async () => {
    const error = await refusal(stateful(), exact({ partitions: 2 }));
    expect(error).toMatch(
      /now has 2 partitions, which would abandon the stored IDs, state and timers/,
    );
    expect(await runAdvice(error)).toMatchObject({ code: 0 });
    await run(stateful(), [], exact({ partitions: 2 }));
    expect(await refusal(stateful())).toMatch(/now has no partitions/);
  });
});

test('partitions are refused while the old queue has messages', async () => {
  await t.feed(numbered(1));
  expect(await refusal(echo, { source: { partitions: 2 } })).toMatch(
    /abandon the waiting messages/,
  );
});

test('onTimer cannot go while timers are set', async () => {
  const options = { key: () => 'key', state: { initial: 0 } };
  await run(
    handler(
      (_, ctx) => ctx.timers.set('due', 9e12),
      { ...options, onTimer: 'fire' },
      { fire() {} },
    ),
    [1],
  );
  expect(await refusal(handler(() => {}, options))).toMatch(
    /has timers, and no handler has "onTimer"/,
  );
});

test.each([60_000, undefined])(
  'a TTL that becomes %s holds for keys that are stored',
  async (ttl) => {
    // Long enough for the first app to stop before it drops the key.
    const firstTtlMs = 5000;
    await run(stateful({ ttl: firstTtlMs }), [1]);
    const storedBy = Date.now();
    await until(() => Date.now() > storedBy + firstTtlMs);
    await run(stateful({ ttl }), []);
    await run(stateful({ ttl }), [1]);
    expect(await t.client.values(t.out, 2)).toEqual([{ count: 1 }, { count: 2 }]);
  },
);

test('a replica with options that do not fit fails its start, while the old one still runs', async () => {
  const shared = () =>
    exact(
      {},
      {
        checkpoint: {
          store: new PostgresStore({ connectionString: process.env.TEST_POSTGRES_URL }),
        },
      },
    );
  await (await t.start(windowed(), shared())).drain();
  expect(await refusal(windowed({ size: 300 }), shared())).toMatch(/window.size was 60/);
});

test('outputs that were committed are delivered after the guarantee is lowered', async () => {
  const exchange = t.name('events');
  const sink = { exchange, declare: { type: 'fanout' }, guarantee: 'at-least-once' };
  await t.feed(numbered(1));
  const first = await t.start(echo, exact({}, { sink, shutdown: { timeout: 0 } }));
  await first.down(/no binding/);
  await first.close();
  await t.client.declare(t.out);
  await t.client.use((channel) => channel.bindQueue(t.out, exchange, ''));
  await t.start(
    handler(() => {}),
    { sink },
  );
  expect(await t.numbers(1)).toEqual([0]);
});

test('-0 and a leading U+FEFF come back from the store', async () => {
  const value = { zero: -0, text: `\ufeff${'x'.repeat(200)}` };
  const app = await t.start(
    handler((_, ctx) => ctx.state.set(value), { key: () => 'key', state: {} }),
    exact(),
  );
  await send(1);
  await app.drain();
  expect(await app.source().getState('key')).toEqual(value);
});
