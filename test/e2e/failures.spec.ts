import { NonRetryableError } from 'nestjs-rmq-stream';
import { handler, numbered, QUEUE_TYPES, range, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const quick = { retry: { delay: 1 } };
const exact = { source: { guarantee: 'exactly-once' } };
const raise = (error) => {
  throw error;
};

describe.each(['exactly-once', 'at-least-once', 'none'])('under %s', (guarantee) => {
  test.each(QUEUE_TYPES)(
    'a message that always fails on a %s queue is a dead letter, and spoils no other',
    async (type) => {
      const attempts = [];
      const properties = {
        correlationId: 'bad',
        type: 'order',
        expiration: '600000',
        userId: 'guest',
        headers: { trace: 'abc' },
      };
      await t.feed(
        [...numbered(2), [Buffer.from('{ "bad": true }'), properties], ...numbered(2, 2)],
        type,
      );
      const failing = handler((value, ctx) => {
        ctx.emit('out', value);
        if (value.bad) raise(new Error(`no ${attempts.push(ctx.attempt)}`));
      }, quick);
      const app = await t.start(failing, { source: { guarantee } });
      await app.drain();
      expect(await t.numbers(4)).toEqual(range(4));
      expect(attempts).toEqual([1, 2, 3]);
      expect(await app.deadLetters()).toMatchObject([{ properties }]);

      const [letter] = await t.letters(1);
      expect(String(letter.content)).toBe('{ "bad": true }');
      expect(letter.properties).toMatchObject({
        correlationId: 'bad',
        type: 'order',
        expiration: undefined,
        deliveryMode: 2,
        headers: { trace: 'abc' },
      });
      expect(letter.dead).toMatchObject({
        reason: 'handler-failed',
        error: 'no 3',
        attempts: 3,
        queue: t.in,
        'routing-key': t.in,
      });
      expect(await app.status()).toMatchObject({ retries: 2, deadLetters: 1 });
    },
  );
});

test('a retry gets the value as it arrived, and keeps its place', async () => {
  await t.feed(numbered(3));
  await t.start(
    handler(
      async (value, { attempt }) =>
        value.n === 0 && attempt === 1 ? raise((value.n = 99)) : value,
      quick,
    ),
  );
  expect(await t.numbers(3)).toEqual([0, 1, 2]);
});

test('NonRetryableError skips the retries', async () => {
  await t.feed(numbered(1));
  await t.start(handler(() => raise(new NonRetryableError('never'))));
  expect((await t.letters(1))[0].dead).toMatchObject({ attempts: 1, error: 'never' });
});

test('a handler that never returns is timed out, signalled and retried, and its late emit is dropped', async () => {
  const aborted = [];
  const stuck = (_, ctx) =>
    new Promise(() =>
      ctx.signal.addEventListener(
        'abort',
        () => aborted.push(ctx.signal.reason.code) && ctx.emit('out', 1),
      ),
    );
  await t.feed(numbered(1));
  await t.start(handler(stuck, { timeout: 20, retry: { attempts: 2, delay: 1 } }));
  expect((await t.letters(1))[0].dead).toMatchObject({ reason: 'timeout', attempts: 2 });
  expect(aborted).toEqual(['HANDLER_TIMEOUT', 'HANDLER_TIMEOUT']);
  expect(await t.client.depth(t.out)).toBe(0);
});

test('attempts: Infinity holds the line, says so, and goes on', async () => {
  let broken = true;
  await t.feed(numbered(3));
  const app = await t.start(
    handler((value) => (broken ? raise(new Error('database down')) : value), {
      retry: { attempts: Infinity, delay: 1, maxDelay: 5 },
    }),
  );
  await app.down(/holds the line: database down/);
  await until(async () => (await app.status()).retries > 30);
  broken = false;
  expect(await t.numbers(3)).toEqual([0, 1, 2]);
  await app.up();
  expect(await t.client.depth(t.dead)).toBe(0);
});

test('whatever is thrown makes a dead letter, and no password or control code reaches a log', async () => {
  const hostile = {
    get message() {
      throw new Error('again');
    },
  };
  const thrown = [
    undefined,
    null,
    Symbol('s'),
    hostile,
    Object.create(null),
    new Error('é'.repeat(200_000)),
  ];
  thrown.unshift(new Error('postgres://me:hunter2@db failed\n\x1b[2J'));
  await t.feed(numbered(thrown.length));
  await t.start(handler(({ n }) => raise(thrown[n]), { retry: { attempts: 1 } }));
  const letters = await t.letters(thrown.length);
  expect(JSON.stringify([letters.map(({ dead }) => dead), t.logs])).not.toContain('hunter2');
  expect(t.logged(/moving a message/)).toEqual([
    expect.stringContaining('postgres://me:***@db failed\\u000a\\u001b[2J'),
  ]);
});

test.each(['exactly-once', 'at-least-once'])(
  'under %s, a dead letter with huge headers is kept whole',
  async (guarantee) => {
    const headers = { big: 'x'.repeat(65_400), CC: ['nowhere'] };
    await t.feed([[{ n: 0 }, { correlationId: 'a', headers }]]);
    const app = await t.start(
      handler(() => raise(new NonRetryableError('no'))),
      { source: { guarantee } },
    );
    await app.drain();
    const letters = await app.deadLetters();
    expect(letters).toMatchObject([{ properties: { correlationId: 'a', headers }, error: 'no' }]);
    expect(String(letters[0].body)).toBe('{"n":0}');
  },
);

test('a dead letter is not copied to the queues in its CC header', async () => {
  const copy = t.name('copy');
  await t.client.declare(copy);
  await t.feed([[{ n: 0 }, { CC: [copy] }]]);
  await t.start(handler(() => raise(new NonRetryableError('no'))));
  await t.letters(1);
  expect(await t.client.depth(copy)).toBe(1);
});

test('a handler that uses onCommit on the embedded store fails its own message at once', async () => {
  await t.feed(numbered(2));
  await t.start(
    handler((value, ctx) => (value.n === 0 ? ctx.onCommit(() => {}) : value)),
    exact,
  );
  expect(await t.numbers(1)).toEqual([1]);
  expect((await t.letters(1))[0].dead).toMatchObject({
    attempts: 1,
    error: expect.stringMatching(/needs a store with transactions/),
  });
});

test('a replay gets fresh attempts and runs once', async () => {
  let broken = true;
  const seen = [];
  const exchange = t.name('events');
  const flaky = handler(
    (value, ctx) => (
      seen.push([ctx.attempt, ctx.envelope.routingKey]),
      broken ? raise(new Error('no')) : value
    ),
    { retry: { attempts: 2, delay: 1 }, match: 'order.*' },
  );
  const app = await t.start(flaky, {
    source: { guarantee: 'exactly-once', bindings: [{ exchange, type: 'topic', routingKey: '#' }] },
  });
  await t.client.publish('order.paid', numbered(1), exchange);
  await app.drain();
  await app.deadLetters();
  await app.source().replayDeadLetters();
  await app.drain();
  expect(await app.deadLetters()).toMatchObject([
    { deaths: 2, attempts: 2, exchange, routingKey: 'order.paid' },
  ]);

  // An interrupted replay leaves the letter in its queue, so the same letter can be replayed twice.
  const [letter] = await t.letters(1);
  broken = false;
  for (let replayCount = 0; replayCount < 2; replayCount++) {
    await t.client.publish(t.dead, [[letter.content, letter.properties]]);
    expect(await app.source().replayDeadLetters()).toEqual({ replayed: 1, failed: [] });
  }
  await app.drain();
  expect(await t.numbers(1)).toEqual([0]);
  expect(seen).toEqual([1, 2, 1, 2, 1].map((attempt) => [attempt, 'order.paid']));
});

test.each([undefined, 'quorum'])(
  'dead letters outlast any number of inspections (queue made by hand: %s)',
  async (type) => {
    if (type) await t.client.declare(t.dead, type);
    await t.feed(range(3).map(() => [Buffer.from('{')]));
    const app = await t.start(handler(() => undefined));
    await app.drain();
    for (let reading = 0; reading < 25; reading++)
      expect(await app.source().listDeadLetters()).toHaveLength(3);
  },
);

test('a dead letter of a newer format is refused, and stays', async () => {
  const app = await t.start(handler(() => undefined));
  await t.client.publish(t.dead, [[{}, { headers: { 'rmq-stream-dead-format': 2 } }]]);
  await expect(app.source().replayDeadLetters()).rejects.toThrow(/format version 2.*Upgrade/);
  expect(await t.letters(1)).toHaveLength(1);
});
