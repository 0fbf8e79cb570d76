// Header values and IDs that a JavaScript number or string cannot hold.
import { connect } from 'amqplib';
import old from 'amqplib-0.10';
import { NonRetryableError } from 'nestjs-rmq-stream';
import { handler, QUEUE_TYPES, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const NANOS = 1798761600000000001n;
const BINARY = Buffer.from([0xc3, 0x28, 0xff, 0x00, 0xfe, 0x80]);
const long = (value) => ({ '!': 'long', value });
const EXACT = { nanos: NANOS, small: 7, list: [{ low: -NANOS }], trace: BINARY };

const STAND_IN = '~'.repeat(BINARY.length);

/** Sends `bytes` as text wherever the properties have the stand-in, as some clients do and amqplib cannot. */
async function feedBinary(bytes, properties) {
  const model = await connect(t.url);
  const channel = await model.createConfirmChannel();
  const { stream } = model.connection;
  const write = stream.write.bind(stream);
  stream.write = (chunk) => {
    while (chunk.includes(STAND_IN)) bytes.copy(chunk, chunk.indexOf(STAND_IN));
    return write(chunk);
  };
  channel.sendToQueue(t.in, Buffer.from('{}'), properties);
  await channel.waitForConfirms();
  await model.close();
}

test.each(QUEUE_TYPES)(
  'headers stay exact through a dead letter, its replay and a staged sink (%s)',
  async (type) => {
    await t.client.declare(t.in, type);
    const headers = {
      nanos: long(NANOS),
      small: long(7),
      list: [{ low: long(-NANOS) }],
      trace: STAND_IN,
    };
    await feedBinary(BINARY, { correlationId: 'id', headers });
    const seen = [];
    const forward = handler((value, ctx) => {
      const { nanos, small, list, trace } = ctx.properties.headers;
      if (seen.push(ctx.properties.headers) === 1) throw new NonRetryableError('not yet');
      ctx.emit('out', value, { headers: { nanos, small, list, trace } });
    });
    const next = handler((_, ctx) => void seen.push(ctx.properties.headers), {
      source: 'next',
      sink: undefined,
    });
    const app = await t.start([forward, next], {
      source: { guarantee: 'exactly-once' },
      sources: { next: { queue: t.out } },
    });
    expect(await app.deadLetters()).toMatchObject([{ properties: { headers: EXACT } }]);
    await app.source().replayDeadLetters();
    await until(() => seen.length === 3);
    expect(seen).toMatchObject([EXACT, EXACT, EXACT]);
  },
);

test('neighbouring 64-bit IDs in a header are told apart', async () => {
  await t.feed([0n, 1n, 0n].map((step) => [{ n: 0 }, { headers: { id: long(NANOS + step) } }]));
  const app = await t.start(
    handler((_, ctx) => ctx.id),
    {
      source: {
        guarantee: 'exactly-once',
        dedup: { id: (_, { properties }) => properties.headers.id },
      },
    },
  );
  await app.drain();
  expect(await t.client.values(t.out, 2)).toEqual([String(NANOS), String(NANOS + 1n)]);
});

test.each(['correlationId', 'messageId'])('a binary %s tells messages apart', async (id) => {
  const ids = [0x80, 0x81, 0x80].map((last) => Buffer.from([0, 0, 0, 0, 0, last]));
  const around = { contentType: 'text/json', priority: 1, replyTo: 'r', expiration: '600000' };
  await t.client.declare(t.in);
  for (const bytes of ids) await feedBinary(bytes, { ...around, persistent: true, [id]: STAND_IN });
  const app = await t.start(
    handler((_, ctx) => ctx.id),
    { source: { guarantee: 'exactly-once', dedup: { id } } },
  );
  await app.drain();
  expect(await t.client.values(t.out, 2)).toEqual(['base64:AAAAAACA', 'base64:AAAAAACB']);
});

test('inputs with the same garbled ID give outputs that the next stage does not take for repeats', async () => {
  await t.feed([0, 1].map(() => [{}, { correlationId: 'id-\ufffd' }]));
  await t.start(handler((value) => value));
  const [first, second] = await t.client.take(t.out, 2);
  expect(first.properties.correlationId).not.toBe(second.properties.correlationId);
});

test('values are exact on a connection from an older amqplib too', async () => {
  await t.client.declare(t.in);
  await feedBinary(BINARY, { correlationId: STAND_IN, headers: { nanos: long(NANOS) } });
  await t.start(
    handler((_, ctx) => [ctx.id, String(ctx.properties.headers.nanos)]),
    { connection: { connect: () => old.connect(t.url) } },
  );
  expect(await t.client.values(t.out, 1)).toEqual([['base64:wyj/AP6A', String(NANOS)]]);
});

test('dedup.id may give bytes, and is refused if it garbles them', async () => {
  await t.feed(
    [0x80, 0x81].flatMap((byte) =>
      [false, true].map((garble) => [{ garble }, { headers: { id: Buffer.from([byte]) } }]),
    ),
  );
  const id = ({ garble }, { properties: { headers } }) => (garble ? `${headers.id}` : headers.id);
  const app = await t.start(
    handler((_, ctx) => ctx.id),
    { source: { guarantee: 'exactly-once', dedup: { id } } },
  );
  await app.drain();
  expect(await t.client.values(t.out, 2)).toEqual(['base64:gA==', 'base64:gQ==']);
  const garbled = { dead: { reason: 'missing-id', error: expect.stringMatching(/garbled/) } };
  expect(await t.letters(2)).toMatchObject([garbled, garbled]);
});

test.each([false, true])('the next stage reads the same headers with pack: %s', async (pack) => {
  const seen = [];
  const app = await t.start(
    handler((_, ctx) => void seen.push(ctx.properties.headers), { sink: undefined }),
    { sink: { queue: t.in, pack } },
  );
  await app.sink().send({}, { headers: { stated: long(2), small: 5n, nanos: long(NANOS) } });
  await until(() => seen.length === 1);
  expect(seen).toEqual([{ stated: 2, small: 5, nanos: NANOS }]);
});

test('a bigint past 64 bits is refused', async () => {
  const app = await t.start(handler((value) => value));
  await expect(app.sink().send({}, { headers: { big: 2n ** 63n } })).rejects.toThrow(
    /"big" has a value that AMQP cannot carry/,
  );
});
