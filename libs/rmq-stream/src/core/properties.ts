import { RmqStreamError } from './errors.js';
import { LIMITS } from './limits.js';
import type { MessageProperties } from './message.js';
import { listNames, quote } from './text.js';

type Rule = readonly [accepts: (value: unknown) => boolean, expected: string];

export function isShortString(value: unknown): value is string {
  return typeof value === 'string' && (value.length <= 85 || Buffer.byteLength(value) <= 255);
}

function between(low: number, high: number): (value: unknown) => boolean {
  return (value) => Number.isInteger(value) && Number(value) >= low && Number(value) <= high;
}

function between64(low: bigint, end: bigint): (value: unknown) => boolean {
  return (value) =>
    (typeof value === 'bigint' || Number.isInteger(value)) &&
    BigInt(value as number) >= low &&
    BigInt(value as number) < end;
}

export const isLong = between64(-(2n ** 63n), 2n ** 63n);

export function isTable(value: unknown): value is Record<string, unknown> {
  return Object.prototype.toString.call(value) === '[object Object]';
}

const SHORT: Rule = [isShortString, 'a string of at most 255 bytes'];
const RULES = new Map<string, Rule>(
  Object.entries({
    contentType: SHORT,
    contentEncoding: SHORT,
    headers: [isTable, 'an object'],
    deliveryMode: [between(1, 2), '1 or 2'],
    priority: [between(0, 255), 'an integer from 0 to 255'],
    correlationId: SHORT,
    replyTo: SHORT,
    expiration: [
      (value) => typeof value === 'string' && /^\d+$/.test(value) && Number(value) <= 315e9,
      'milliseconds as a string of digits, up to ten years',
    ],
    messageId: SHORT,
    timestamp: [between(0, Number.MAX_SAFE_INTEGER), 'a whole number of seconds'],
    type: SHORT,
    userId: SHORT,
    appId: SHORT,
  } satisfies Record<keyof MessageProperties, Rule>),
);

/** The wire types that `{ '!': type, value }` can state, with the values that each holds. */
const WIRE_TYPES: readonly (readonly [names: string[], accepts: (value: unknown) => boolean])[] = [
  [['long', 'int64'], isLong],
  [['timestamp'], between64(0n, 2n ** 64n)],
  [['int', 'int32'], between(-(2 ** 31), 2 ** 31 - 1)],
  [['unsignedint', 'uint32'], between(0, 2 ** 32 - 1)],
  [['short', 'int16'], between(-(2 ** 15), 2 ** 15 - 1)],
  [['unsignedshort', 'uint16'], between(0, 2 ** 16 - 1)],
  [['byte', 'int8'], between(-128, 127)],
  [['unsignedbyte', 'uint8'], between(0, 255)],
  [['double', 'float64', 'float'], Number.isFinite],
  [['decimal'], isTable],
];

function invalid(text: string): RmqStreamError {
  return new RmqStreamError('INVALID_OUTPUT', text);
}

function tableSize(table: Record<string, unknown>, depth: number): number {
  let size = 4;
  for (const name in table) {
    if (!isShortString(name)) throw invalid(`The header name ${quote(name)} is over 255 bytes.`);
    const value = table[name];
    if (value !== undefined) size += 1 + Buffer.byteLength(name) + valueSize(name, value, depth);
  }
  return size;
}

function valueSize(name: string, value: unknown, depth: number): number {
  if (typeof value === 'string') return 5 + Buffer.byteLength(value);
  if (value === null || typeof value === 'boolean' || Number.isFinite(value)) return 9;
  if (isLong(value)) return 9;
  if (Buffer.isBuffer(value)) return 5 + value.length;
  if (depth >= LIMITS.nesting) {
    throw invalid(`The header ${quote(name)} is nested more than ${LIMITS.nesting} deep.`);
  }
  if (Array.isArray(value)) {
    return value.reduce((size: number, item) => size + valueSize(name, item, depth + 1), 5);
  }
  if (isTable(value)) {
    if (!Object.hasOwn(value, '!')) return 1 + tableSize(value, depth + 1);
    const { '!': type, value: inner } = value;
    if (type === 'table' && isTable(inner)) return 1 + tableSize(inner, depth + 1);
    if (WIRE_TYPES.some(([types, accepts]) => types.includes(type as string) && accepts(inner))) {
      return 9;
    }
  }
  throw invalid(
    `The header ${quote(name)} has a value that AMQP cannot carry. Use a string, finite number, ` +
      `64-bit bigint, boolean, null, Buffer, array or plain object, or state a type, as in { '!': 'long', value: 1 }.`,
  );
}

/**
 * Throws unless the properties can be published. The broker answers some bad ones by closing the
 * whole connection, so they must fail their own message before they reach an outbox.
 */
export function checkProperties(
  properties: MessageProperties,
  headerBytes: number = LIMITS.headerBytes,
): void {
  for (const name in properties) {
    const rule = RULES.get(name);
    const value = properties[name as keyof MessageProperties];
    if (value === undefined) continue;
    if (!rule) {
      throw invalid(`${quote(name)} is not a property. Known: ${listNames(RULES.keys())}.`);
    }
    if (!rule[0](value)) throw invalid(`The property ${name} must be ${rule[1]}.`);
  }
  const { headers } = properties;
  if (!headers) return;
  const size = tableSize(headers, 0);
  if (size > headerBytes) {
    throw invalid(
      `The headers take ${size} bytes, over the limit of ${headerBytes}. Move data into the body.`,
    );
  }
  for (const copies of [headers.CC, headers.BCC]) {
    if (copies !== undefined && !Array.isArray(copies)) {
      throw invalid('The CC and BCC headers must be arrays of routing keys.');
    }
  }
}
