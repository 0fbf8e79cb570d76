// What messages look like over the stream protocol, whoever writes or reads them.
import { gzipSync } from 'node:zlib';
import fc from 'fast-check';
import rhea from 'rhea';
import { handler, range, useBroker } from '../support/app.js';
import { usePrivateBroker } from '../support/private-broker.js';
import { streamApps } from '../support/stream-apps.js';
import { appendEntries as appendToStream, readEntries } from '../support/stream-protocol.js';
import { until } from '../support/wait.js';

const broker = usePrivateBroker({ streams: true, impatient: false });
const t = useBroker(() => broker.url);
const { over, start, read } = streamApps(t, broker);

async function appendEntries(entries) {
  await t.client.declare(t.in, 'stream');
  await appendToStream(broker.streamPort, t.in, entries);
}
const u32 = (value) => Buffer.from(value.toString(16).padStart(8, '0'), 'hex');
const sized = (bytes) => Buffer.concat([u32(bytes.length), bytes]);
const entryOf = (n, more = {}) =>
  sized(
    rhea.message.encode({ body: rhea.message.data_section(Buffer.from(`{"n":${n}}`)), ...more }),
  );
function batchOf(entries, compression = 0, compress = (bytes) => bytes) {
  const whole = Buffer.concat(entries);
  return Buffer.concat([
    Buffer.from([0x80 | (compression << 4), 0, entries.length]),
    u32(whole.length),
    sized(compress(whole)),
  ]);
}

const PROPERTIES = {
  contentType: 'application/json',
  contentEncoding: 'utf-8',
  priority: 3,
  correlationId: 'é-1',
  messageId: 'm-1',
  replyTo: 'answers to/me',
  timestamp: 1_700_000_000,
  type: 'order.placed',
  appId: 'shop',
  headers: {
    text: 'ü',
    empty: '',
    small: -5,
    large: 2 ** 40,
    fraction: 1.5,
    yes: true,
    nothing: null,
    bytes: Buffer.from([0xff, 0]),
    at: { '!': 'timestamp', value: 1_700_000_000 },
    dropped: [1],
    'x-list': [1, 'two', { three: 3 }],
  },
};

const SEED = Number(process.env.PROPERTY_SEED ?? 1);
const text = fc.string({ unit: 'grapheme', maxLength: 8 });
const typedValue = (type, value) => value.map((item) => ({ '!': type, value: item }));
const scalar = fc.oneof(
  text,
  fc.boolean(),
  fc.maxSafeInteger(),
  fc.constantFrom(null, 1.5, 127, 128, -129, 2 ** 15, 2 ** 31, 2n ** 62n, Buffer.from([0xff, 1])),
  typedValue('timestamp', fc.nat()),
  ...'byte short int long unsignedbyte unsignedshort unsignedint float double'
    .split(' ')
    .map((type) => typedValue(type, fc.nat(127))),
);
const headerValue = fc.oneof(scalar, fc.array(scalar, { maxLength: 3 }), fc.record({ a: scalar }));
const headerName = fc.constantFrom(
  ...['a', 'b', 'é', 'x-a', 'x-b', 'x-death', 'x-opt-deaths', 'x-stream-offset'],
  ...['x-exchange', 'x-routing-key'],
);
const id = fc.oneof(
  text,
  fc.uuid().map((uuid) => `urn:uuid:${uuid}`),
  fc.uuid().map((uuid) => `urn:uuid:${uuid.toUpperCase()}`),
);
/** Seeded random properties, after those of the example. */
const SAMPLES = [
  { ...PROPERTIES, expiration: '600000', userId: 'guest' },
  ...fc.sample(
    fc.record(
      {
        correlationId: id,
        messageId: id,
        replyTo: text,
        type: text,
        appId: text,
        priority: fc.nat(255),
        timestamp: fc.nat(),
        deliveryMode: fc.constantFrom(1, 2),
        expiration: fc.nat().map(String),
        headers: fc.dictionary(headerName, headerValue, { maxKeys: 4, noNullPrototype: true }),
      },
      { requiredKeys: ['messageId', 'correlationId'], noNullPrototype: true },
    ),
    { seed: SEED, numRuns: 150 },
  ),
];

/** Expects that a handler gets the same `count` messages over both protocols, and returns them. */
async function expectSameInputs(count) {
  const readOver = async (streamPort, reader) => {
    const inputs = [];
    const recordInput = handler((_, { properties, envelope, body, id }) => {
      const { exchange, routingKey } = envelope;
      inputs.push({ properties, exchange, routingKey, body: [...body], id });
    });
    const source = { stream: { reader } };
    await (await t.start(recordInput, over(streamPort, { source }))).drain();
    return inputs;
  };
  const overAmqp = await readOver(undefined, 'a');
  expect(overAmqp).toHaveLength(count);
  expect(await readOver(broker.streamPort, 'b')).toEqual(overAmqp);
  return overAmqp;
}

describe('a handler gets the same message over both protocols', () => {
  test('from a stream client', async () => {
    const { types } = rhea;
    const sections = [
      { message_id: 7, application_properties: { a: 1 } },
      { correlation_id: types.wrap_uuid(Buffer.alloc(16, 1)), durable: true },
      { message_id: types.wrap_binary(Buffer.from([0xff])), priority: 9 },
      { message_id: 'm'.repeat(256), correlation_id: types.wrap_binary(Buffer.from('text')) },
      { body: '{"n":2}', ttl: 5, subject: 'subject', to: 'address', group_id: 'group' },
      { reply_to: '/queues/a%20b+c', creation_time: new Date(1_700_000_000_999) },
      { reply_to: '/queues/100%' },
      { reply_to: '/exchanges/a/b', user_id: 'someone' },
      { message_annotations: { 'x-opt-rabbitmq-received-time': new Date(1_700_000_000_123) } },
      { message_annotations: { 'x-a': 1 }, application_properties: { 'x-a': 2 } },
      { message_annotations: { 'x-cc': ['a'], 'x-routing-key': 'b', 'x-opt-deaths': 'text' } },
    ];
    const encodeBare = (...parts) => sized(Buffer.concat(parts));
    const data = Buffer.from('005375a0027b7d', 'hex');
    const encodeAnnotations = (annotations) => {
      const writer = new (types as any).Writer();
      writer.write(types.wrap_described(types.wrap_symbolic_map(annotations), 0x72));
      return writer.toBuffer();
    };
    const entries = [
      ...sections.map((section, n) => entryOf(n, section)),
      // Most clients write no header section. RabbitMQ 3.12 wrote annotations in its place.
      encodeBare(data),
      encodeBare(
        encodeAnnotations({
          'x-basic-delivery-mode': types.wrap_ubyte(2),
          'x-basic-priority': types.wrap_ubyte(3),
          'x-basic-expiration': '1000',
        }),
        data,
      ),
    ];
    await appendEntries(entries);
    await expectSameInputs(entries.length);
  });

  test('from an AMQP client', async () => {
    const exchange = t.name('events');
    await t.client.declare(t.in, 'stream');
    await t.client.use(async (channel) => {
      await channel.assertExchange(exchange, 'fanout');
      await channel.bindQueue(t.in, exchange, '');
    });
    const app = await t.start([], {
      sources: { in: undefined },
      sink: { exchange, routingKey: 'a.key' },
    });
    await Promise.all(SAMPLES.map((properties) => app.sink().send({}, properties)));
    await t.client.publish('a.key', [[{}, { CC: ['b'], BCC: ['c'] }]], exchange);
    await expectSameInputs(SAMPLES.length + 1);
  });

  test('that the broker has dead-lettered twice', async () => {
    const [first, second] = [t.name('first'), t.name('second')];
    const deadLetterTo = (queue) => ({
      'x-dead-letter-exchange': '',
      'x-dead-letter-routing-key': queue,
    });
    await t.client.declare(t.in, 'stream');
    await t.client.declare(second, 'classic', { ...deadLetterTo(t.in), 'x-message-ttl': 0 });
    await t.client.declare(first, 'classic', deadLetterTo(second));
    await t.client.publish(first, [[{}, { expiration: '1' }]]);
    await read(t.in, 1);
    const [{ properties }] = await expectSameInputs(1);
    expect(properties.headers['x-death']).toMatchObject([
      { queue: second },
      { queue: first, 'original-expiration': '1' },
    ]);
  });
});

/** Converts rhea's typed value to plain data that keeps the AMQP type, but not the width of its encoding. */
function describeTyped({ type, value }) {
  const name = type.name.replace(/^Small|(0|8|32)$/, '').toLowerCase();
  if (['boolean', 'true', 'false'].includes(name)) {
    return ['boolean', Boolean(value)];
  }
  if (!Array.isArray(value)) {
    return [name, value];
  }
  const items = value.map(describeTyped);
  if (name !== 'map') {
    return items;
  }
  const entries = range(items.length / 2).map((at) => [items[2 * at][1], items[2 * at + 1]]);
  return Object.fromEntries(entries);
}

/** Returns the typed sections of an entry that hold headers and IDs. */
function decodeSections(entry) {
  const reader = new (rhea.types as any).Reader(entry);
  const sections = {};
  while (reader.remaining()) {
    const section = reader.read();
    sections[section.descriptor.value] = describeTyped(section);
  }
  // The broker adds the route. A message without one is delivered with the same route.
  const annotations = { ...sections[0x72], 'x-exchange': undefined, 'x-routing-key': undefined };
  // A list may omit its trailing nulls.
  const properties = sections[0x73].flatMap((field, index) =>
    field[0] === 'null' ? [] : [[index, field]],
  );
  return { annotations, properties, application: sections[0x74] };
}

test('send() writes the same message over both protocols, for AMQP and stream clients', async () => {
  for (const streamPort of [undefined, broker.streamPort]) {
    const app = await t.start([], over(streamPort, { sources: { in: undefined } }));
    await Promise.all(SAMPLES.map((properties) => app.sink().send({ n: 1 }, properties)));
  }
  const count = SAMPLES.length;
  const messages = (await read(t.out, 2 * count)).map(({ content, properties, fields }) => ({
    ...{ ...properties, headers: { ...properties.headers, 'x-stream-offset': 0 } },
    ...{ body: String(content), exchange: fields.exchange, routingKey: fields.routingKey },
  }));
  expect(messages[0]).toMatchObject({ appId: 'shop', headers: { large: 2 ** 40 } });
  expect(messages.slice(count)).toEqual(messages.slice(0, count));
  const entries = (await readEntries(broker.streamPort, t.out, 2 * count)).map(decodeSections);
  expect(entries.slice(count)).toEqual(entries.slice(0, count));
});

test('outputs with x-stream-filter-value reach a consumer that filters on it', async () => {
  const app = await start(
    handler((value, ctx) => {
      const headers = value.n % 2 === 0 ? { 'x-stream-filter-value': 'é' } : {};
      ctx.emit('out', value, { headers });
    }),
  );
  await t.feed(range(200).map((n) => [{ n }]));
  await app.drain();
  await app.sink().send({ n: 200 }, { headers: { 'x-stream-filter-value': 'é' } });
  const readFiltered = (filter, isComplete) =>
    t.client.use(async (channel) => {
      const numbers = [];
      await channel.prefetch(1000);
      await channel.consume(t.out, ({ content }) => numbers.push(JSON.parse(content).n), {
        arguments: { 'x-stream-offset': 'first', 'x-stream-filter': filter },
      });
      await channel.prefetch(1000);
      await until(() => isComplete(numbers), `the outputs for the filter ${filter}`, 20_000);
      return numbers;
    });
  // The broker filters whole chunks, so other messages arrive too.
  const numbers = await readFiltered('é', (received) => received.includes(200));
  expect(numbers.filter((n) => n % 2 === 0)).toEqual(range(101).map((n) => 2 * n));
  await app.sink().send({ n: 201 }, { headers: { 'x-stream-filter-value': 'other' } });
  expect(await readFiltered('other', (received) => received.includes(201))).toEqual([201]);
});

test('reads sub-entry batches from any offset, and keeps what it cannot read as letters', async () => {
  await appendEntries([
    batchOf(range(3).map((n) => entryOf(n))),
    batchOf(
      range(2, 3).map((n) => entryOf(n)),
      1,
      gzipSync,
    ),
    batchOf(
      range(2, 5).map((n) => entryOf(n)),
      2,
    ),
    sized(Buffer.from('raw bytes')),
    entryOf(8),
  ]);
  const offsets = handler((value, ctx) => ({
    ...value,
    offset: ctx.properties.headers['x-stream-offset'],
  }));
  const app = await start(offsets, {
    source: { guarantee: 'exactly-once', stream: { from: 1 } },
    sink: {},
  });
  await app.drain();
  expect(await t.client.values(t.out, 5)).toEqual([1, 2, 3, 4, 8].map((n) => ({ n, offset: n })));
  const letters = await t.letters(2);
  expect(letters.map(({ dead }) => dead.error)).toEqual([
    expect.stringMatching(/2 messages.*Snappy/),
    expect.stringMatching(/not in AMQP 1.0/),
  ]);
  expect(String(letters[1].content)).toBe('raw bytes');
  expect((await app.status()).inFlight).toBe(0);
});
