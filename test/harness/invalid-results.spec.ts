// Outputs, keys and state that the library rejects before they reach a broker or a store.
import { handler, range } from '../support/app.js';
import { startHarness } from '../support/harness.js';

const KEYED = { key: () => 'key', state: { initial: 0 } };

/** Sends `{ n }` for each of `numbers`, and returns the outputs and dead letters once the app is idle. */
async function runMessages(stage, numbers) {
  const harness = await startHarness(stage);
  try {
    for (const n of numbers) {
      harness.send('in', { n });
    }
    await harness.settled(60_000);
    return { outputs: harness.outputs('out'), deadLetters: await harness.deadLetters('in') };
  } finally {
    await harness.close();
  }
}

const createNestedObject = (depth) => range(depth).reduce((inner) => ({ inner }), {});

test.each([
  ['an unknown sink', (ctx) => ctx.emit('nope', 1), /no sink "nope". Known: "out"/],
  ['NaN', (ctx) => ctx.emit('out', { total: NaN }), /it holds NaN/],
  ['a Map', (ctx) => ctx.emit('out', { m: new Map([[1, 2]]) }), /it holds a Map/],
  [
    'too long an ID',
    (ctx) => ctx.emit('out', 1, { messageId: 'é'.repeat(128) }),
    /at most 255 bytes/,
  ],
  [
    'too large headers',
    (ctx) => ctx.emit('out', 1, { headers: { a: 'x'.repeat(60_000) } }),
    /over the limit of 60000/,
  ],
  [
    'too deep headers',
    (ctx) => ctx.emit('out', 1, { headers: createNestedObject(101) }),
    /more than 100 deep/,
  ],
  [
    'an infinite header',
    (ctx) => ctx.emit('out', 1, { headers: { a: Infinity } }),
    /AMQP cannot carry/,
  ],
  [
    'a false encoding',
    (ctx) => ctx.emit('out', 1, { contentEncoding: 'gzip' }),
    /writes plain UTF-8/,
  ],
  [
    'an expiration on a staged sink',
    (ctx) => ctx.emit('out', 1, { expiration: '5' }),
    /cannot carry expiration/,
  ],
  [
    'endless outputs',
    function* () {
      for (;;) yield 1;
    },
    /can give 100000 outputs/,
  ],
  [
    'state that it has not declared',
    (ctx) => ctx.state.get(),
    /needs the handler options "key" and "state"/,
  ],
])('a handler that uses %s fails its own message at once', async (_, act, error) => {
  const stage = handler((value, ctx) => (value.n === 0 ? act(ctx) : value));
  expect(await runMessages(stage, [0, 1])).toMatchObject({
    outputs: [{ n: 1 }],
    deadLetters: [{ attempts: 1, error: expect.stringMatching(error) }],
  });
});

test.each([
  [() => undefined, /gave no string/],
  [() => 'k'.repeat(1025), /over 1024 bytes/],
  [(value) => value.no.such, /Cannot read/],
])('a key that fails (%s) is a dead letter', async (key, error) => {
  const { deadLetters } = await runMessages(
    handler((value) => value, { key }),
    [0],
  );
  expect(deadLetters).toMatchObject([{ reason: 'invalid', error: expect.stringMatching(error) }]);
});

test('a batch result with another length than the batch is a dead letter', async () => {
  const { deadLetters } = await runMessages(
    handler(() => [1, 2], { batch: { size: 1 } }),
    [0],
  );
  expect(deadLetters).toMatchObject([{ error: expect.stringMatching(/one entry for each/) }]);
});

const circular: any = {};
circular.self = circular;

test.each([
  [{ list: [() => {}] }, /state\.list\.0 is a function/],
  [{ at: new (class Money {})() }, /state\.at is an instance of Money/],
  [circular, /is circular, or nested more than 100 deep/],
  [JSON.parse('{"__proto__":1}'), /the key "__proto__"/],
  ['x'.repeat(17 * 1024 * 1024), /over 16 MiB/],
])('a value that cannot be stored fails its message (%#)', async (value, error) => {
  const handle = ({ n }, ctx) => {
    if (n === 0) {
      return ctx.state.set(value);
    }
    return { n, state: ctx.state.get() };
  };
  expect(await runMessages(handler(handle, KEYED), [0, 1])).toMatchObject({
    outputs: [{ n: 1, state: 0 }],
    deadLetters: [{ attempts: 1, error: expect.stringMatching(error) }],
  });
});

test('a key can have a thousand timers, and no more', async () => {
  const setTimers = ({ n }, ctx) => {
    for (const index of range(n)) {
      ctx.timers.set(`${index}`, 9e12);
    }
    return { n };
  };
  const stage = handler(setTimers, { ...KEYED, onTimer: 'fire' }, { fire() {} });
  expect(await runMessages(stage, [1000, 1001])).toMatchObject({
    outputs: [{ n: 1000 }],
    deadLetters: [{ error: expect.stringMatching(/can have 1000 timers/) }],
  });
});
