// Reads AMQP 1.0 values into the forms that headers have over AMQP 0-9-1. It runs for every field of
// every message, where a general decoder would cost more than all else that is done with it.
import { isUtf8 } from 'node:buffer';
import { LIMITS } from '../../core/limits.js';
import { isGarbled } from '../../core/text.js';
import type { ByteReader } from './bytes.js';

export const TYPE = {
  described: 0x00,
  null: 0x40,
  true: 0x41,
  false: 0x42,
  emptyList: 0x45,
  smallUlong: 0x53,
  timestamp: 0x83,
  binary: 0xb0,
  string: 0xb1,
  symbol: 0xb3,
  list: 0xd0,
  map: 0xd1,
  array: 0xf0,
} as const;

export const SECTION = {
  header: 0x70,
  annotations: 0x72,
  properties: 0x73,
  application: 0x74,
  data: 0x75,
  sequence: 0x76,
  value: 0x77,
  footer: 0x78,
} as const;

/** Set in the code of a type whose length takes four bytes, and not one. */
const WIDE = 0x10;
/** The bytes of a fixed-width value, by the first digit of its code. */
const WIDTHS: Partial<Record<number, number>> = { 4: 0, 5: 1, 6: 2, 7: 4, 8: 8, 9: 16 };

function exact(value: bigint): number | bigint {
  return Number.isSafeInteger(Number(value)) ? Number(value) : value;
}

const unsignedByte = (bytes: Buffer, at: number): number => bytes[at]!;
const signedByte = (bytes: Buffer, at: number): number => bytes.readInt8(at);

/** Decimals and characters, which AMQP 0-9-1 lacks, stay bytes. */
const SCALARS: Partial<Record<number, (bytes: Buffer, at: number) => unknown>> = {
  ...{
    0x40: () => null,
    0x41: () => true,
    0x42: () => false,
    0x43: () => 0,
    0x44: () => 0,
    0x45: () => [],
  },
  ...{ 0x50: unsignedByte, 0x52: unsignedByte, 0x53: unsignedByte },
  ...{ 0x51: signedByte, 0x54: signedByte, 0x55: signedByte },
  0x56: (bytes, at) => bytes[at] !== 0,
  0x60: (bytes, at) => bytes.readUInt16BE(at),
  0x61: (bytes, at) => bytes.readInt16BE(at),
  0x70: (bytes, at) => bytes.readUInt32BE(at),
  0x71: (bytes, at) => bytes.readInt32BE(at),
  0x72: (bytes, at) => bytes.readFloatBE(at),
  0x80: (bytes, at) => exact(bytes.readBigUInt64BE(at)),
  0x81: (bytes, at) => exact(bytes.readBigInt64BE(at)),
  0x82: (bytes, at) => bytes.readDoubleBE(at),
  0x83: (bytes, at) => ({ '!': 'timestamp', value: exact(bytes.readBigInt64BE(at) / 1000n) }),
  0x98: (bytes, at) =>
    `urn:uuid:${bytes.toString('hex', at, at + 16).replace(/(.{8})(.{4})(.{4})(.{4})/, '$1-$2-$3-$4-')}`,
};

/** Recent short texts. Names, content types and routing keys are the same from message to message. */
const recent = new Array<string>(256).fill('');

function textAt(bytes: Buffer, start: number, end: number): string | Buffer {
  const length = end - start;
  if (length === 0) return '';
  const slot = (31 * length + 7 * bytes[start]! + bytes[end - 1]!) & 255;
  const known = recent[slot]!;
  let same = known.length === length ? length : -1;
  while (same > 0 && known.charCodeAt(same - 1) === bytes[start + same - 1]) same--;
  if (same === 0) return known;
  const text = bytes.toString('utf8', start, end);
  if (isGarbled(text))
    return isUtf8(bytes.subarray(start, end)) ? text : Buffer.from(bytes.subarray(start, end));
  // With as many characters as bytes, it is ASCII.
  if (text.length === length && length <= 64) recent[slot] = text;
  return text;
}

export function lengthOf(from: ByteReader, code: number): number {
  return code & WIDE ? from.u32() : from.u8();
}

/** Reads the head of a list, a map or an array, and gives the number of its values. */
export function countOf(from: ByteReader, code = from.u8()): number {
  if (code === TYPE.null || code === TYPE.emptyList) return 0;
  if (code < 0xc0) throw new Error('a section is neither a list nor a map');
  const [size, count] = [lengthOf(from, code), lengthOf(from, code)];
  if (count > size || count > from.end - from.at)
    throw new Error('a list is longer than its bytes');
  return count;
}

export function readValue(from: ByteReader, depth = 0, code = from.u8()): unknown {
  const kind = code >> 4;
  if (kind === 0xa || kind === 0xb)
    return textAt(from.bytes, from.skip(lengthOf(from, code)), from.at);
  const width = WIDTHS[kind];
  if (width !== undefined) {
    const read = SCALARS[code];
    return read ? read(from.bytes, from.skip(width)) : Buffer.from(from.slice(width));
  }
  if (depth >= LIMITS.nesting)
    throw new Error(`a value is nested more than ${LIMITS.nesting} deep`);
  if (code === TYPE.described) return (readValue(from, depth + 1), readValue(from, depth + 1));
  const length = countOf(from, code);
  const shared = kind >= 0xe ? from.u8() : undefined;
  // Values that take no bytes could fill the memory from a small message.
  if (shared !== undefined && WIDTHS[shared >> 4] === 0 && depth > 0)
    throw new Error('an array is longer than its bytes');
  const items = Array.from({ length }, () => readValue(from, depth + 1, shared));
  if ((code | WIDE) !== TYPE.map) return items;
  return Object.fromEntries(
    items.flatMap((key, at) => (at % 2 ? [] : [[String(key), items[at + 1]]])),
  );
}
