import { crc32 } from 'node:zlib';
import fc from 'fast-check';
import rhea from 'rhea';
import { ByteReader, ByteWriter } from '../../libs/rmq-stream/src/rabbitmq/streams/bytes.js';
import { readChunk } from '../../libs/rmq-stream/src/rabbitmq/streams/chunks.js';
import { FrameSplitter } from '../../libs/rmq-stream/src/rabbitmq/streams/frames.js';
import { readMessage } from '../../libs/rmq-stream/src/rabbitmq/streams/read-message.js';
import { writeMessage } from '../../libs/rmq-stream/src/rabbitmq/streams/write-message.js';

const settings = {
  seed: Number(process.env.PROPERTY_SEED ?? 1),
  numRuns: Number(process.env.PROPERTY_RUNS ?? 500),
};
const check = (...args) => fc.assert(fc.property(...args), settings);
const bytes = (maxLength) => fc.uint8Array({ maxLength }).map((it) => Buffer.from(it));
const text = fc.string({ unit: 'binary', maxLength: 40 });
const scalar = fc.oneof(
  text,
  fc.boolean(),
  fc.constant(null),
  fc.maxSafeInteger(),
  fc.constantFrom(1.5, -(2n ** 63n), 2n ** 62n),
);
const name = fc.stringMatching(/^[a-w]{1,8}$/);
const outputs = fc.record({
  body: bytes(300),
  properties: fc.record(
    {
      ...{
        contentType: name,
        contentEncoding: name,
        correlationId: text,
        messageId: text,
        replyTo: text,
        type: text,
        appId: text,
      },
      deliveryMode: fc.constantFrom(1, 2),
      priority: fc.nat(255),
      timestamp: fc.nat(),
      expiration: fc.nat().map(String),
      headers: fc
        .tuple(
          fc.dictionary(name, scalar),
          fc.dictionary(
            name.map((it) => `x-y${it}`),
            fc.oneof(scalar, fc.array(scalar)),
          ),
        )
        .map(([own, annotations]) => ({ ...own, ...annotations })),
    },
    { requiredKeys: ['deliveryMode'] },
  ),
});

function encode(output) {
  const out = new ByteWriter(1);
  writeMessage(out, output);
  return out.written;
}

function chunkOf(data, entries) {
  const head = new ByteWriter().u8(0x50).u8(0).u16(entries).u32(entries).u64(0).u64(0).u64(40);
  return head.u32(crc32(data)).u32(data.length).u64(0).raw(data).written;
}
const sized = (message) => new ByteWriter().u32(message.length).raw(message).written;

test('a message comes back as it was written, and rhea reads it too', () =>
  check(outputs, ({ body, properties }) => {
    const encoded = encode({ body, properties });
    const message = readMessage(new ByteReader(encoded), 7, 'log');
    expect(message.body.equals(body)).toBe(true);
    expect(message.properties).toEqual({
      ...properties,
      headers: { ...properties.headers, 'x-stream-offset': 7 },
    });
    const other = rhea.message.decode(encoded);
    expect([other.message_id, other.content_type, [...other.body.content]]).toEqual([
      properties.messageId,
      properties.contentType,
      [...body],
    ]);
  }));

test("rhea's compact encodings are read", () =>
  check(text, fc.dictionary(name, fc.oneof(text, fc.integer(), fc.boolean())), (id, headers) => {
    const encoded = rhea.message.encode({
      message_id: id,
      application_properties: headers,
      body: rhea.message.data_sections([Buffer.from('a'), Buffer.from('b')]),
    });
    const { properties, body } = readMessage(new ByteReader(encoded), 0, 'log');
    expect([properties.messageId, properties.headers, String(body)]).toEqual([
      id,
      { ...headers, 'x-stream-offset': 0 },
      'ab',
    ]);
  }));

test('frames do not depend on how the socket cuts them', () =>
  check(
    fc.array(bytes(50)),
    fc.array(fc.integer({ min: 1, max: 60 }), { minLength: 1 }),
    (frames, cuts) => {
      const all = Buffer.concat(frames.map(sized));
      const splitter = new FrameSplitter();
      const found = [];
      for (let at = 0, turn = 0; at < all.length;)
        found.push(...splitter.split(all.subarray(at, (at += cuts[turn++ % cuts.length]))));
      expect(found.map((it) => [...it])).toEqual(frames.map((it) => [...it]));
    },
  ));

test('a chunk with a changed byte or a cut is refused', () =>
  check(outputs, fc.nat(), fc.integer({ min: 1, max: 255 }), (output, place, flip) => {
    const chunk = chunkOf(sized(encode(output)), 1);
    expect(() =>
      readChunk(new ByteReader(chunk.subarray(0, place % chunk.length)), 'log'),
    ).toThrow();
    chunk[48 + (place % (chunk.length - 48))] ^= flip;
    expect(() => readChunk(new ByteReader(chunk), 'log')).toThrow('checksum');
  }));

test('a garbled message keeps its bytes and its offset, and does not touch its neighbour', () => {
  const garbled = fc
    .tuple(outputs, fc.array(fc.tuple(fc.nat(), fc.nat(255)), { minLength: 1, maxLength: 4 }))
    .map(([output, changes]) => {
      const encoded = encode(output);
      for (const [place, value] of changes) encoded[place % encoded.length] = value;
      return encoded;
    });
  const noise = bytes(60).map((it) => Buffer.concat([Buffer.from([0, 0x53, 0x74]), it]));
  const sound = encode({ body: Buffer.from('sound'), properties: {} });
  fc.assert(
    fc.property(fc.oneof(garbled, noise), (message) => {
      const [first, second] = readChunk(
        new ByteReader(chunkOf(Buffer.concat([message, sound].map(sized)), 2)),
        'log',
      ).messages;
      if (first.problem) expect(first.body.equals(message)).toBe(true);
      expect([first.offset, second.offset, String(second.body)]).toEqual([40, 41, 'sound']);
    }),
    { ...settings, numRuns: 10 * settings.numRuns },
  );
});

test.each([
  ['a count that its bytes cannot hold', 'f0ffffffffffffffff40', /longer than its bytes/],
  ['deep nesting', '00'.repeat(100_000), /nested more than 100 deep/],
])('a value with %s is refused', (_, hex, problem) => {
  expect(() => readMessage(new ByteReader(Buffer.from(`005371${hex}`, 'hex')), 0, 'log')).toThrow(
    problem,
  );
});
