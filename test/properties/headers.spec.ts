import { isUtf8 } from 'node:buffer';
import { createRequire } from 'node:module';
import { dirname, join } from 'node:path';
import fc from 'fast-check';
import {
  holdsMisreading,
  mendHeaders,
  writable,
} from '../../libs/rmq-stream/src/rabbitmq/headers.js';

fc.configureGlobal({ seed: Number(process.env.PROPERTY_SEED ?? 1), numRuns: 500 });
const require = createRequire(import.meta.url);
const { decodeFields, encodeTable } = require(
  join(dirname(require.resolve('amqplib')), 'lib/codec.js'),
);

const hex = (integer, bytes) =>
  Buffer.from(
    BigInt.asUintN(8 * bytes, BigInt(integer))
      .toString(16)
      .padStart(2 * bytes, '0'),
    'hex',
  );
const sized = (bytes, width = 4) => Buffer.concat([hex(bytes.length, width), bytes]);
const field = (tag, bytes, value) => ({ wire: Buffer.concat([Buffer.from(tag), bytes]), value });
const narrow = (integer) => (Number.isSafeInteger(Number(integer)) ? Number(integer) : integer);
const integers = (tag, width, signed, wrap = (value) => value) =>
  fc
    .bigInt({ min: 0n, max: 2n ** BigInt(8 * width) - 1n })
    .map((bits) => (signed ? BigInt.asIntN(8 * width, bits) : bits))
    .map((integer) => field(tag, hex(integer, width), wrap(narrow(integer))));
const bytes = fc
  .oneof(fc.uint8Array({ maxLength: 5 }), fc.constantFrom('\ufffd', 'é'))
  .map((it) => Buffer.from(it));

/** Each field is its bytes on the wire, beside the value that they stand for. */
const { table } = fc.letrec((tie) => ({
  field: fc.oneof(
    { maxDepth: 3 },
    fc.constantFrom(
      field('V', hex(0, 1).subarray(1), null),
      field('t', hex(1, 1), true),
      field('f', hex(0x3fc00000, 4), 1.5),
      field('d', hex(0x7e37e43c8800759cn, 8), 1e300),
      field('D', hex(0x0200000007, 5), { '!': 'decimal', value: { places: 2, digits: 7 } }),
    ),
    fc.oneof(
      ...[integers('b', 1, true), integers('s', 2, true), integers('I', 4, true)],
      ...[integers('B', 1, false), integers('u', 2, false), integers('i', 4, false)],
    ),
    fc.oneof(integers('l', 8, true), integers('L', 8, true)),
    integers('T', 8, false, (value) => ({ '!': 'timestamp', value })),
    bytes.map((it) => field('S', sized(it), isUtf8(it) ? String(it) : it)),
    bytes.map((it) => field('x', sized(it), it)),
    fc.array(tie('field'), { maxLength: 3 }).map((items) =>
      field(
        'A',
        sized(Buffer.concat(items.map(({ wire }) => wire))),
        items.map(({ value }) => value),
      ),
    ),
    tie('table').map(({ wire, value }) =>
      field('F', sized(wire), Object.hasOwn(value, '!') ? { '!': 'table', value } : value),
    ),
  ),
  table: fc
    .array(fc.tuple(fc.constantFrom('', 'a', 'é', '1', '!', 'value', '__proto__'), tie('field')), {
      maxLength: 5,
    })
    .map((entries) => ({
      wire: Buffer.concat(
        entries.flatMap(([name, { wire }]) => [sized(Buffer.from(name), 1), wire]),
      ),
      value: Object.fromEntries(entries.map(([name, { value }]) => [name, value])),
    })),
}));

function read(wire) {
  const headers = decodeFields(wire);
  if (holdsMisreading(headers)) mendHeaders(headers, wire);
  return headers;
}

test('any table is read exactly, names that repeat included', () =>
  fc.assert(fc.property(table, ({ wire, value }) => void expect(read(wire)).toEqual(value))));

test('what was read is written with the same values', () =>
  fc.assert(
    fc.property(table, ({ value }) => {
      const wire = Buffer.alloc(65_536);
      const length = encodeTable(wire, writable({ headers: value }).headers, 0);
      expect(read(wire.subarray(4, length))).toEqual(value);
    }),
  ));
