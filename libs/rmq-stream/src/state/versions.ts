import { isNativeError } from 'node:util/types';
import { NonRetryableError, RmqStreamError } from '../core/errors.js';
import { describe } from '../core/text.js';

/** The version of a handler's stored values, and the way to it from older ones. */
export interface Versioned {
  readonly version: number;
  readonly migrate?: ((old: unknown, fromVersion: number) => unknown) | undefined;
}

/** `name` is the option that the value belongs to. */
export function upgraded(
  value: unknown,
  from: number,
  { version, migrate }: Versioned,
  name: string,
): unknown {
  if (from >= version || !migrate) return value;
  let migrated: unknown;
  try {
    migrated = migrate(value, from);
  } catch (cause) {
    const Kind = cause instanceof NonRetryableError ? NonRetryableError : Error;
    const error = new Kind(
      `${name}.migrate failed on a value of version ${from}: ${describe(cause)}`,
      { cause },
    );
    // A dead letter should show where the user's code threw.
    throw Object.assign(error, isNativeError(cause) && { stack: cause.stack });
  }
  if (migrated !== undefined || value === undefined) return migrated;
  throw new RmqStreamError('INVALID_USE', `${name}.migrate must return the new value.`);
}
