import type { Outcome } from '../checkpoint/outcome.js';
import type { Clock } from '../core/clock.js';
import { RetryLaterError } from '../core/errors.js';
import type { HealthReporter } from '../core/health.js';
import { LIMITS } from '../core/limits.js';
import type { Counts } from '../core/telemetry.js';
import { describe, quote } from '../core/text.js';
import { abortable, backoff, ignore, onAbort, sleep } from '../core/waiting.js';
import type { Failure } from './failure.js';
import { StateNotReady } from './lookups.js';
import type { OutageDetector } from './outage.js';
import type { Halts, WorkItem } from './work-item.js';

/** With unlimited attempts, this many failures mean that the line is held. */
const HOLDING_AFTER = 3;
const STATE_TIMEOUT_MS = 8000;

/** `again` does not count as an attempt. `give-back` leaves the message to its queue. A delay is `listed` if it is one of `retry.delayed`. */
export type NextStep =
  'retry' | 'again' | 'dead' | 'give-back' | { readonly ms: number; readonly listed: boolean };

/** An item's last failed attempt. */
export interface Setback {
  readonly number: number;
  readonly error: unknown;
  /** Whether the next attempt has yet to start. */
  isWaiting: boolean;
}

/** Decides what follows a failed attempt, and waits until it is time for that. */
export class Retries {
  private readonly holding = new Set<WorkItem>();
  private readonly failing = new WeakMap<WorkItem, Setback>();

  /** `aside` lets other keys have the slot during a wait. */
  constructor(
    private readonly outages: OutageDetector,
    readonly aside: (wait: Promise<void>) => Promise<void>,
    private readonly clock: Clock,
    private readonly health: HealthReporter,
    private readonly counts: Counts,
    private readonly halts: Halts,
  ) {
    // An item whose run ends with an error never reaches `ended`.
    onAbort(halts.abandoned, () =>
      [...this.holding].forEach((item) => this.ended(item, undefined)),
    );
  }

  async after(item: WorkItem, number: number, failure: Failure): Promise<NextStep> {
    if (failure.error instanceof StateNotReady) return this.awaitState(failure.error);
    const next = failure.retryable ? await this.afterRetryable(item, number, failure) : 'dead';
    // A failure during shutdown may be due to the shutdown.
    if (this.halts.stopping.aborted) return 'give-back';
    if (next === 'retry') {
      this.counts.retries++;
      this.failing.get(item)!.isWaiting = false;
    }
    return next;
  }

  setbackOf(item: WorkItem): Readonly<Setback> | undefined {
    return this.failing.get(item);
  }

  /** `kind` is missing if the item was given back. */
  ended(item: WorkItem, kind: Outcome['kind'] | undefined): void {
    if (kind === 'done')
      this.outages.succeeded(!this.failing.has(item) && !item.record.wait?.round);
    if (this.holding.size > 0 && this.holding.delete(item) && this.holding.size === 0)
      this.health[kind === 'done' ? 'clear' : 'forget']('holding');
  }

  private async awaitState({ state, ready }: StateNotReady): Promise<NextStep> {
    await this.health.raiseIfSlow(
      {
        topic: `state ${state}`,
        reason: `waiting until the state ${quote(state)} has caught up with its backlog`,
        timeoutMs: STATE_TIMEOUT_MS,
        signal: this.halts.draining,
      },
      abortable(ready, this.halts.draining).catch(ignore),
    );
    return this.halts.draining.aborted ? 'give-back' : 'again';
  }

  private async afterRetryable(
    item: WorkItem,
    number: number,
    failure: Failure,
  ): Promise<NextStep> {
    const { stopping, draining } = this.halts;
    const { attempts, delay, maxDelay, delayed = [] } = item.handler!.config.retry;
    const { round = 0, attempts: before = 0 } = item.record.wait ?? {};
    const { error } = failure;
    const named =
      error instanceof RetryLaterError && error.after >= 0
        ? Math.min(error.after, LIMITS.delay)
        : undefined;
    const left = attempts - (number - before);
    this.outages.failed(!this.failing.has(item));
    this.failing.set(item, { number, error, isWaiting: true });

    if (round < delayed.length && (left <= 0 || (named ?? 0) > maxDelay))
      return { ms: Math.ceil(named ?? delayed[round]!), listed: named === undefined };
    if (left <= 0) {
      // With one attempt in all, the handler may not be safe to run twice.
      do
        if (!this.outages.isBadTime || !(await this.outages.keeps(failure, draining)))
          return 'dead';
      while (attempts === 1 && round === 0 && !draining.aborted);
      if (named) await sleep(named, stopping, this.clock);
      return draining.aborted ? 'give-back' : 'retry';
    }

    if (left === Infinity && number >= HOLDING_AFTER) {
      this.holding.add(item);
      this.health.raise(
        'holding',
        `${item.handler!.name} keeps failing, and holds the line: ${describe(error)}`,
      );
    }
    const wait = sleep(named ?? backoff(number - before, delay, maxDelay), stopping, this.clock);
    // In a bad time, more messages would only fail too.
    await (this.outages.isBadTime ? wait : this.aside(wait));
    return 'retry';
  }
}
