import type { Attempt } from './work-item.js';

/** A handler call that is still to be made. All items whose progress is the same instance are part of it. */
export class PlannedCall {
  constructor(readonly attemptNumber: number) {}
}

/**
 * How far an item has come. A string other than `finished` says why its handler is not called.
 * `undefined` returns it, and all items behind it, to their queue.
 */
export type Progress =
  PlannedCall | Attempt | 'duplicate' | 'skipped' | 'stale' | 'waits' | 'finished' | undefined;

export function isAttempt(progress: Progress): progress is Attempt {
  return typeof progress === 'object' && !(progress instanceof PlannedCall);
}
