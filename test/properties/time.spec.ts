// Timers and windows against simple models, through pauses, downtime, backlogs and jumps of the clock.
import fc from 'fast-check';
import { getSourceToken } from 'nestjs-rmq-stream';
import { handler } from '../support/app.js';
import { START, startHarness } from '../support/harness.js';

const SETTLE_TIMEOUT_MS = 60_000;

const settings = {
  seed: Number(process.env.PROPERTY_SEED ?? 1),
  numRuns: Number(process.env.PROPERTY_RUNS ?? 30),
  endOnFailure: true,
};
const sorted = (values) => values.map((value) => JSON.stringify(value)).sort();

/** Some messages are queued, and time passes while the app runs, is paused, is down, or has a wrong clock. */
const episodes = (message) =>
  fc.array(
    fc.record({
      messages: fc.array(fc.record({ key: fc.constantFrom('a', 'b', 'c'), ...message }), {
        maxLength: 8,
      }),
      app: fc.constantFrom('running', 'paused', 'stopped', 'killed', 'ahead', 'behind'),
      ms: fc.integer({ min: 1, max: 4000 }),
    }),
    { minLength: 1, maxLength: 8 },
  );

async function play(stage, script) {
  const streams = await startHarness(stage);
  const source = () => streams.module.get(getSourceToken('in'));
  try {
    for (const { messages, app, ms } of script) {
      const jump = { ahead: 86_400_000, behind: -86_400_000 }[app] ?? 0;
      await streams.settled(SETTLE_TIMEOUT_MS);
      if (app === 'paused') source().pause();
      else if (app === 'stopped') await streams.close();
      else if (app === 'killed') await streams.crash();
      const sentAt = streams.now();
      streams.jumpClock(jump);
      for (const message of messages) streams.send('in', { ...message, sentAt });
      if (app === 'stopped' || app === 'killed') await streams.restart({ downtime: ms });
      else await streams.advance(ms);
      streams.jumpClock(-jump);
      source().resume();
    }
    await streams.advance(10_000);
    expect(await streams.deadLetters('in')).toEqual([]);
    return streams.outputs('out');
  } finally {
    await streams.close();
  }
}

test('timers fire as if every message had been handled when it was queued', () =>
  fc.assert(
    fc.asyncProperty(
      episodes({ after: fc.option(fc.integer({ min: 1, max: 5000 })) }),
      async (script) => {
        const set = ({ after, sentAt }, ctx) =>
          after === null ? ctx.timers.cancel('due') : ctx.timers.set('due', sentAt + after);
        const fire = ({ key, at }, ctx) => [key, at, ctx.now() >= at];
        const outputs = await play(
          handler(set, { key: ({ key }) => key, onTimer: 'fire' }, { fire }),
          script,
        );

        const [timers, expected] = [new Map(), []];
        let now = START;
        for (const { messages, ms } of [...script, { messages: [], ms: 10_000 }]) {
          for (const { key, after } of messages)
            timers.set(key, after === null ? Infinity : now + after);
          now += ms;
          for (const [key, at] of timers)
            if (at <= now && timers.delete(key)) expected.push([key, at, true]);
        }
        expect(sorted(outputs)).toEqual(sorted(expected));
      },
    ),
    settings,
  ));

const tally = (events) => {
  const counts = new Map();
  for (const { key, at } of events) {
    const name = JSON.stringify([key, at - (at % 2000)]);
    counts.set(name, (counts.get(name) ?? 0) + 1);
  }
  return [...counts].map(([name, count]) => [...JSON.parse(name), count]);
};
const counting = (window) =>
  handler(({ key, start, value }) => [key, start, value], {
    key: ({ key }) => key,
    window: { size: 2000, initial: 0, add: (count) => count + 1, ...window },
  });

test('event-time windows depend on the events alone', () =>
  fc.assert(
    fc.asyncProperty(episodes({ at: fc.nat(900) }), async (drawn) => {
      let at = START - 3_600_000;
      const script = drawn.map((it) => ({
        ...it,
        messages: it.messages.map((one) => ({ ...one, at: (at += one.at) })),
      }));
      const outputs = await play(counting({ time: (event) => event.at, grace: 0 }), script);
      const closed = tally(script.flatMap(({ messages }) => messages)).filter(
        ([, start]) => start + 2000 <= at,
      );
      expect(sorted(outputs)).toEqual(sorted(closed));
    }),
    settings,
  ));

test('clock windows count each message once, at the time that the app could read it', () =>
  fc.assert(
    fc.asyncProperty(episodes({}), async (script) => {
      let now = START;
      const events = script.flatMap(({ messages, app, ms }) => {
        const at = ['paused', 'stopped', 'killed'].includes(app) ? now + ms : now;
        now += ms;
        return messages.map(({ key }) => ({ key, at }));
      });
      expect(sorted(await play(counting({}), script))).toEqual(sorted(tally(events)));
    }),
    settings,
  ));
