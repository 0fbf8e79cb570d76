import { isDate } from 'node:util/types';
import { RmqStreamError } from '../core/errors.js';
import { BIGINT_PREFIX, stringifyBigints } from '../core/json.js';
import { LIMITS } from '../core/limits.js';
import { describe } from '../core/text.js';
import { undecodable } from './content.js';

type Fields = Record<string, unknown>;

const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;

const OPAQUE = new Set(['Map', 'Set', 'Promise', 'Generator', 'AsyncGenerator']);

function markIfUnsafe(token: string): string {
  // Some producers write a whole number with a point and zeros.
  const digits = /^(-?\d{16,})(?:\.0+)?$/.exec(token)?.[1];
  if (!digits || Number.isSafeInteger(Number(digits))) return token;
  if (token.length > LIMITS.integerDigits)
    throw new Error(`an integer has over ${LIMITS.integerDigits} digits`);
  return `"${BIGINT_PREFIX}${digits}"`;
}

function tooDeep(): Error {
  return new Error(`it is circular, or nested more than ${LIMITS.jsonNesting} deep`);
}

/** Walks all of the value, which costs less than a scan of its text, and checks its depth on the way. */
function holdsUnsafeNumber(value: unknown, depth: number): boolean {
  if (typeof value === 'number') return Math.abs(value) > Number.MAX_SAFE_INTEGER;
  if (typeof value !== 'object' || value === null) return false;
  if (depth >= LIMITS.jsonNesting) throw tooDeep();
  let found = false;
  if (Array.isArray(value))
    for (const item of value) found = holdsUnsafeNumber(item, depth + 1) || found;
  else
    for (const name in value)
      found = holdsUnsafeNumber((value as Fields)[name], depth + 1) || found;
  return found;
}

/** `JSON.parse`, with integers past 2^53 as bigint. */
export function parseJson(text: string): unknown {
  try {
    const value: unknown = JSON.parse(text);
    if (!holdsUnsafeNumber(value, 0)) return value;
    const marked = text.replace(STRING_OR_NUMBER, markIfUnsafe);
    if (!marked.includes(BIGINT_PREFIX)) return value;
    return JSON.parse(marked, (_, item: unknown) =>
      typeof item === 'string' && item.startsWith(BIGINT_PREFIX)
        ? BigInt(item.slice(BIGINT_PREFIX.length))
        : item,
    );
  } catch (error) {
    throw undecodable(
      `The body cannot be read as JSON (${describe(error)}). For other content, set the source's codec.`,
    );
  }
}

/**
 * Throws for what `JSON.stringify` would silently turn into `null` or `{}`. Returns whether `value`
 * may serialize a bigint: it contains one, or an object whose `toJSON` could return one.
 */
function inspectOutput(value: unknown, depth: number): boolean {
  if (typeof value === 'number' && !Number.isFinite(value)) throw new Error(`it holds ${value}`);
  if (typeof value !== 'object' || value === null) return typeof value === 'bigint';
  if (depth >= LIMITS.jsonNesting) throw tooDeep();
  if (typeof (value as { toJSON?: unknown }).toJSON === 'function') {
    if (!isDate(value)) return true;
    if (Number.isNaN(value.getTime())) throw new Error('it holds an invalid Date');
    return false;
  }
  const kind = (value as { [Symbol.toStringTag]?: string })[Symbol.toStringTag];
  if (kind !== undefined && OPAQUE.has(kind)) throw new Error(`it holds a ${kind}`);
  let mayContainBigint = false;
  if (Array.isArray(value)) {
    for (const item of value) {
      mayContainBigint = inspectOutput(item, depth + 1) || mayContainBigint;
    }
  } else {
    for (const name in value) {
      mayContainBigint = inspectOutput((value as Fields)[name], depth + 1) || mayContainBigint;
    }
  }
  return mayContainBigint;
}

/** Avoids a replacer where it can, since that makes `JSON.stringify` several times slower. */
function stringifyOutput(value: unknown): string | undefined {
  const mayContainBigint = inspectOutput(value, 0);
  // With this `toJSON`, `JSON.stringify` converts a bigint instead of throwing.
  if (mayContainBigint && 'toJSON' in BigInt.prototype) {
    return stringifyBigints(value);
  }
  try {
    return JSON.stringify(value);
  } catch {
    return stringifyBigints(value);
  }
}

/** `JSON.stringify`, with bigints digit for digit. */
export function stringifyJson(value: unknown): string {
  try {
    const text = stringifyOutput(value);
    if (text === undefined) throw new Error(`it is ${typeof value}`);
    return text;
  } catch (error) {
    throw new RmqStreamError(
      'INVALID_OUTPUT',
      `The output cannot be written as JSON: ${describe(error)}. Convert it to plain data first.`,
    );
  }
}
