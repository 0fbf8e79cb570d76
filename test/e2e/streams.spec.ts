import { randomBytes } from 'node:crypto';
import { gate, handler, numbered, range, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const echo = handler((value) => value);

const plain = (count, from = 0) => range(count, from).map((n) => [{ n }]);
const reading = (stream = {}, more = {}) => ({
  source: { guarantee: 'exactly-once', stream },
  ...more,
});

test('need no IDs, and go on from the checkpointed offset', async () => {
  await t.feed(plain(3000), 'stream');
  const first = await t.start(echo, reading());
  expect(await t.numbers(3000)).toEqual(range(3000));
  await first.close();
  await t.feed(plain(2, 2999));
  await t.start(echo, reading());
  expect(await t.numbers(2)).toEqual([2999, 3000]);
});

test('do not repeat what was committed beyond a slow message', async () => {
  const held = gate();
  const slow = handler(async (value) => (value.n === 1 && (await held.opened), value), {
    concurrency: 4,
  });
  await t.feed(plain(5), 'stream');
  const first = await t.start(slow, reading({}, { shutdown: { timeout: 0 } }));
  expect((await t.numbers(4)).sort()).toEqual([0, 2, 3, 4]);
  await first.close();
  held.open();
  await t.feed(plain(1, 5));
  await (await t.start(slow, reading())).drain();
  expect((await t.numbers(2)).sort()).toEqual([1, 5]);
});

test.each([
  ['last', () => 'last', [2, 3]],
  ['next', () => 'next', [3]],
  ['an offset', () => 1, [1, 2, 3]],
  ['a time', (between) => between, [2, 3]],
])('start from %s', async (_, from, expected) => {
  await t.feed(plain(2), 'stream');
  // The broker takes times in whole seconds.
  const between = new Date(Math.ceil((Date.now() + 1) / 1000) * 1000);
  await until(() => Date.now() > between.getTime() + 10);
  await t.feed(plain(1, 2));
  await (await t.start(echo, reading({ from: from(between) }))).drain();
  await t.feed(plain(1, 3));
  expect(await t.numbers(expected.length)).toEqual(expected);
});

test('from "next" does not skip what arrives during the first downtime', async () => {
  const first = await t.start(echo, reading({ from: 'next' }));
  await first.drain();
  await first.close();
  await t.feed(plain(1));
  await t.start(echo, reading({ from: 'next' }));
  expect(await t.numbers(1)).toEqual([0]);
});

test('report when retention has overtaken the offset, and go on only if told to', async () => {
  await t.client.declare(t.in, 'stream', {
    'x-max-length-bytes': 50_000,
    'x-stream-max-segment-size-bytes': 10_000,
  });
  await t.feed(plain(1));
  const first = await t.start(echo, reading());
  await t.numbers(1);
  await first.close();
  const oldest = () =>
    t.client.use(async (channel) => {
      await channel.prefetch(1);
      return new Promise((resolve) =>
        channel.consume(t.in, ({ properties }) => resolve(properties.headers['x-stream-offset']), {
          arguments: { 'x-stream-offset': 'first' },
        }),
      );
    });
  await until(
    async () => (
      await t.feed([[{ n: 1, pad: randomBytes(6000).toString('hex') }]]),
      (await oldest()) > 1
    ),
  );

  const second = await t.start(echo, reading());
  await second.down(/Retention has deleted offsets 1 to \d+/);
  await second.close();
  expect(await t.client.depth(t.out)).toBe(0);
  await t.start(echo, reading({ onGap: 'continue' }));
  await t.numbers(1);
  expect(t.logged(/Retention has deleted/).length).toBeGreaterThan(1);
});

test("give each named reader all of it, and not another's replay", async () => {
  let broken = true;
  const other = t.name('other');
  await t.feed(plain(2), 'stream');
  const flaky = handler(
    (value) => (broken && value.n === 0 ? Promise.reject(new Error('no')) : value),
    { retry: { attempts: 1 } },
  );
  const apps = [
    await t.start(flaky, reading({ reader: 'a' })),
    await t.start(echo, reading({ reader: 'b' }, { sink: { queue: other } })),
  ];
  await until(async () => (await apps[0].source().listDeadLetters()).length === 1);
  broken = false;
  await apps[0].source().replayDeadLetters();
  await t.feed(plain(1, 2));
  expect([await t.numbers(3), await t.numbers(3, other)]).toEqual([
    [1, 0, 2],
    [0, 1, 2],
  ]);
});

test('report a stream that was made anew', async () => {
  await t.feed(plain(2), 'stream');
  const first = await t.start(echo, reading());
  await t.numbers(2);
  await first.close();
  await t.client.remove(t.in);
  await t.feed(plain(5, 10), 'stream');
  await (await t.start(echo, reading())).down(/does not hold the message that was last read/);
  expect(await t.client.depth(t.out)).toBe(0);
});

test.each(['exactly-once', 'at-least-once'])('work as an %s sink', async (guarantee) => {
  const log = t.name('log');
  await t.feed(numbered(100));
  await t.start(
    [handler((value) => value, { sink: 'log' }), handler((value) => value, { source: 'log' })],
    {
      source: { guarantee },
      sinks: { log: { queue: log, declare: { type: 'stream' } } },
      sources: { log: { queue: log, declare: { type: 'stream' } } },
    },
  );
  expect(await t.numbers(100)).toEqual(range(100));
});
