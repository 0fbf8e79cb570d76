// Assigns a header value the AMQP 1.0 type that it has when amqplib publishes it and the broker converts it.
import rhea from 'rhea';
import { isLong, isTable } from '../../core/properties.js';

const { types } = rhea;

function wrapLong(value: number | bigint): unknown {
  const bytes = Buffer.alloc(8);
  bytes.writeBigInt64BE(BigInt.asIntN(64, BigInt(value)));
  return types.wrap_long(bytes);
}

/** By the type names that `{ '!': type, value }` accepts. */
const WRAPPERS = new Map<unknown, (value: number) => unknown>();
for (const [names, wrap] of [
  [['byte', 'int8'], (value: number) => types.wrap_byte(value)],
  [['unsignedbyte', 'uint8'], (value: number) => types.wrap_ubyte(value)],
  [['short', 'int16'], (value: number) => types.wrap_short(value)],
  [['unsignedshort', 'uint16'], (value: number) => types.wrap_ushort(value)],
  [['int', 'int32'], (value: number) => types.wrap_int(value)],
  [['unsignedint', 'uint32'], (value: number) => types.wrap_uint(value)],
  [['long', 'int64'], wrapLong],
  [['float'], (value: number) => types.wrap_float(value)],
  [['double', 'float64'], (value: number) => types.wrap_double(value)],
  [['timestamp'], (seconds: number) => types.wrap_timestamp(Number(seconds) * 1000)],
] as const) {
  for (const name of names) {
    WRAPPERS.set(name, wrap);
  }
}

/** amqplib writes an integer as the smallest signed type that holds it. */
function wrapNumber(value: number): unknown {
  const fitsBits = (bitCount: number): boolean =>
    value >= -(2 ** (bitCount - 1)) && value < 2 ** (bitCount - 1);
  if (!isLong(value)) {
    return types.wrap_double(value);
  }
  if (fitsBits(8)) {
    return types.wrap_byte(value);
  }
  if (fitsBits(16)) {
    return types.wrap_short(value);
  }
  return fitsBits(32) ? types.wrap_int(value) : wrapLong(value);
}

/** Returns whether `value` is an array or a table, which application properties cannot hold. */
export function isCompound(value: unknown): boolean {
  return Array.isArray(value) || (isTable(value) && !WRAPPERS.has(value['!']));
}

/** Returns a header value that `checkProperties` has accepted as a typed value of rhea. */
export function wrapHeaderValue(value: unknown): unknown {
  if (typeof value === 'number') {
    return wrapNumber(value);
  }
  if (typeof value === 'bigint') {
    return wrapLong(value);
  }
  if (Array.isArray(value)) {
    return types.wrap_list(value.map(wrapHeaderValue));
  }
  if (!isTable(value)) {
    return types.wrap(value);
  }
  const wrap = WRAPPERS.get(value['!']);
  if (wrap) {
    return wrap(value.value as number);
  }
  const table = (value['!'] === 'table' ? value.value : value) as object;
  const entries = Object.entries(table).filter(([, item]) => item !== undefined);
  return types.wrap_symbolic_map(
    Object.fromEntries(entries.map(([name, item]) => [name, wrapHeaderValue(item)])),
  );
}
