import { randomUUID } from 'node:crypto';
import {
  CheckpointService,
  getSinkToken,
  getSourceToken,
  NonRetryableError,
} from 'nestjs-rmq-stream';
import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { handler } from '../support/app.js';
import { startHarness } from '../support/harness.js';

const DELAY_MS = 10_000;
const BODY = { command: 'ship' };
const returnMessageId = (_, ctx) => ctx.properties.messageId ?? 'none';
let streams;
afterEach(() => streams.close());

/** Sends one body under one correlation ID, once for each message ID or set of properties. */
async function sendCopies(...copies) {
  for (const copy of copies) {
    const properties = typeof copy === 'string' ? { messageId: copy } : copy;
    streams.send('in', BODY, { correlationId: 'conversation', ...properties });
  }
  await streams.settled();
}

const listOutputIds = () =>
  streams.messages('out').map(({ properties }) => properties.correlationId);
const listDeadLetters = async (source = 'in') =>
  (await streams.deadLetters(source)).map(
    (deadLetter) => `${deadLetter.reason} ${deadLetter.properties.messageId}`,
  );
const getCounts = async (source = 'in') => {
  const statuses = await streams.module.get(CheckpointService).status();
  const { processed, duplicates, deadLetters } = statuses[source];
  return { processed, duplicates, deadLetters };
};

async function replayDeadLetters() {
  await streams.module.get(getSourceToken('in')).replayDeadLetters();
  await streams.settled();
}

describe('an exactly-once source without dedup.id', () => {
  const withHeader = (name) => [name, { headers: { [name]: 'a' } }, { headers: { [name]: 'b' } }];
  test.each([
    ['messageId', { messageId: 'a' }, { messageId: 'b' }],
    ['messageId, the first being the correlation ID', 'conversation', 'b'],
    ['messageId, the second being the correlation ID', 'a', 'conversation'],
    ['messageId, the first having none', {}, 'b'],
    withHeader('NServiceBus.MessageId'),
  ])('dead-letters a message that differs only in %s', async (_, first, second) => {
    streams = await startHarness(handler(returnMessageId));
    await sendCopies(first, first, second, first);
    expect(await getCounts()).toEqual({ processed: 1, duplicates: 2, deadLetters: 1 });
    expect(await streams.deadLetters('in')).toMatchObject([
      { reason: 'id-conflict', error: expect.stringContaining("dedup.id: 'messageId'") },
    ]);
  });

  test('drops a copy that differs only in delivery metadata', async () => {
    streams = await startHarness(handler(returnMessageId));
    const headers = {
      'x-death': [{ count: 1 }],
      'x-delivery-count': 2,
      traceparent: '00-1-2-01',
      'rmq-stream-stage': 'epoch',
      'NServiceBus.TimeSent': 'later',
    };
    await sendCopies('a', { messageId: 'a', timestamp: 5, headers });
    expect(await getCounts()).toEqual({ processed: 1, duplicates: 1, deadLetters: 0 });
  });

  test('runs each replayed id-conflict once, with its own dead-letter ID and output ID', async () => {
    streams = await startHarness(handler(returnMessageId));
    await sendCopies('a', 'b', 'c', {});
    expect(new Set((await streams.deadLetters('in')).map(({ id }) => id)).size).toBe(3);
    await streams.restart();
    await replayDeadLetters();
    await sendCopies('a', 'b', 'c', {});
    expect(streams.outputs('out')).toEqual(['a', 'b', 'c', 'none']);
    expect(new Set(listOutputIds()).size).toBe(4);
    expect(await listDeadLetters()).toEqual([]);
  });

  test.each([
    [{ onConflict: 'handle' }, ['a', 'b', 'none']],
    [{ onConflict: 'drop' }, ['a']],
    [{ id: 'correlationId' }, ['a']],
  ])('with dedup %j handles %j, also after a restart', async (dedup, expected) => {
    streams = await startHarness(handler(returnMessageId), { source: { dedup } });
    await sendCopies('a', 'b', {}, 'b', {});
    await streams.restart();
    await sendCopies({}, 'b', 'a');
    expect(streams.outputs('out')).toEqual(expected);
    expect(new Set(listOutputIds()).size).toBe(expected.length);
    expect(await listDeadLetters()).toEqual([]);
  });

  test('has seen the ID of a dead letter, and runs the next message of its conversation', async () => {
    const failFirst = (value, ctx) => {
      if (ctx.properties.messageId === 'a') throw new NonRetryableError('invalid');
      return returnMessageId(value, ctx);
    };
    streams = await startHarness(handler(failFirst));
    await sendCopies('a');
    expect(await streams.module.get(CheckpointService).hasSeen('in', 'conversation')).toBe(true);
    await sendCopies('b');
    await replayDeadLetters();
    expect(streams.outputs('out')).toEqual(['b']);
    expect(await listDeadLetters()).toEqual(['handler-failed a']);
  });

  describe.each([
    ['in the broker', {}],
    ['in the store', { key: () => 'key' }],
  ])('while a delayed retry waits %s', (_, options) => {
    const failOnce = (value, ctx) => {
      if (ctx.attempt === 1) throw new Error('unavailable');
      return returnMessageId(value, ctx);
    };
    const retry = { attempts: 1, delayed: [DELAY_MS] };

    test.each([
      ['dead-letter', ['a'], ['id-conflict b', 'id-conflict undefined']],
      ['handle', ['a', 'b', 'none'], []],
    ])('onConflict %s applies to other message IDs', async (onConflict, outputs, deadLetters) => {
      streams = await startHarness(handler(failOnce, { retry, ...options }), {
        source: { dedup: { onConflict } },
      });
      await sendCopies('a', 'b', {}, 'a');
      await streams.restart();
      await sendCopies('a');
      await streams.advance(4 * DELAY_MS);
      await sendCopies(...outputs.map((properties) => (properties === 'none' ? {} : properties)));
      expect(streams.outputs('out')).toEqual(outputs);
      expect(await listDeadLetters()).toEqual(deadLetters);
    });
  });

  test('runs a message again after forget(), whichever message had the ID first', async () => {
    streams = await startHarness(handler(returnMessageId), {
      source: { dedup: { onConflict: 'handle' } },
    });
    await sendCopies('a', 'b');
    expect(await streams.module.get(CheckpointService).forget('in', 'conversation')).toBe(true);
    await sendCopies('b', 'b');
    expect(streams.outputs('out')).toEqual(['a', 'b', 'b']);
  });

  test('judges the sources of a named state separately', async () => {
    const options = { key: () => 'key', state: { name: 'shared', initial: 0 } };
    const exact = { guarantee: 'exactly-once' };
    streams = await startHarness(
      ['in', 'other'].map((source) => handler(returnMessageId, { ...options, source })),
      { sources: { in: exact, other: exact } },
    );
    await sendCopies('a', 'b');
    streams.send('other', BODY, { correlationId: 'conversation', messageId: 'b' });
    await streams.settled();
    expect(streams.outputs('out')).toEqual(['a', 'b']);
    expect(await listDeadLetters()).toEqual(['id-conflict b']);
  });

  test('compares the message IDs of Spring batches', async () => {
    streams = await startHarness(handler(returnMessageId));
    const batch = Buffer.from('\0\0\0\x011\0\0\0\x011');
    const headers = { springBatchFormat: 'lengthHeader4' };
    for (const messageId of ['a', 'a', 'b']) {
      streams.send('in', batch, { correlationId: 'conversation', messageId, headers });
    }
    await streams.settled();
    expect(await getCounts()).toEqual({ processed: 2, duplicates: 2, deadLetters: 2 });
  });
});

describe.each(['exactly-once', 'at-least-once'])('the output IDs of an %s source', (guarantee) => {
  const source = { guarantee };

  test('differ for inputs that differ only in messageId, and not for a duplicate', async () => {
    const dedup = guarantee === 'exactly-once' ? { onConflict: 'handle' } : undefined;
    streams = await startHarness(handler(returnMessageId), { source: { ...source, dedup } });
    await sendCopies('a', 'b', 'a');
    expect(new Set(listOutputIds()).size).toBe(2);
  });

  test.each([undefined, 'conversation'])(
    'are those of earlier releases when messageId is %s',
    async (messageId) => {
      streams = await startHarness(handler(returnMessageId), { source });
      await sendCopies({ messageId });
      expect(listOutputIds()).toEqual(['XbXI5Fqn1d1VWJJveyPXfk.diBpvA.0']);
    },
  );
});

describe.each([false, true])('the next source after a sink with pack: %s', (pack) => {
  const startPipeline = (firstHandler, dedup = undefined) =>
    startHarness([handler(firstHandler), handler(() => 1, { source: 'next', sink: 'side' })], {
      sources: {
        in: { guarantee: 'exactly-once', dedup: { id: 'messageId' } },
        next: { queue: 'middle', guarantee: 'exactly-once', dedup },
      },
      sink: { queue: 'middle', pack },
      checkpoint: { store: new PostgresStore({ connectionString: 'postgres://127.0.0.1:1/none' }) },
    });
  const order = { correlationId: 'order-1' };
  const emitOrder = (value, ctx) => ctx.emit('out', value, order);
  const getSink = () => streams.module.get(getSinkToken('out'));
  const producers = {
    'send()': () => getSink().send(BODY, order),
    'sendOnCommit()': () => streams.transaction((tx) => getSink().sendOnCommit(tx, BODY, order)),
    'ctx.emit()': () => sendCopies(randomUUID()),
  };

  describe.each(Object.entries(producers))('given two calls of %s', (_, produce) => {
    test.each([
      [undefined, { processed: 1, duplicates: 1, deadLetters: 0 }],
      [{ id: 'messageId' }, { processed: 2, duplicates: 0, deadLetters: 0 }],
    ])('with one correlationId and dedup %j, counts %j', async (dedup, expected) => {
      streams = await startPipeline(emitOrder, dedup);
      await produce();
      await produce();
      await streams.advance(DELAY_MS);
      expect(await getCounts('next')).toEqual(expected);
    });
  });

  test('dead-letters the second of two send() calls that state different message IDs', async () => {
    streams = await startPipeline(emitOrder);
    await getSink().send(BODY, { ...order, messageId: 'a' });
    await getSink().send(BODY, { ...order, messageId: 'b' });
    await streams.settled();
    expect(await listDeadLetters('next')).toEqual(['id-conflict b']);
  });

  test("dead-letters the second of two equal outputs that forward their inputs' correlation ID", async () => {
    streams = await startPipeline((value, ctx) =>
      ctx.emit('out', value, { correlationId: ctx.properties.correlationId }),
    );
    await sendCopies('a', 'b');
    expect(await getCounts('next')).toEqual({ processed: 1, duplicates: 0, deadLetters: 1 });
  });
});
