import { getSourceToken } from 'nestjs-rmq-stream';
import { handler, range } from '../support/app.js';
import { START, startHarness } from '../support/harness.js';

const [SECOND, MINUTE, HOUR, DAY] = [1000, 60_000, 3_600_000, 86_400_000];
let streams;
afterEach(() => streams.close());
const source = () => streams.module.get(getSourceToken('in'));
const errors = async () => (await streams.deadLetters('in')).map(({ error }) => error);
const counting = (window) =>
  handler(({ start, end, value }) => [start, end, value], {
    window: { initial: 0, add: (count) => count + 1, ...window },
  });
const byValue = { time: (value) => value, grace: 0 };

describe('event time', () => {
  test('stands still while the producer pauses, and shows in the status', async () => {
    const at = START - HOUR;
    streams = await startHarness(counting({ size: MINUTE, ...byValue }));
    streams.send('in', at + 1);
    await streams.advance(DAY);
    await streams.restart();
    streams.send('in', at + 2);
    await streams.settled();
    expect(await source().getWindows()).toEqual([
      { key: '', start: at, end: at + MINUTE, value: 2 },
    ]);
    expect(await source().status()).toMatchObject({ openWindows: 1, watermark: new Date(at + 2) });
    streams.send('in', at + MINUTE);
    await streams.settled();
    expect([streams.outputs('out'), await errors()]).toEqual([[[at, at + MINUTE, 2]], []]);
    expect((await source().status()).openWindows).toBe(1);
  });

  test.each([
    [START / 1000, /1893456000, which looks like seconds/],
    [START * 1000, /looks like microseconds/],
    ['2029-12-31T10:00:00', /"2029-12-31T10:00:00", which is not .* with a zone/],
    ['2029-02-30T10:00:00Z', /which is not/],
    [null, /gave null/],
  ])('%s is refused', async (time, error) => {
    streams = await startHarness(counting({ size: MINUTE, ...byValue }));
    streams.send('in', time);
    await streams.settled();
    expect(await errors()).toEqual([expect.stringMatching(error)]);
  });

  test('a late letter is not replayed, and the report says why', async () => {
    streams = await startHarness(counting({ size: MINUTE, ...byValue }));
    for (const at of [START, START - HOUR]) streams.send('in', at);
    await streams.settled();
    expect(await source().replayDeadLetters()).toMatchObject({
      replayed: 0,
      failed: [{ error: expect.stringMatching(/cannot help/) }],
    });
    expect(await streams.deadLetters('in')).toMatchObject([{ reason: 'late', deaths: 1 }]);
  });
});

test.each([
  [
    'day',
    'Europe/Paris',
    '2029-03-25T12:00+02:00',
    '2029-03-25T00:00+01:00',
    '2029-03-26T00:00+02:00',
  ],
  [
    'day',
    'Europe/Paris',
    '2029-10-28T02:30+01:00',
    '2029-10-28T00:00+02:00',
    '2029-10-29T00:00+01:00',
  ],
  // Midnight comes twice, and then not at all.
  [
    'day',
    'America/Havana',
    '2023-11-05T15:00-05:00',
    '2023-11-05T00:00-04:00',
    '2023-11-06T00:00-05:00',
  ],
  [
    'day',
    'America/Havana',
    '2023-03-12T15:00-04:00',
    '2023-03-12T01:00-04:00',
    '2023-03-13T00:00-04:00',
  ],
  [
    'week',
    'Asia/Kolkata',
    '2029-07-01T23:59+05:30',
    '2029-06-25T00:00+05:30',
    '2029-07-02T00:00+05:30',
  ],
  ['month', undefined, '2028-02-29T23:30Z', '2028-02-01T00:00Z', '2028-03-01T00:00Z'],
])('a %s in %s holds %s', async (calendar, timeZone, time, start, end) => {
  streams = await startHarness(counting({ calendar, timeZone, ...byValue }));
  for (const at of [start, time, Date.parse(end) - 1, end]) streams.send('in', at);
  await streams.settled();
  expect(streams.outputs('out')).toEqual([[Date.parse(start), Date.parse(end), 3]]);
});

const saga = (ttl = undefined) =>
  handler(
    ({ paid, at }, ctx) => {
      if (paid) return (ctx.timers.cancel('unpaid'), `paid ${ctx.state.get()}`);
      ctx.state.set('order');
      ctx.timers.set('unpaid', at ?? ctx.now() + MINUTE);
    },
    { key: ({ id }) => `${id}`, state: { initial: 'nothing', ttl }, onTimer: 'unpaid' },
    { unpaid: (_, ctx) => `cancelled ${ctx.state.get()}` },
  );

test('a timer in seconds is refused', async () => {
  streams = await startHarness(saga());
  streams.send('in', { id: 1, at: START / 1000 });
  await streams.settled();
  expect(await errors()).toEqual([expect.stringMatching(/timers.set was given .* seconds/)]);
});

test('timers and TTLs wait for the messages that were queued during a downtime', async () => {
  streams = await startHarness(saga(HOUR));
  for (const id of range(201)) streams.send('in', { id });
  await streams.settled();
  await streams.crash();
  for (const id of range(200)) streams.send('in', { id, paid: true });
  await streams.restart({ downtime: DAY });
  await streams.settled();
  expect(streams.outputs('out')).toEqual([
    ...range(200).map(() => 'paid order'),
    'cancelled order',
  ]);
  streams.send('in', { id: 0, paid: true });
  await streams.settled();
  expect(streams.outputs('out').at(-1)).toBe('paid nothing');
});

describe('a clock that jumps', () => {
  const jump = async (by, lasting, meanwhile = () => {}) => {
    streams.jumpClock(by);
    meanwhile();
    for (let left = lasting; left > 0; left -= SECOND) await streams.advance(SECOND);
    streams.jumpClock(-by);
  };

  test.each([DAY, -DAY])('by %d ms for a second moves no timer and no TTL', async (by) => {
    streams = await startHarness(saga(HOUR));
    streams.send('in', { id: 1 });
    await streams.settled();
    await jump(by, SECOND, () => streams.send('in', { id: 2 }));
    await streams.advance(MINUTE - 2 * SECOND);
    expect(streams.outputs('out')).toEqual([]);
    await streams.advance(SECOND);
    expect(streams.outputs('out')).toEqual(['cancelled order', 'cancelled order']);
  });

  test('and stays there is followed within seconds', async () => {
    streams = await startHarness(saga());
    streams.send('in', { id: 1 });
    await streams.settled();
    await jump(DAY, 6 * SECOND);
    expect(streams.outputs('out')).toEqual(['cancelled order']);
  });

  test('a day ahead for longer leaves no window open once it is back', async () => {
    streams = await startHarness(counting({ size: MINUTE }));
    streams.jumpClock(DAY);
    await streams.advance(10 * SECOND);
    streams.send('in', 1);
    await streams.settled();
    streams.jumpClock(-DAY);
    await streams.advance(10 * SECOND);
    streams.send('in', 1);
    await streams.advance(MINUTE);
    expect(streams.outputs('out')).toEqual([
      [START + DAY, START + DAY + MINUTE, 1],
      [START, START + MINUTE, 1],
    ]);
  });
});

test('advance() does not move the clock while messages are still being checkpointed', async () => {
  const slow = async (_, ctx) => {
    await new Promise((resolve) => setTimeout(resolve, 50));
    return ctx.now() - START;
  };
  streams = await startHarness(handler(slow));
  range(20).forEach((n) => streams.send('in', n));
  await streams.advance(1000);
  expect(streams.outputs('out')).toEqual(range(20).map(() => 0));
});
