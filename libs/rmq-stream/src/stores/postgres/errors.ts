// Reads PostgreSQL's errors, however a client has wrapped them.
import { misuse, RmqStreamError } from '../../core/errors.js';
import { describe } from '../../core/text.js';

/** The SQLSTATE of each statement that follows a failed one in its transaction. */
export const IN_FAILED_TRANSACTION = '25P02';
export const SERIALIZATION_FAILURE = '40001';

/** A lost connection, a shutdown, a full disk. 08P01 is a malformed statement. */
const SERVER_FAILURE_PATTERN = /^(08(?!P01)|53|57P|58|25P03)/;
/** Clients report a lost connection with no code that they have in common. */
const CONNECTION_ERROR_PATTERN = /connection|socket|no answer|\bE(CONN|PIPE|TIMEDOUT|HOST|NET)/i;
const MAX_CAUSE_DEPTH = 6;

type ErrorFields = Record<string, unknown>;

function listCauses(error: unknown, depth = 0): ErrorFields[] {
  if (typeof error !== 'object' || error === null || depth > MAX_CAUSE_DEPTH) {
    return [];
  }
  const { cause, driverError, driverAdapterError, meta } = error as ErrorFields;
  const causes = [cause, driverError, driverAdapterError, meta];
  return [error as ErrorFields, ...causes.flatMap((inner) => listCauses(inner, depth + 1))];
}

/** Returns true if the message of `error`, or of one of its causes, matches `pattern`. */
export function hasMessage(error: unknown, pattern: RegExp): boolean {
  return listCauses(error).some(({ message }) => pattern.test(String(message)));
}

/** Returns PostgreSQL's code for `error`, or '' if it has none. */
export function getSqlState(error: unknown): string {
  for (const { code, severity, originalCode } of listCauses(error)) {
    const state = originalCode ?? (severity === undefined ? undefined : code);
    if (typeof state === 'string') {
      return state;
    }
    // Prisma replaces a serialization failure and a deadlock with this code of its own.
    if (code === 'P2034') {
      return SERIALIZATION_FAILURE;
    }
  }
  return '';
}

/** Returns true for a deadlock or a serialization failure. */
export function isConflict(error: unknown): boolean {
  return getSqlState(error).startsWith('40');
}

/** Returns true if PostgreSQL has reported a failure that no statement causes. */
export function isServerFailure(error: unknown): boolean {
  return SERVER_FAILURE_PATTERN.test(getSqlState(error));
}

export function isConnectionError(error: unknown): boolean {
  return getSqlState(error) === '' && hasMessage(error, CONNECTION_ERROR_PATTERN);
}

/** Converts a client's error to `ACCESS_REFUSED` or `STORE_UNAVAILABLE`. */
export function toStoreError(error: unknown): RmqStreamError {
  if (error instanceof RmqStreamError) {
    return error;
  }
  const isDenied = /^(28|3D000|42501)/.test(getSqlState(error));
  // A client's own text may list the statement's parameters.
  const text = describe((error as Error | undefined)?.cause ?? error);
  return new RmqStreamError(
    isDenied ? 'ACCESS_REFUSED' : 'STORE_UNAVAILABLE',
    `PostgreSQL: ${text}`,
  );
}

/** Adds the remedy if one of the store's functions was called under a role that cannot see them. */
export function explainRoleError(error: unknown, schema: string): unknown {
  if (!hasMessage(error, /permission denied for schema/)) {
    return error;
  }
  return new RmqStreamError(
    'ACCESS_REFUSED',
    `The transaction's role may not use the store's schema. Run: GRANT USAGE ON SCHEMA ${schema} TO <role>`,
  );
}

export function createTransactionEndedError(): RmqStreamError {
  return misuse('The transaction is over for this message. Await each query.');
}

export function createUnsupportedClientError(text: string): RmqStreamError {
  return new RmqStreamError('UNSUPPORTED_DEPENDENCY', `${text}.`);
}
