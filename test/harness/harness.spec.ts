import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { CheckpointService, getSourceToken } from 'nestjs-rmq-stream';
import { gate, handler } from '../support/app.js';
import { START, startHarness } from '../support/harness.js';

import { until } from '../support/wait.js';

const [SECOND, MINUTE, DAY] = [1000, 60_000, 86_400_000];
const echo = handler((value) => value);
const key = () => 'key';
let streams;
afterEach(() => streams.close());
const source = () => streams.module.get(getSourceToken('in'));

test('stands in for queues and exchanges that the app expects to find', async () => {
  streams = await startHarness(echo, {
    source: { declare: false, codec: 'nest', bindings: [{ exchange: 'theirs' }] },
    sink: { exchange: 'events', routingKey: 'created', guarantee: 'exactly-once', pack: true },
  });
  streams.send('in', { big: 2n ** 64n }, { pattern: 'any' });
  streams.send('in', Buffer.from('{'));
  await streams.settled();
  expect(streams.outputs('out')).toEqual([{ big: 2n ** 64n }]);
  expect(streams.messages('out')[0].envelope).toMatchObject({
    exchange: 'events',
    routingKey: 'created',
  });
  expect(await streams.deadLetters('in')).toMatchObject([{ reason: 'undecodable' }]);
});

test('settled() says why it does not', async () => {
  streams = await startHarness(
    handler(() => Promise.reject(new Error('down')), {
      retry: { attempts: Infinity, delay: MINUTE },
    }),
  );
  streams.send('in', 1);
  await expect(streams.settled(300)).rejects.toThrow('holds the line: down');
});

test('a handler times out when the clock is moved', async () => {
  streams = await startHarness(handler(() => gate().opened, { retry: { attempts: 1 } }));
  streams.send('in', 1);
  await streams.advance(MINUTE);
  expect(await streams.deadLetters('in')).toMatchObject([{ reason: 'timeout' }]);
});

test('records the committed writes of an app with a PostgresStore, and connects to none', async () => {
  const writing = handler((n, ctx) =>
    ctx.onCommit((tx) => (n === 2 ? Promise.reject(new Error('no')) : tx.query('INSERT', [n]))),
  );
  streams = await startHarness(writing, {
    checkpoint: { store: new PostgresStore({ connectionString: 'postgres://127.0.0.1:1' }) },
  });
  for (const n of [1, 2, 3]) streams.send('in', n);
  await streams.settled();
  expect(streams.queries.map(({ values }) => values[0])).toEqual([1, 3]);
});

test('retention counts time spent consuming, and no downtime or pause', async () => {
  streams = await startHarness(echo);
  const repeat = async () => (
    streams.send('in', 1, { correlationId: 'a' }),
    await streams.settled(),
    streams.outputs('out').length
  );
  await repeat();
  await streams.advance(DAY - MINUTE);
  await streams.restart({ downtime: 7 * DAY });
  source().pause();
  await streams.advance(7 * DAY);
  source().resume();
  await streams.advance(SECOND);
  expect(await repeat()).toBe(1);
  await streams.advance(2 * MINUTE);
  expect(await repeat()).toBe(2);
});

test('state is dropped a TTL after its last change', async () => {
  streams = await startHarness(
    handler((change, ctx) => (change && ctx.state.set(ctx.state.get() + 1), ctx.state.get()), {
      key,
      state: { initial: 0, ttl: MINUTE },
    }),
  );
  for (const change of [true, true, false, false]) {
    streams.send('in', change);
    await streams.advance(40 * SECOND);
  }
  expect(streams.outputs('out')).toEqual([1, 2, 2, 0]);
});

test('a poison message whose ID is in its body gives one letter, under that ID', async () => {
  let running;
  const stage = handler(({ n }) => (n === 1 ? ((running = true), gate().opened) : n));
  streams = await startHarness(stage, { source: { dedup: { id: ({ n }) => n } } });
  for (const n of [0, 1, 2]) streams.send('in', { n });
  for (let starts = 1; ; starts++) {
    await until(() => running || streams.outputs('out').length === 2);
    if (!running) break;
    expect(starts).toBeLessThan(10);
    await streams.crash();
    running = false;
    await streams.restart();
  }
  await streams.settled();
  expect(await streams.deadLetters('in')).toMatchObject([{ reason: 'crash-loop', deaths: 1 }]);
  expect(await streams.module.get(CheckpointService).hasSeen('in', '1')).toBe(true);
});

test('a timer that fails becomes a dead letter, whose replay fires it again', async () => {
  let broken = true;
  const fire = (timer) => (broken ? Promise.reject(new Error('no')) : timer);
  streams = await startHarness(
    handler(
      (_, ctx) => ctx.timers.set('once', ctx.now() + SECOND),
      { key, onTimer: 'fire' },
      { fire },
    ),
  );
  streams.send('in', 1);
  await streams.advance(MINUTE);
  expect(await streams.deadLetters('in')).toMatchObject([{ kind: 'firing', attempts: 3 }]);
  broken = false;
  await source().replayDeadLetters();
  await streams.advance(MINUTE);
  expect(streams.outputs('out')).toEqual([{ key: 'key', name: 'once', at: START + SECOND }]);
});

describe('after a rejected commit', () => {
  const checkpoint = () => ({
    store: new PostgresStore({ connectionString: 'postgres://127.0.0.1:1' }),
  });
  const failing = () => Promise.reject(new Error('no'));

  test('the stream ends only when all before its marker is done', async () => {
    const flaky = handler((n, ctx) => (n === 2 && ctx.attempt === 1 && ctx.onCommit(failing), n));
    streams = await startHarness(flaky, {
      source: { endOfStream: (n) => n === 'end', prefetch: 10 },
      checkpoint: checkpoint(),
    });
    for (const n of [1, 2, 3, 'end']) streams.send('in', n);
    await source().ended;
    expect(streams.outputs('out')).toEqual([1, 2, 3]);
  });

  test('nothing behind the marker is handled when an earlier write fails once', async () => {
    const seen = [];
    const flaky = handler(
      async (n, ctx) => (seen.push(n), n === 1 && ctx.attempt === 1 && ctx.onCommit(failing), n),
      { concurrency: 4 },
    );
    streams = await startHarness(flaky, {
      source: { endOfStream: (n) => n === 'end', prefetch: 10 },
      checkpoint: checkpoint(),
    });
    for (const n of [1, 2, 'end', 3, 4]) streams.send('in', n);
    await source().ended;
    expect([seen.toSorted(), streams.outputs('out').toSorted()]).toEqual([
      [1, 1, 2],
      [1, 2],
    ]);
  });

  test('a running neighbour does not run again', async () => {
    const [held, attempts] = [gate(), []];
    const work = (n, ctx) =>
      n === 1 ? ctx.onCommit(failing) : (attempts.push(ctx.attempt), held.opened);
    streams = await startHarness(handler(work, { concurrency: 2 }), { checkpoint: checkpoint() });
    await streams.settled();
    for (const n of [1, 2]) streams.send('in', n);
    await until(async () => (await source().status()).deadLetters === 1);
    held.open();
    expect(attempts).toEqual([1]);
  });

  test('two timers whose writes fail both run out of attempts', async () => {
    const options = { key: String, onTimer: 'fire', concurrency: 4 };
    const timed = handler((_, ctx) => ctx.timers.set('soon', ctx.now() + 1), options, {
      fire: (_, ctx) => ctx.onCommit(failing),
    });
    streams = await startHarness(timed, { checkpoint: checkpoint() });
    for (const n of [1, 2]) streams.send('in', n);
    await streams.advance(1);
    expect(await streams.deadLetters('in')).toMatchObject([{ attempts: 3 }, { attempts: 3 }]);
  });

  test('onCommit is refused under at-least-once, even with a store', async () => {
    const writing = handler((_, ctx) => ctx.onCommit(() => {}), { key, state: {} });
    streams = await startHarness(writing, {
      source: { guarantee: 'at-least-once' },
      checkpoint: checkpoint(),
    });
    streams.send('in', 1);
    await streams.settled();
    expect(await streams.deadLetters('in')).toMatchObject([
      { error: expect.stringContaining("guarantee to 'exactly-once'") },
    ]);
  });
});

describe('windows', () => {
  const counting = (window) =>
    handler(({ start, value }) => [(start - START) / SECOND, value], {
      window: { size: 10 * SECOND, initial: 0, add: (count) => count + 1, ...window },
    });
  const byEventTime = counting({
    time: (seconds) => START + seconds * SECOND,
    grace: 2 * SECOND,
    idle: SECOND,
  });

  test('by processing time close on the clock, or after a restart', async () => {
    streams = await startHarness(counting({}));
    for (const wait of [0, 9, 1, 0]) {
      await streams.advance(wait * SECOND);
      streams.send('in', 1);
    }
    await streams.settled();
    expect(streams.outputs('out')).toEqual([[0, 2]]);
    await streams.restart({ downtime: DAY });
    await streams.settled();
    expect(streams.outputs('out')).toEqual([
      [0, 2],
      [10, 2],
    ]);
  });

  test('by event time are not closed by downtime or a pause, and with window.idle are by a quiet queue', async () => {
    streams = await startHarness(byEventTime);
    streams.send('in', 0);
    await streams.settled();
    await streams.crash();
    await streams.restart({ downtime: DAY });
    source().pause();
    await streams.advance(DAY);
    streams.send('in', 1);
    source().resume();
    await streams.advance(10 * SECOND);
    expect(streams.outputs('out')).toEqual([]);
    await streams.advance(SECOND);
    expect(streams.outputs('out')).toEqual([[0, 2]]);
  });

  test('are not closed by a timestamp from the future, and a late or unreadable one is a dead letter', async () => {
    streams = await startHarness(byEventTime);
    for (const seconds of [0, 1e9, 3000, 'soon', -20, 1]) streams.send('in', seconds);
    await streams.advance(MINUTE);
    expect(streams.outputs('out')).toEqual([[0, 2]]);
    expect(
      (await streams.deadLetters('in')).map(({ reason, error }) => `${reason}: ${error}`),
    ).toEqual([
      expect.stringMatching(/^invalid: .*maxAhead/),
      expect.stringMatching(/^invalid: window.time gave NaN, which is not a Date/),
      expect.stringMatching(/^late: /),
    ]);
  });
});
