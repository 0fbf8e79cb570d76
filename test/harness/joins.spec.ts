import fc from 'fast-check';
import { getSourceToken } from 'nestjs-rmq-stream';
import { handler, range } from '../support/app.js';
import { START, startHarness, turns } from '../support/harness.js';

let streams;
afterEach(() => streams?.close());
const exact = { guarantee: 'exactly-once' };
const two = (a = {}, b = a) => ({ sources: { a: { ...exact, ...a }, b: { ...exact, ...b } } });
const shared = { key: ({ id }) => id, state: { name: 'pairs', initial: {} } };

/** Gives each pair once both halves are there, and the lone half when its timer fires. */
const half = (side, more = {}) =>
  handler(
    ({ id, fails }, ctx) => {
      if (ctx.attempt <= fails) throw new Error('no');
      const seen = { ...ctx.state.get(), [side]: true };
      ctx.state.set(seen);
      ctx.timers.set('alone', ctx.now() + 1000);
      if (!seen.a || !seen.b) return;
      ctx.state.clear();
      ctx.timers.cancel('alone');
      return `${id} paired`;
    },
    { source: side, ...shared, ...(side === 'a' && { onTimer: 'alone' }), ...more },
    { alone: ({ key }, ctx) => (ctx.state.clear(), `${key} alone`) },
  );

test('a join equals its model, through repeats, failures and crashes', () => {
  const step = fc.record({
    side: fc.constantFrom('a', 'b'),
    id: fc.nat(9),
    fails: fc.constantFrom(0, 0, 1),
    then: fc.constantFrom('go on', 'go on', 'run', 'crash', 'restart'),
    turns: fc.nat(60),
  });
  const apps = fc.constantFrom(
    two(),
    two({ stream: { reader: 'r' }, dedup: {} }, { declare: { type: 'quorum' } }),
    two({ partitions: 2 }),
  );
  const handlers = fc.constantFrom(
    {},
    { concurrency: 3 },
    { retry: { attempts: 1, delayed: [10] } },
  );
  const property = fc.asyncProperty(
    fc.array(step, { maxLength: 25, size: 'max' }),
    apps,
    handlers,
    async (script, app, more) => {
      streams = await startHarness([half('a', more), half('b', more)], app);
      const sent = new Map();
      for (const { side, id, fails, then, turns: count } of script) {
        // Both sides use one ID, which must not make either a repeat of the other.
        if (!sent.has(side + id)) sent.set(side + id, { id, fails });
        streams.send(side, sent.get(side + id), { correlationId: `${id}`, key: `${id}` });
        if (then !== 'go on') await turns(count);
        if (then === 'crash') await streams.crash();
        if (then === 'crash' || then === 'restart') await streams.restart();
      }
      await streams.advance(2000);
      await streams.settled();
      const ids = [...new Set(script.map(({ id }) => id))];
      const expected = ids.map(
        (id) => `${id} ${sent.has(`a${id}`) && sent.has(`b${id}`) ? 'paired' : 'alone'}`,
      );
      expect(streams.outputs('out').sort()).toEqual(expected.sort());
      await streams.close();
    },
  );
  return fc.assert(property, {
    seed: Number(process.env.PROPERTY_SEED ?? 1),
    numRuns: 30,
    endOnFailure: true,
  });
});

test('timers wait for the backlog of every source', async () => {
  streams = await startHarness([half('a'), half('b')], two({}, { prefetch: 1 }));
  streams.send('a', { id: 0 });
  await streams.settled();
  await streams.close();
  for (const id of [...range(500, 1), 0]) streams.send('b', { id });
  await streams.restart({ downtime: 5000 });
  await streams.settled();
  expect(streams.outputs('out')).toEqual(['0 paired']);
});

test.each([
  [two({ partitions: 2 }, { partitions: 3 }), {}, /same partitions, not 2 and 3/],
  [two({}, { guarantee: 'at-least-once' }), {}, /same guarantee/],
  [
    two(),
    { state: { name: 'pairs', initial: { b: 0 } } },
    /same state.initial, not {} and { b: 0 }/,
  ],
  [two(), { onTimer: 'handle' }, /only one of its handlers can have "onTimer"/],
])('what cannot work is refused (%#)', (app, more, error) =>
  expect(startHarness([half('a'), half('b', more)], app)).rejects.toThrow(error),
);

describe('windows over two sources', () => {
  const counting = (source, more = {}) =>
    handler(({ start, value }) => [start - START, value], {
      source,
      sink: source === 'a' ? 'out' : undefined,
      state: { name: 'counts' },
      window: {
        size: 1000,
        grace: 0,
        time: (at) => START + at,
        initial: '',
        add: (seen) => seen + source,
        ...more,
      },
    });
  const send = (source, ...times) => (
    times.forEach((at) => streams.send(source, at)),
    streams.settled()
  );

  test('close by the slowest, through a restart', async () => {
    streams = await startHarness([counting('a'), counting('b')], two());
    await send('a', -9000, -5000);
    await streams.restart();
    await send('b', -8500);
    expect(streams.outputs('out')).toEqual([]);
    await send('b', -8000);
    expect(streams.outputs('out')).toEqual([[-9000, 'ab']]);
    expect((await streams.module.get(getSourceToken('b')).status()).watermark).toEqual(
      new Date(START - 8000),
    );
  });

  test('are not held back by a source that is idle', async () => {
    streams = await startHarness([counting('a'), counting('b', { idle: 1000 })], two());
    await send('a', -9000, -5000);
    await streams.advance(1000);
    expect(streams.outputs('out')).toEqual([[-9000, 'a']]);
  });
});

describe('a look-up', () => {
  const table = (source, work = () => {}) =>
    handler(async ({ id }, ctx) => (await work(ctx), ctx.state.set(`name ${id}`)), {
      source,
      key: ({ id }) => id,
      state: { name: source },
    });
  const enrich = handler(
    ({ id }, ctx) =>
      ctx.lookup('b', id).then(
        (name) => name ?? 'unknown',
        () => 'failed',
      ),
    { source: 'a' },
  );

  test.each([{}, { partitions: 3 }])(
    'waits after a start until the state has caught up (%j)',
    async (more) => {
      streams = await startHarness(
        [enrich, table('b', () => new Promise((resolve) => setTimeout(resolve, 12)))],
        two({}, more),
      );
      await streams.settled();
      await streams.close();
      for (const id of range(100)) streams.send('b', { id }, { key: `${id}` });
      for (const id of [99, 0, 100]) streams.send('a', { id });
      await streams.restart();
      await streams.settled(20_000);
      expect(streams.outputs('out')).toEqual(['name 99', 'name 0', 'unknown']);
    },
  );

  test('between two states that need each other does not wait for ever', async () => {
    streams = await startHarness(
      [table('a', (ctx) => ctx.lookup('b', 1)), table('b', (ctx) => ctx.lookup('a', 1))],
      two(),
    );
    for (const source of ['a', 'b']) streams.send(source, { id: 1 });
    await streams.settled();
    expect(await streams.module.get(getSourceToken('a')).getState('1')).toBe('name 1');
  });

  test('of an unknown state names the known ones', async () => {
    streams = await startHarness(
      [handler((_, ctx) => ctx.lookup('c', 1), { source: 'a' }), table('b')],
      two(),
    );
    streams.send('a', 1);
    await streams.settled();
    expect(await streams.deadLetters('a')).toMatchObject([
      { error: expect.stringContaining('no state "c" to look up. Known: "b"') },
    ]);
  });
});
