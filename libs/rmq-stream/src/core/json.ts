// JSON serialization of bigints that does not depend on whether the app has set `BigInt.prototype.toJSON`.
import { randomUUID } from 'node:crypto';

/** Precedes the digits of a bigint while they pass through the built-in JSON as a string. */
export const BIGINT_PREFIX = randomUUID();
const PREFIXED_BIGINT = new RegExp(`"${BIGINT_PREFIX}(-?\\d+)"`, 'g');

/** `JSON.stringify` with a `replacer` that receives each bigint as such, not the result of its `toJSON`. */
export function stringifyWithReplacer(
  value: unknown,
  replacer: (item: unknown) => unknown,
  indent = 0,
): string {
  function replaceItem(this: Record<string, unknown>, key: string, item: unknown): unknown {
    // `toJSON` runs before the replacer, so only the parent object still has the bigint.
    const original = this[key];
    return replacer(typeof original === 'bigint' ? original : item);
  }
  return JSON.stringify(value, replaceItem, indent);
}

/** `JSON.stringify` that writes each bigint as an exact JSON number. `replacer` receives all other items. */
export function stringifyBigints(
  value: unknown,
  replacer = (item: unknown): unknown => item,
): string | undefined {
  const text: string | undefined = stringifyWithReplacer(value, (item) =>
    typeof item === 'bigint' ? `${BIGINT_PREFIX}${item}` : replacer(item),
  );
  return text?.replace(PREFIXED_BIGINT, '$1');
}
