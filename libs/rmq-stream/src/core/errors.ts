export type ErrorCode =
  | 'INVALID_OPTIONS'
  | 'INVALID_OUTPUT'
  | 'INVALID_USE'
  | 'UNDECODABLE'
  | 'UNSTORABLE'
  | 'HANDLER_TIMEOUT'
  | 'ACCESS_REFUSED'
  | 'TOPOLOGY_CONFLICT'
  | 'NOT_FOUND'
  | 'BROKER_UNAVAILABLE'
  | 'BROKER_BLOCKED'
  | 'STARTUP_TIMEOUT'
  | 'SEND_FAILED'
  | 'STORE_UNAVAILABLE'
  | 'STORE_MISMATCH'
  | 'STORE_DAMAGED'
  | 'STORE_FENCED'
  | 'NEWER_FORMAT'
  | 'UNSUPPORTED_DEPENDENCY'
  | 'BUSY'
  | 'STOPPED';

/** Every error that the library raises. `code` is stable; the message is for people. */
export class RmqStreamError extends Error {
  override readonly name: string = 'RmqStreamError';

  constructor(
    readonly code: ErrorCode,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

/** Throw this from a handler to dead-letter the message without further attempts. */
export class NonRetryableError extends Error {
  override readonly name: string = 'NonRetryableError';
}

/** Throw this from a handler to name the wait before the next attempt, as an HTTP `Retry-After` does. */
export class RetryLaterError extends Error {
  override readonly name: string = 'RetryLaterError';

  /** `after` is in milliseconds. */
  constructor(
    message: string,
    readonly after: number,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

/** A guard or pipe turned the message away. */
export class RejectedError extends NonRetryableError {
  override readonly name: string = 'RejectedError';

  constructor(
    readonly reason: 'invalid' | 'forbidden',
    message: string,
  ) {
    super(message);
  }
}

export function hasCode(error: unknown, ...codes: ErrorCode[]): error is RmqStreamError {
  return error instanceof RmqStreamError && codes.includes(error.code);
}

export function newerFormat(what: string, found: unknown, known: number): RmqStreamError {
  return new RmqStreamError(
    'NEWER_FORMAT',
    `${what} has format version ${String(found)}, and this release reads up to ${known}. ` +
      'Upgrade nestjs-rmq-stream.',
  );
}

export function misuse(text: string): RmqStreamError {
  return new RmqStreamError('INVALID_USE', text);
}

export function unavailable(text: string): RmqStreamError {
  return new RmqStreamError('BROKER_UNAVAILABLE', text);
}
