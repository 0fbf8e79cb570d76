import { crc32 } from 'node:zlib';
import { inspect } from 'node:util';
import fc from 'fast-check';
import { parseJson, stringifyJson } from '../../libs/rmq-stream/src/codecs/json.js';
import { pack, unpack } from '../../libs/rmq-stream/src/codecs/packs.js';
import { usualProperties } from '../../libs/rmq-stream/src/codecs/usual-properties.js';
import { readMark, writeMark } from '../../libs/rmq-stream/src/state/pack-marks.js';
import { topicMatcher, topicsOverlap } from '../../libs/rmq-stream/src/core/topic.js';
import {
  Assembler,
  messagesOf,
  splitRefused,
} from '../../libs/rmq-stream/src/dead-letters/parts.js';
import {
  assertStorable,
  decodeStored,
  encodeExactly,
} from '../../libs/rmq-stream/src/state/storable.js';

fc.configureGlobal({ seed: Number(process.env.PROPERTY_SEED ?? 1), numRuns: 300 });
const check = (...args) => fc.assert(fc.property(...args));
const bytes = (maxLength = 60) => fc.uint8Array({ maxLength }).map((array) => Buffer.from(array));
const envelope = { exchange: '', routingKey: '', redelivered: false };

describe('JSON', () => {
  test('reads and writes as the built-in does, where no integer is unsafe', () =>
    check(
      fc.json({ stringUnit: 'binary' }),
      fc.stringMatching(/^[\\" ]{0,3}\d{16,20}$/),
      (text, digits) => {
        const both = `[${text},${JSON.stringify(digits)}]`;
        fc.pre(!/[[:,]-?\d{16,}[,\]}]/.test(both));
        expect(stringifyJson(parseJson(both))).toBe(JSON.stringify(JSON.parse(both)));
      },
    ));

  test('keeps every integer digit for digit', () =>
    check(fc.bigInt(), fc.string(), fc.constantFrom('', ' ', '\r\n'), (integer, name, space) => {
      const text = `{${JSON.stringify(`k${name}`)}:${space}[${integer},0.12345678901234568]}`;
      const [value] = parseJson(text)[`k${name}`];
      expect([BigInt(value), typeof value]).toEqual([
        integer,
        Number.isSafeInteger(Number(integer)) ? 'number' : 'bigint',
      ]);
      expect(stringifyJson(parseJson(text))).toBe(
        text.replace(`:${space}[${integer},0.1`, `:[${integer},0.1`),
      );
    }));

  test('takes a large whole number with a point for an integer', () => {
    expect(parseJson('[9007199254740993.00]')).toEqual([9007199254740993n]);
  });

  test('refuses nesting past 1000, both ways', () => {
    const nested = (depth) => '['.repeat(depth) + ']'.repeat(depth);
    expect(stringifyJson(parseJson(nested(1000)))).toBe(nested(1000));
    expect(() => parseJson(nested(1001))).toThrow('more than 1000 deep');
    expect(() => stringifyJson(JSON.parse(nested(1001)))).toThrow('more than 1000 deep');
  });

  test('refuses an integer of over 4096 digits', () => {
    expect(() => parseJson('9'.repeat(4097))).toThrow('over 4096 digits');
  });
});

describe('packs', () => {
  const records = fc.array(
    fc.record({
      routingKey: fc.constantFrom('a', 'b'),
      body: fc.oneof(
        bytes(),
        fc.nat(40_000).map((size) => Buffer.alloc(size, 1)),
      ),
      properties: fc.record({
        correlationId: fc.string(),
        messageId: fc.string(),
        headers: fc.record({ bytes: bytes(), n: fc.integer() }),
      }),
    }),
    { minLength: 1 },
  );
  const flat = ({ body, properties }) => [
    body.toString('base64'),
    properties.messageId,
    properties.headers.n,
    [...properties.headers.bytes],
  ];

  test('give back every record, in order within its routing key', () =>
    check(records, (outputs) => {
      const packs = [...pack(outputs).keys()];
      for (const key of ['a', 'b']) {
        const own = ({ routingKey }) => routingKey === key;
        expect(
          packs
            .filter(own)
            .flatMap((it) => unpack({ ...it, envelope }))
            .map(flat),
        ).toEqual(outputs.filter(own).map(flat));
      }
    }));

  test('refuse any changed byte and any cut', () =>
    check(
      records,
      fc.nat(),
      fc.integer({ min: 1, max: 255 }),
      fc.boolean(),
      (outputs, place, flip, cut) => {
        const [{ body, properties }] = pack(outputs).keys();
        const damaged = Buffer.from(cut ? body.subarray(0, place % body.length) : body);
        if (!cut) damaged[place % body.length] ^= flip;
        expect(() => unpack({ body: damaged, properties, envelope })).toThrow('damaged');
      },
    ));

  test('name each record that has no ID, and keep every other property', () => {
    const properties = fc.oneof(
      fc
        .option(fc.string(), { nil: undefined })
        .map((cause) => usualProperties('application/json', undefined, cause)),
      fc.record(
        { correlationId: fc.uuid(), messageId: fc.uuid(), type: fc.string() },
        { requiredKeys: [] },
      ),
    );
    check(fc.array(properties), (all) => {
      const outputs = [{}, ...all].map((it) => ({
        routingKey: '',
        body: Buffer.alloc(0),
        properties: it,
      }));
      const [whole] = pack(outputs).keys();
      const named = outputs.map(({ properties: it }, index) => {
        const id = `${whole.properties.messageId}#${index}`;
        return { ...it, correlationId: it.correlationId ?? id, messageId: it.messageId ?? id };
      });
      expect(unpack({ ...whole, envelope }).map((it) => it.properties)).toEqual(named);
    });
  });

  test('have a mark that gives back just the records that are settled', () =>
    check(fc.array(fc.constantFrom(0, 2), { maxLength: 50 }), (states) => {
      expect([...readMark(writeMark(Uint8Array.from(states)), states.length)]).toEqual(states);
    }));

  test('take no noise for records, even under a right checksum', () =>
    check(bytes(200), fc.constantFrom(1, 2), (body, format) => {
      const headers = { 'rmq-stream-pack': format, 'rmq-stream-pack-crc': crc32(body) };
      expect(() => unpack({ body, properties: { headers }, envelope })).toThrow();
    }));

  test('of Spring give back every body, and refuse a cut inside one', () =>
    check(fc.array(bytes(), { minLength: 1 }), (bodies) => {
      const body = Buffer.concat(
        bodies.flatMap((one) => [Buffer.from([0, 0, 0, one.length]), one]),
      );
      const open = (batch) =>
        unpack({
          body: batch,
          properties: { headers: { springBatchFormat: 'lengthHeader4' } },
          envelope,
        });
      expect(open(body).map((it) => it.body)).toEqual(bodies);
      expect(() => open(body.subarray(0, -1))).toThrow('middle of a record');
    }));
});

test('a dead letter reads back whole, in one message or from parts in any order', () => {
  const names = fc.constantFrom(
    'CC',
    'x-death',
    'x-delivery-count',
    'rmq-stream-dead-reason',
    'plain',
    'other',
  );
  const properties = fc.record({
    headers: fc.dictionary(names, fc.array(fc.string())),
    expiration: fc.constant('5'),
    correlationId: fc.string(),
  });
  check(
    bytes(300),
    properties,
    fc.option(fc.integer({ min: 20, max: 200 })),
    fc.nat(),
    (body, original, sizeLimit, turn) => {
      const details = {
        id: 'id',
        kind: 'message',
        reason: 'timeout',
        error: 'e',
        attempts: 1,
        deaths: 1,
        failedAt: '',
        queue: 'q',
        exchange: '',
        routingKey: 'k',
      };
      const [whole] = messagesOf({ ...details, body, properties: original }, 'dead');
      const parts = sizeLimit ? splitRefused(whole, sizeLimit) : [whole];
      const rotated = parts.map((_, index) => parts[(index + turn) % parts.length]);
      const assembler = new Assembler('q');
      const found = rotated.flatMap(
        (part) =>
          assembler.add({ content: part.body, properties: part.properties, fields: envelope }) ??
          [],
      );
      expect(found.map(({ letter }) => letter)).toEqual([
        { ...details, body, properties: original },
      ]);
    },
  );
});

test('whatever state is accepted comes back equal', () => {
  const options = {
    withBigInt: true,
    withDate: true,
    withMap: true,
    withSet: true,
    withTypedArray: true,
    withBoxedValues: true,
    withUnicodeString: true,
    withNullPrototype: true,
    withSparseArray: true,
  };

  const values = [
    fc.boolean(),
    fc.double(),
    fc.string({ unit: 'binary' }),
    fc.constantFrom(null, undefined, '\ud800', -0, `\ufeff${'x'.repeat(99)}`),
    bytes(),
  ];
  check(
    fc.anything({
      ...options,
      values,
      key: fc.oneof(fc.string(), fc.constantFrom('__proto__', 'toJSON', 'constructor')),
    }),
    (value) => {
      try {
        assertStorable(value, 'state');
      } catch (error) {
        return void expect(error.code).toBe('UNSTORABLE');
      }
      expect(inspect(decodeStored(encodeExactly(value)), { depth: null })).toBe(
        inspect(value, { depth: null }),
      );
    },
  );
});

describe('topics', () => {
  const pattern = fc
    .array(fc.constantFrom('a', 'b', '*', '#'), { maxLength: 3 })
    .map((words) => words.join('.'));
  const longer = (keys) => keys.flatMap((key) => [`${key}.a`, `${key}.b`]);
  const keys = [1, 2, 3, 4, 5]
    .reduce((all) => [...new Set([...all, ...longer(all)])], ['a', 'b'])
    .concat('');
  const dotted = (text) => (text ? text.split('.').map((word) => `.${word}`) : []);
  const model = (text) => (key) =>
    new RegExp(
      `^${dotted(text)
        .map((word) => ({ '.*': '\\.\\w', '.#': '(\\.\\w)*' })[word] ?? `\\${word}`)
        .join('')}$`,
    ).test(dotted(key).join(''));

  test('match as a regular expression would', () =>
    check(
      pattern,
      (text) => void expect(keys.filter(topicMatcher(text))).toEqual(keys.filter(model(text))),
    ));

  test('overlap exactly when some key matches both', () =>
    check(
      pattern,
      pattern,
      (one, other) =>
        void expect(topicsOverlap(one, other)).toBe(keys.filter(model(one)).some(model(other))),
    ));
});
