import { hasCode, NonRetryableError, RejectedError } from '../core/errors.js';
import { describe } from '../core/text.js';
import type { DeadLetterReason } from '../dead-letters/letter.js';

export interface Failure {
  readonly reason: DeadLetterReason;
  readonly error: unknown;
  readonly retryable: boolean;
}

/** A failure that no further attempt could change. */
export function refusal(reason: DeadLetterReason, error: unknown): Failure {
  return { reason, error, retryable: false };
}

export function classify(error: unknown, otherwise: DeadLetterReason = 'handler-failed'): Failure {
  if (error instanceof RejectedError) return refusal(error.reason, error);
  if (hasCode(error, 'HANDLER_TIMEOUT')) return { reason: 'timeout', error, retryable: true };
  const final =
    error instanceof NonRetryableError ||
    hasCode(error, 'INVALID_OUTPUT', 'INVALID_USE', 'UNSTORABLE');
  return { reason: otherwise, error, retryable: !final };
}

/** The frames alone: the first line of a stack repeats a message that may hold a password. */
export function framesOf({ error, reason }: Failure): string | undefined {
  if (reason !== 'handler-failed' && reason !== 'commit-failed') return undefined;
  try {
    const { stack } = Object(error) as { stack?: unknown };
    return typeof stack === 'string'
      ? describe(stack.match(/^ {4}at .*/gm)?.join('\n') ?? '')
      : undefined;
  } catch {
    return undefined;
  }
}
