import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { gate, handler, useBroker } from '../support/app.js';
import { exact, stepsFor } from '../support/repartition.js';

const t = useBroker();
const returnMessageId = (_, ctx) => ctx.properties.messageId;
const createMessages = (messageIds, body = {}) =>
  messageIds.map((messageId) => [body, { correlationId: 'conversation', messageId }]);

test('a source dead-letters messages that differ only in messageId, and runs each once on replay', async () => {
  await t.feed(createMessages(['a', 'b', 'c', 'a']), 'quorum');
  const app = await t.start(handler(returnMessageId), {
    source: exact(),
    sink: { guarantee: 'at-least-once' },
  });
  await app.drain();
  expect(await app.status()).toMatchObject({ processed: 1, deadLetters: 2, duplicates: 1 });
  expect(await app.source().replayDeadLetters({ reason: 'id-conflict' })).toMatchObject({
    replayed: 2,
  });
  await t.feed(createMessages(['a', 'b', 'c']));
  await app.drain();
  expect(await t.client.values(t.out, 3)).toEqual(['a', 'b', 'c']);
  expect(await app.status()).toMatchObject({ processed: 3, deadLetters: 2, duplicates: 4 });
});

test('a source drops the second send() with one correlation ID', async () => {
  const app = await t.start(handler(returnMessageId), {
    source: exact(),
    sinks: { input: { queue: t.in } },
  });
  await app.sink('input').send({}, { correlationId: 'order-1' });
  await app.sink('input').send({}, { correlationId: 'order-1' });
  await app.drain();
  expect(await app.status()).toMatchObject({ processed: 1, deadLetters: 0, duplicates: 1 });
});

test.each([
  ['dead-letter', { processed: 1, deadLetters: 1 }],
  ['handle', { processed: 2, deadLetters: 0 }],
])(
  'two replicas that run two message IDs at once drop neither, with onConflict %s',
  async (onConflict, expected) => {
    const bothRunning = gate();
    let callCount = 0;
    const waitForOther = handler(async () => {
      if (++callCount === 2) bothRunning.open();
      await bothRunning.opened;
    });
    const startReplica = () =>
      t.start(waitForOther, {
        source: { ...exact(), prefetch: 1, dedup: { onConflict } },
        checkpoint: {
          store: new PostgresStore({ connectionString: process.env.TEST_POSTGRES_URL }),
        },
      });
    const replicas = [await startReplica(), await startReplica()];
    await t.feed(createMessages(['a', 'b']));
    await bothRunning.opened;
    await Promise.all(replicas.map((replica) => replica.drain()));
    const [first, second] = await Promise.all(replicas.map((replica) => replica.status()));
    expect({
      processed: first.processed + second.processed,
      deadLetters: first.deadLetters + second.deadLetters,
    }).toEqual(expected);
  },
);

test('a repartition keeps the message IDs that were handled', async () => {
  const { repartition, run } = stepsFor(t);
  const stage = handler(returnMessageId);
  const handledMessages = [
    ...createMessages(['a', 'b', 'conversation'], { key: 'first' }),
    ...createMessages(['conversation', 'c'], { key: 'second' }),
  ];
  await t.feed(handledMessages);
  await run(stage, { source: { ...exact(), dedup: { onConflict: 'handle' } } });
  expect(await t.client.values(t.out, 5)).toHaveLength(5);
  expect(await repartition(t.in, '--to', '2', '--key-field', 'key', '--yes')).toMatchObject({
    code: 0,
  });

  await t.client.publish(t.name('in.0'), [
    ...handledMessages,
    ...createMessages(['d'], { key: 'first' }),
    ...createMessages(['e'], { key: 'second' }),
  ]);
  const options = { source: exact(2), sink: { guarantee: 'at-least-once' } };
  await run(stage, options, async (app) => {
    await app.drain();
    expect(await app.status()).toMatchObject({ processed: 0, duplicates: 5, deadLetters: 2 });
    await app.source().replayDeadLetters();
  });
  expect(await t.client.values(t.out, 2)).toEqual(['d', 'e']);
});
