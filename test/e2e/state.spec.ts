import { gate, handler, numbered, range, useBroker } from '../support/app.js';

const t = useBroker();
const exact = { source: { guarantee: 'exactly-once' } };
const keyed = (initial, more = {}) => ({
  key: (value) => value.key ?? 'key',
  state: { initial },
  retry: { delay: 1 },
  ...more,
});

test('rich values survive a restart, and can be read from outside', async () => {
  const rich = {
    date: new Date(5),
    map: new Map([[1n, new Set(['a'])]]),
    big: -(2n ** 90n),
    bytes: Buffer.from([0, 255]),
    none: undefined,
  };
  const key = 'nul\0 and half \ud800';
  await t.feed([[{ key }, { correlationId: 'a' }]]);
  const stage = handler((_, ctx) => ctx.state.set(rich), keyed(null));
  const first = await t.start(stage, exact);
  await first.drain();
  await first.close();
  const second = await t.start(stage, exact);
  expect(await second.source().getState(key)).toStrictEqual(rich);
  expect(await second.source().getState('nul\0 and half \ud801')).toBeUndefined();
});

test('a failed attempt leaves no trace, and a change in place is kept when the attempt succeeds', async () => {
  const append = (value, ctx) => {
    const { list, bytes } = ctx.state.get();
    list.push(value.n);
    bytes[0]++;
    if (value.n === 1 || ctx.attempt === 1) throw new Error('no');
  };
  await t.feed(numbered(3));
  const app = await t.start(handler(append, keyed({ list: [], bytes: Buffer.from([0]) })), exact);
  await app.drain();
  expect(await app.source().getState('key')).toEqual({ list: [0, 2], bytes: Buffer.from([2]) });
});

test('only committed state is visible from outside', async () => {
  const [reached, held] = [gate(), gate()];
  await t.feed(numbered(1));
  const app = await t.start(
    handler((_, ctx) => (ctx.state.set(1), reached.open(), held.opened), keyed(0)),
    exact,
  );
  await reached.opened;
  expect(await app.source().getState('key')).toBeUndefined();
  held.open();
  await app.drain();
  expect(await app.source().getState('key')).toBe(1);
});

test('timers of more keys than one page fire once each, on the real clock and after a restart', async () => {
  const at = Date.now() + 1500;
  const options = keyed(0, { key: ({ n }) => `${n}`, onTimer: 'fire' });
  const set = ({ n }, ctx) => (ctx.state.set(n), ctx.timers.set('due', at));
  const fire = (_, ctx) => ({ n: ctx.state.get(), early: Date.now() < at });
  await t.feed(numbered(1700));
  const first = await t.start(handler(set, options, { fire }), exact);
  await first.drain();
  await first.close();
  const second = await t.start(handler(set, options, { fire }), exact);
  const fired = await t.client.values(t.out, 1700);
  expect(fired.sort((a, b) => a.n - b.n)).toEqual(range(1700).map((n) => ({ n, early: false })));
  await second.drain();
  expect(await t.client.depth(t.out)).toBe(0);
});

test('with window.idle a quiet queue closes its last event-time window, and a backlog makes nothing late', async () => {
  await t.feed(range(5000).map((n) => [{ at: n }, { correlationId: `${n}` }]));
  const window = {
    size: 1000,
    grace: 0,
    idle: 1000,
    time: ({ at }) => at,
    initial: 0,
    add: (count) => count + 1,
  };
  await t.start(
    handler(({ start, value }) => [start, value], { window }),
    exact,
  );
  expect(await t.client.values(t.out, 5)).toEqual(range(5).map((index) => [index * 1000, 1000]));
});
