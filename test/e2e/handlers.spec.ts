import { Controller, Injectable, Module } from '@nestjs/common';
import { RmqStreamModule, StreamHandler } from 'nestjs-rmq-stream';
import { of } from 'rxjs';
import { gate, handler, numbered, QUEUE_TYPES, range, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();

describe.each(QUEUE_TYPES)('on %s queues', (type) => {
  test.each(['exactly-once', 'at-least-once', 'none'])(
    '%s moves a backlog in order',
    async (guarantee) => {
      await t.feed(numbered(3000), type);
      await t.client.declare(t.out, type);
      const app = await t.start(
        handler((value) => value),
        { source: { guarantee } },
      );
      expect(await t.numbers(3000)).toEqual(range(3000));
      await app.drain();
      expect(await app.status()).toMatchObject({
        state: 'running',
        received: 3000,
        processed: 3000,
        published: 3000,
        backlog: 0,
        inFlight: 0,
      });
      expect(await t.leftAfter(app)).toBe(0);
    },
  );
});

test('async handlers of uneven speed keep the order of the source', async () => {
  await t.feed(numbered(40));
  await t.start(
    handler((value) => new Promise((resolve) => setTimeout(resolve, (value.n * 7) % 5, value))),
  );
  expect(await t.numbers(40)).toEqual(range(40));
});

test.each([
  ['a value', () => 1, [1]],
  ['an array, as one output', () => [1, 2], [[1, 2]]],
  ['false', () => false, [false]],
  ['undefined', () => undefined, []],
  ['a promise of null', async () => null, []],
  [
    'a generator',
    function* () {
      yield* [1, null, 2];
    },
    [1, 2],
  ],
  [
    'an async generator',
    async function* () {
      yield* [1, 2];
    },
    [1, 2],
  ],
  ['an Observable', () => of(1, 2, 3), [1, 2, 3]],
  ['a promise of an Observable', async () => of(1, 2), [1, 2]],
])('returning %s', async (_, handle, expected) => {
  await t.feed(numbered(1));
  const app = await t.start(handler(handle));
  await app.drain();
  expect(await t.client.values(t.out)).toEqual(expected);
  expect(await t.leftAfter(app)).toBe(0);
});

test('a controller emits side outputs, and without a sink its return value is ignored', async () => {
  @Controller()
  class Splitter {
    @StreamHandler({ source: 'in' })
    split(value, ctx) {
      if (value.n % 2)
        ctx.emit('odd', value, { type: 'odd', headers: { from: ctx.envelope.routingKey } });
      return value;
    }
  }
  await t.feed(numbered(4));
  const options = t.options({ sinks: { odd: { queue: t.name('odd') } } });
  const app = await t.boot({
    imports: [RmqStreamModule.forRoot(options)],
    controllers: [Splitter],
  });
  await app.drain();
  const odd = await t.client.take(t.name('odd'));
  expect(odd.map(({ content }) => String(content))).toEqual(['{"n":1}', '{"n":3}']);
  expect(odd[0].properties).toMatchObject({ type: 'odd', headers: { from: t.in } });
  expect(await t.client.depth(t.out)).toBe(0);
});

test('no handler runs while another module is still starting', async () => {
  const events = [];
  @Injectable()
  class Slow {
    async onApplicationBootstrap() {
      // As long as a start takes, and more: a few round trips to the broker.
      for (let trip = 0; trip < 50; trip++) await t.client.depth(t.in);
      events.push('ready');
    }
  }
  @Module({
    imports: [RmqStreamModule.forRoot(t.options())],
    providers: [handler(() => void events.push('handled'))],
  })
  class Streams {}
  await t.feed(numbered(1));
  await (await t.boot({ imports: [Streams], providers: [Slow] })).drain();
  expect(events).toEqual(['ready', 'handled']);
});

test('an emit after the handler has returned throws instead of vanishing', async () => {
  let kept;
  await t.feed(numbered(1));
  await (await t.start(handler((_, ctx) => void (kept = ctx)))).drain();
  expect(() => kept.emit('out', 1)).toThrow(/after Stage.handle had returned/);
});

describe.each(QUEUE_TYPES)('a source on a %s queue', (type) => {
  test('obeys an explicit prefetch', async () => {
    const held = gate();
    await t.feed(numbered(50), type);
    const app = await t.start(
      handler((value) => held.opened.then(() => value)),
      { source: { prefetch: 7 } },
    );
    await until(async () => (await t.client.depth(t.in)) === 43);
    await until(async () => (await app.status()).inFlight === 7);
    expect(await app.status()).toMatchObject({ backlog: 43 });
    held.open();
    expect(await t.numbers(50)).toEqual(range(50));
    expect((await app.status()).prefetch).toBe(7);
  });

  test('pauses at once, gives its messages back, and resumes in order', async () => {
    const seen = [];
    await t.client.declare(t.in, type);
    const app = await t.start(
      handler((value) => {
        if (seen.push(value.n) === 100) app.source().pause();
        return value;
      }),
      { source: { guarantee: 'exactly-once' } },
    );
    await t.feed(numbered(500));
    await until(
      async () => (await t.client.depth(t.in)) === 400 && (await app.status()).inFlight === 0,
    );
    expect(seen).toHaveLength(100);
    expect(app.health()).toEqual({ status: 'up', sources: { in: 'paused' } });
    app.source().resume();
    expect(app.health().sources).toEqual({ in: 'running' });
    await app.drain();
    expect(seen).toHaveLength(500);
    expect(await t.numbers(500)).toEqual(range(500));
  });

  test('keeps the order through pauses under load', async () => {
    await t.feed(numbered(3000), type);
    const app = await t.start(
      handler((value) => value),
      { source: { prefetch: 200 } },
    );
    const pausing = app.checkpoints.completed$.subscribe(({ messages }) => {
      if (messages < 50) return;
      // Just as the acknowledgements let the broker send more.
      app.source().pause();
      app.source().resume();
    });
    expect(await t.numbers(3000)).toEqual(range(3000));
    pausing.unsubscribe();
  });

  test('ends at a marker, and leaves what follows it', async () => {
    await t.feed([...numbered(30), [{ end: true }], ...numbered(5, 30)], type);
    const app = await t.start(
      handler((value) => value),
      { source: { guarantee: 'exactly-once', endOfStream: (value) => value.end } },
    );
    await app.source().ended;
    expect(await t.numbers(30)).toEqual(range(30));
    expect(app.health().sources.in).toBe('ended');
    expect(await t.leftAfter(app)).toBe(5);
  });
});

test.each([
  ['none', 0],
  ['at-least-once', 1],
])(
  'under %s, a message whose handler is cut off leaves %i in the queue',
  async (guarantee, left) => {
    const started = gate();
    await t.feed(numbered(1));
    const app = await t.start(
      handler(() => new Promise(() => started.open())),
      { source: { guarantee }, shutdown: { timeout: 0 } },
    );
    await started.opened;
    await until(async () => (await app.status()).inFlight === left);
    expect(await t.leftAfter(app)).toBe(left);
  },
);

test('flush() seals without waiting for the interval, and completed$ reports it', async () => {
  const [reached, held] = [gate(), gate()];
  const completed = [];
  await t.client.declare(t.in);
  const app = await t.start(
    handler((value) => (value.n === 2 ? (reached.open(), held.opened) : value)),
    { source: { prefetch: 100, guarantee: 'exactly-once' }, checkpoint: { interval: 600_000 } },
  );
  app.checkpoints.completed$.subscribe((checkpoint) => completed.push(checkpoint));
  await app.drain();
  await t.feed(numbered(4));
  await reached.opened;
  await app.checkpoints.flush();
  expect(completed.reduce((sum, { messages }) => sum + messages, 0)).toBe(2);
  expect(completed[0]).toMatchObject({ source: 'in', queue: t.in });
  expect(await t.numbers(2)).toEqual([0, 1]);
  held.open();
});

test('results behind a slow message are checkpointed after the interval', async () => {
  const held = gate();
  await t.feed(numbered(6));
  await t.start(
    handler((value) => (value.n === 3 ? held.opened : value)),
    { source: { prefetch: 100 } },
  );
  expect(await t.numbers(3)).toEqual([0, 1, 2]);
  held.open();
});

test('the default prefetch grows for a fast handler and stays small for a slow one', async () => {
  await t.feed(numbered(6000));
  const slow = t.name('slow');
  await t.client.declare(slow);
  await t.client.publish(slow, numbered(100));
  const app = await t.start(
    [
      handler(() => undefined),
      handler(() => new Promise((resolve) => setTimeout(resolve, 1000)), { source: 'slow' }),
    ],
    { sources: { slow: { queue: slow } } },
  );
  await until(
    async () =>
      (await app.status('slow')).processed >= 3 && (await app.status()).processed === 6000,
  );
  expect((await app.status()).prefetch).toBeGreaterThan(200);
  expect((await app.status('slow')).prefetch).toBeLessThanOrEqual(2);
});

test('the prefetch grows without leaving a cancelled consumer any unfinished message', async () => {
  let [delivered, handled] = [0, 0];
  const unfinished = [];
  const setupChannel = (channel) => {
    const { cancel, consume } = channel;
    channel.consume = (queue, receive, options) =>
      consume.call(channel, queue, (message) => (delivered++, receive(message)), options);
    channel.cancel = (tag) => (unfinished.push(delivered - handled), cancel.call(channel, tag));
  };
  await t.feed(numbered(300), 'quorum');
  const work = () => new Promise((resolve) => setTimeout(resolve, 1)).then(() => void handled++);
  const app = await t.start(handler(work), { source: { setupChannel } });
  await app.drain();
  expect(unfinished.slice(0, 2)).toEqual([0, 0]);
});
