import { isDate } from 'node:util/types';
import { DateTime } from 'luxon';
import { clip, describe, quote } from '../core/text.js';

/** The latest moment that a Date can hold. */
export const END_OF_TIME = 8.64e15;

/** The years 1985 to 2128, in seconds. */
const PLAUSIBLE = { from: 5e8, to: 5e9 };
const UNITS = [
  ['seconds', 1, 'Multiply it by 1,000'],
  ['microseconds', 1e6, 'Divide it by 1,000'],
  ['nanoseconds', 1e9, 'Divide it by 1,000,000'],
] as const;
const ZONED = /T.*(Z|[+-]\d\d(:?\d\d)?)(\[.+\])?$/i;

/** A moment that user code gave, as milliseconds since 1970. Gives a text that says what is wrong, if anything is. */
export function readMoment(given: unknown, now: number): number | string {
  const ms = millisecondsOf(given);
  const flaw = (text: string): string =>
    `${isDate(given) ? `a Date of ${ms}` : describeValue(given)}, ${text}`;
  // A test may run its clock near 1970, where small numbers are what is meant.
  if (now > PLAUSIBLE.from * 1000) {
    for (const [unit, perSecond, advice] of UNITS) {
      if (ms >= PLAUSIBLE.from * perSecond && ms < PLAUSIBLE.to * perSecond)
        return flaw(`which looks like ${unit} since 1970, not milliseconds. ${advice}`);
    }
  }
  if (ms >= 0 && ms <= END_OF_TIME) return Math.floor(ms);
  return flaw('which is not a Date, milliseconds since 1970, or an ISO 8601 time with a zone');
}

function millisecondsOf(given: unknown): number {
  if (typeof given === 'string')
    return ZONED.test(given) ? DateTime.fromISO(given).toMillis() : NaN;
  const isNumeric = ['number', 'bigint', 'object'].includes(typeof given) && !Array.isArray(given);
  return isNumeric ? Number(given ?? NaN) : NaN;
}

function describeValue(given: unknown): string {
  return typeof given === 'string' ? quote(given) : clip(describe(given), 80);
}
