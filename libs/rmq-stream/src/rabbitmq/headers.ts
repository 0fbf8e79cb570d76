// amqplib rounds a header integer past 2^53, garbles a string that is not UTF-8, and cannot write a
// bigint. Here such values are read again from the frame's bytes, as a bigint or a Buffer.
import { isUtf8 } from 'node:buffer';
import { LIMITS } from '../core/limits.js';
import type { MessageHeaders, MessageProperties } from '../core/message.js';
import { isGarbled } from '../core/text.js';

type Container = Record<string | number, unknown>;

/** The bytes that a value takes, by its type tag. The other types state their length. */
const WIDTHS: Partial<Record<string, number>> = {
  ...{ V: 0, t: 1, b: 1, B: 1, s: 2, u: 2, I: 4, i: 4, f: 4 },
  ...{ D: 5, d: 8, l: 8, L: 8, T: 8 },
};

function isContainer(value: unknown): value is Container {
  return typeof value === 'object' && value !== null && !Buffer.isBuffer(value);
}

function holds(value: unknown, isSought: (value: unknown) => boolean, depth = 0): boolean {
  if (!isContainer(value)) return isSought(value);
  // Twice the limit, since a table may be wrapped in a statement of its type.
  if (depth > 2 * LIMITS.nesting) return false;
  for (const name in value) if (holds(value[name], isSought, depth + 1)) return true;
  return false;
}

function isDoubtful(value: unknown): boolean {
  return typeof value === 'number' ? Math.abs(value) > Number.MAX_SAFE_INTEGER : isGarbled(value);
}

const isBigint = (value: unknown): boolean => typeof value === 'bigint';

/** Whether amqplib may have misread any value. */
export function holdsMisreading(headers: MessageHeaders | undefined): boolean {
  return holds(headers, isDoubtful);
}

/** Corrects what amqplib has read from `table`, in place. */
export function mendHeaders(headers: MessageHeaders, table: Buffer): void {
  mendEntries(headers, table, true, 0);
}

function mendEntries(read: Container, bytes: Buffer, areNamed: boolean, depth: number): void {
  let offset = 0;
  const take = (length: number): Buffer => bytes.subarray(offset, (offset += length));
  for (let index = 0; offset < bytes.length; index++) {
    const key = areNamed ? take(take(1).readUInt8()).toString() : index;
    const tag = take(1).toString();
    mendValue(read, key, tag, take(WIDTHS[tag] ?? take(4).readUInt32BE()), depth);
  }
}

/** Only a value that was read from these bytes is replaced: of two entries with one name, the last counts. */
function mendValue(
  read: Container,
  key: string | number,
  tag: string,
  bytes: Buffer,
  depth: number,
): void {
  const value = read[key];
  if (tag === 'S') {
    if (!isUtf8(bytes) && value === bytes.toString()) read[key] = Buffer.from(bytes);
  } else if (tag === 'l' || tag === 'L') mendInteger(read, key, bytes.readBigInt64BE());
  else if (!isContainer(value) || !Object.hasOwn(read, key)) return;
  else if (tag === 'T') mendInteger(value, 'value', bytes.readBigUInt64BE());
  else if ((tag === 'F' || tag === 'A') && depth < LIMITS.nesting) {
    const inner = value['!'] === 'table' ? (value.value as Container) : value;
    mendEntries(inner, bytes, tag === 'F', depth + 1);
  }
}

function mendInteger(read: Container, key: string | number, exact: bigint): void {
  if (isDoubtful(read[key]) && read[key] === Number(exact)) read[key] = exact;
}

/** The properties with each bigint header stated to be a `long`. */
export function writable(properties: MessageProperties): MessageProperties {
  const { headers } = properties;
  return headers && holds(headers, isBigint)
    ? { ...properties, headers: stateEntries(headers) }
    : properties;
}

function stateEntries(table: Container): Container {
  return Object.fromEntries(Object.entries(table).map(([name, value]) => [name, stated(value)]));
}

function stated(value: unknown): unknown {
  if (isBigint(value)) return { '!': 'long', value };
  if (Array.isArray(value)) return value.map(stated);
  if (!isContainer(value)) return value;
  if (!Object.hasOwn(value, '!')) return stateEntries(value);
  return value['!'] === 'table'
    ? { ...value, value: stateEntries(value.value as Container) }
    : value;
}
