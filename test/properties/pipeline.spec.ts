// The real pipeline against naive models, under random order, repeats, failures and crashes.
import fc from 'fast-check';
import { handler, range } from '../support/app.js';
import { START, startHarness, turns } from '../support/harness.js';

const SETTLE_TIMEOUT_MS = 60_000;

const settings = {
  seed: Number(process.env.PROPERTY_SEED ?? 1),
  numRuns: Number(process.env.PROPERTY_RUNS ?? 12),
};
const byJson = (values) => values.map((value) => JSON.stringify(value)).sort();

/** A message, and what happens to the app right after it is sent. */
const steps = (fields) =>
  fc.array(
    fc.record({
      value: fc.record({
        key: fc.constantFrom('a', 'b', 'c'),
        failures: fc.constantFrom(0, 0, 0, 1, 2, 9),
        ...fields,
      }),
      repeatOf: fc.option(fc.nat(), { freq: 2, nil: undefined }),
      then: fc.constantFrom('go on', 'go on', 'go on', 'run', 'run', 'crash', 'restart'),
      turns: fc.nat(40),
    }),
    { minLength: 1, maxLength: 30, size: 'max' },
  );

/** Plays the steps, and gives the distinct messages in the order in which they were sent. */
async function play(streams, script, repeats = true) {
  const sent = [];
  for (const { value, repeatOf, then, turns: count } of script) {
    sent.push({ ...value, n: sent.length, sentAt: streams.now() });
    // A message that never succeeded may run again, so only others are repeated.
    const repeated = sent[repeatOf % sent.length];
    for (const one of [sent.at(-1), repeats && repeated?.failures < 3 && repeated])
      if (one) streams.send('in', one, { correlationId: `${one.n}` });
    if (then !== 'go on') await turns(count);
    if (then === 'crash') await streams.crash();
    if (then === 'crash' || then === 'restart') await streams.restart();
    if (value.wait) await streams.advance(value.wait);
  }
  await streams.settled(SETTLE_TIMEOUT_MS);
  return sent;
}

function check(arbitraries, run) {
  const property = fc.asyncProperty(...arbitraries, async (...values) => {
    const open = [];
    await run(
      async (...args) => open[open.push(await startHarness(...args)) - 1],
      ...values,
    ).finally(() => open[0]?.close());
  });
  return fc.assert(property, { ...settings, endOnFailure: true });
}

/** Changes state and emits before it fails, so that a failed attempt has something to leave behind. */
function append({ n, failures }, ctx) {
  ctx.state.get().push(n);
  ctx.emit('side', n);
  if (ctx.attempt <= failures) throw new Error('no');
  return { key: ctx.key, seen: ctx.state.get() };
}

const keyed = { key: (value) => value.key, state: { initial: [] } };
const quorum = { declare: { type: 'quorum' } };
const sources = fc.constantFrom({}, quorum, { stream: {} });
const MODES = {
  'one at a time': handler(append, keyed),
  concurrently: handler(async (value, ctx) => (await turns(value.n % 4), append(value, ctx)), {
    ...keyed,
    concurrency: 3,
  }),
  'in batches': handler(
    (values, contexts) => values.map((value, index) => append(value, contexts[index])),
    { ...keyed, batch: { size: 3 } },
  ),
};

test.each(Object.keys(MODES))('keyed state, %s, gives each result once and in order', (mode) =>
  check([steps({}), fc.boolean(), sources], async (start, script, pack, source) => {
    const streams = await start(MODES[mode], { sink: { pack }, source });
    const sent = await play(streams, script, !source.stream);
    const good = sent.filter(({ failures }) => failures < 3);
    for (const key of ['a', 'b', 'c']) {
      const own = good.filter((value) => value.key === key).map(({ n }) => n);
      expect(
        streams
          .outputs('out')
          .filter((it) => it.key === key)
          .map(({ seen }) => seen),
      ).toEqual(own.map((_, index) => own.slice(0, index + 1)));
    }
    expect(byJson(streams.outputs('side'))).toEqual(byJson(good.map(({ n }) => n)));
    expect(byJson((await streams.deadLetters('in')).map(({ body }) => JSON.parse(body).n))).toEqual(
      byJson(sent.filter((it) => !good.includes(it)).map(({ n }) => n)),
    );
  }),
);

test('through many crashes nothing is lost, a key keeps its order, and only what ran in three is given up', () => {
  const life = fc.record({ sends: fc.nat(8), handles: fc.nat(2), turns: fc.nat(150) });
  const lives = fc.array(life, { minLength: 22, maxLength: 30 });
  const limits = fc.constantFrom(undefined, 8);
  return check(
    [lives, fc.constantFrom(1, 20), limits],
    async (start, script, concurrency, limit) => {
      let [sent, allowed, hanging] = [0, 0, undefined];
      const crashesOf = [];
      const starved = (value, ctx) =>
        allowed-- > 0 ? append(value, ctx) : new Promise(() => (hanging = value.n));
      const source = { declare: { type: 'quorum', arguments: { 'x-delivery-limit': limit } } };
      const streams = await start(handler(starved, { ...keyed, concurrency }), { source });
      const crash = async () => {
        await streams.crash();
        if (hanging !== undefined) crashesOf[hanging] = (crashesOf[hanging] ?? 0) + 1;
        hanging = undefined;
      };
      for (const { sends, handles, turns: count } of script) {
        for (const n of range(sends, sent))
          streams.send('in', { key: 'a', n }, { correlationId: `${n}` });
        sent += sends;
        await turns(count);
        await crash();
        allowed = handles;
        await streams.restart();
      }
      await crash();
      allowed = Infinity;
      await streams.restart();
      await streams.settled(SETTLE_TIMEOUT_MS);

      const letters = await streams.deadLetters('in');
      const dead = letters.map(({ body }) => JSON.parse(body).n);
      expect(letters.filter(({ reason }) => reason !== 'crash-loop')).toEqual([]);
      expect(dead.filter((n) => !crashesOf[n])).toEqual([]);
      expect(dead.length).toBeLessThanOrEqual(script.length / 3);
      const outputs = streams.outputs('out').map(({ seen }) => seen);
      const handled = outputs.at(-1) ?? [];
      expect(outputs).toEqual([...new Set(handled)].map((_, index) => handled.slice(0, index + 1)));
      // A crash while messages are set aside leaves copies, and the copy of one that was given up runs again.
      const isGood = (n) => !dead.includes(n);
      expect(handled.filter(isGood)).toEqual(range(sent).filter(isGood));
    },
  );
});

test.each([
  ['exactly-once', { guarantee: 'at-least-once' }],
  ['at-least-once', {}],
])('a direct sink under %s loses nothing', (guarantee, sink) =>
  check([steps({})], async (start, script) => {
    const streams = await start(
      handler(({ n }) => ({ n, nonce: guarantee === 'exactly-once' ? Math.random() : 0 })),
      { source: { guarantee }, sink },
    );
    const sent = await play(streams, script);
    const distinct = new Map(
      streams
        .messages('out')
        .map(({ body, properties }) => [`${properties.messageId} ${body}`, JSON.parse(body).n]),
    );
    expect(byJson([...distinct.values()])).toEqual(byJson(sent.map(({ n }) => n)));
  }),
);

test('timers fire once, at the time that they were last set to', () =>
  check(
    [
      steps({
        name: fc.constantFrom('x', 'y'),
        after: fc.option(fc.integer({ min: 1, max: 50 })),
        wait: fc.constantFrom(0, 0, 7, 30),
      }),
    ],
    async (start, script) => {
      const set = ({ name, after, sentAt, failures }, ctx) => {
        if (after === null) ctx.timers.cancel(name);
        else ctx.timers.set(name, sentAt + after);
        if (ctx.attempt <= failures) throw new Error('no');
      };
      const fire = (timer, ctx) =>
        timer.at % 3 === 0 && ctx.attempt === 1
          ? Promise.reject(new Error('once'))
          : { ...timer, now: ctx.now() };
      const streams = await start(handler(set, { key: keyed.key, onTimer: 'fire' }, { fire }));
      const sent = await play(streams, script);
      await streams.advance(100);

      const good = sent.filter(({ failures }) => failures < 3);
      const stands = (one, index) =>
        one.after !== null &&
        !good
          .slice(index + 1)
          .some(
            (next) =>
              next.key === one.key &&
              next.name === one.name &&
              next.sentAt < one.sentAt + one.after,
          );
      const expected = good.filter(stands).map(({ key, name, sentAt, after }) => ({
        key,
        name,
        at: sentAt + after,
        now: sentAt + after,
      }));
      expect(byJson(streams.outputs('out'))).toEqual(byJson(expected));
      expect(
        new Set(streams.messages('out').map(({ properties }) => properties.messageId)).size,
      ).toBe(expected.length);
    },
  ));

function fixedWindows(events, size, slide) {
  const starts = Array.from({ length: 60 }, (_, index) => (index - 10) * slide);
  return starts.map((start) => ({
    start,
    end: start + size,
    members: events.filter(({ at }) => at >= start && at < start + size),
  }));
}

function sessions(events, gap) {
  const found = [];
  for (const event of events.toSorted((a, b) => a.at - b.at)) {
    if (!(event.at < found.at(-1)?.end)) found.push({ start: event.at, members: [] });
    found.at(-1).end = event.at + gap;
    found.at(-1).members.push(event);
  }
  return found;
}

test.each([
  ['tumbling', { size: 10 }, (events) => fixedWindows(events, 10, 10)],
  ['sliding', { size: 10, slide: 4 }, (events) => fixedWindows(events, 10, 4)],
  ['session', { gap: 6, merge: (a, b) => [...a, ...b] }, (events) => sessions(events, 6)],
])('%s windows equal the model, and every late message is reported', (_, shape, model) =>
  check([steps({ jitter: fc.nat(25) }), fc.nat(15)], async (start, script, grace) => {
    // An hour ago, which every window size divides.
    const base = START - 3_600_000;
    const timeOf = ({ n, jitter }) => n * 3 + jitter;
    const add = (members, { n, failures }) => (
      members.push(n),
      failures > 3 ? members.no.such : members
    );
    const window = {
      ...shape,
      grace,
      late: 'side',
      idle: 1000,
      time: (value) => base + timeOf(value),
      initial: [],
      add,
    };
    const emit = ({ key, start, end, value }, ctx) =>
      start % 3 === 0 && ctx.attempt === 1
        ? Promise.reject(new Error('once'))
        : [key, start - base, end - base, value.toSorted()];
    const streams = await start(handler(emit, { key: keyed.key, window }));
    const sent = await play(streams, script);
    await streams.advance(5000);

    let watermark = -Infinity;
    const [counted, late] = [[], []];
    for (const event of sent.map((value) => ({ ...value, at: timeOf(value) }))) {
      const closed = shape.gap
        ? event.at < watermark
        : model([event]).some(({ end, members }) => members.length > 0 && end <= watermark);
      if (closed) late.push(event.n);
      else if (event.failures <= 3 && counted.push(event))
        watermark = Math.max(watermark, event.at - grace);
    }
    const expected = ['a', 'b', 'c'].flatMap((key) =>
      model(counted.filter((event) => event.key === key))
        .filter(({ members }) => members.length > 0)
        .map(({ start, end, members }) => [key, start, end, members.map(({ n }) => n).toSorted()]),
    );
    expect(byJson(streams.outputs('out'))).toEqual(byJson(expected));
    expect(streams.outputs('side').map(({ n }) => n)).toEqual(late);
  }),
);
