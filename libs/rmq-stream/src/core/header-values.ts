import type { MessageHeaders } from './message.js';
import { isLong, isTable } from './properties.js';

/** Checked headers as a consumer gets them from a broker, for ways that lead past one. */
export function asDelivered(headers: MessageHeaders): MessageHeaders {
  const entries = Object.entries(headers).filter(([, value]) => value !== undefined);
  return Object.fromEntries(entries.map(([name, value]) => [name, valueAsDelivered(value)]));
}

export function valueAsDelivered(value: unknown): unknown {
  if (isLong(value))
    return Number.isSafeInteger(Number(value)) ? Number(value) : BigInt(value as number);
  if (Array.isArray(value)) return value.map(valueAsDelivered);
  if (!isTable(value)) return value;
  if (!Object.hasOwn(value, '!')) return asDelivered(value);
  const { '!': type, value: inner } = value;
  if (type === 'decimal') return value;
  if (type === 'timestamp') return { '!': type, value: valueAsDelivered(inner) };
  if (type === 'float') return Math.fround(inner as number);
  if (type === 'double' || type === 'float64') return inner;
  if (type !== 'table') return valueAsDelivered(inner);
  const table = asDelivered(inner as MessageHeaders);
  return Object.hasOwn(table, '!') ? { '!': type, value: table } : table;
}
