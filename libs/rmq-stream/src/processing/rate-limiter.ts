import type { Clock } from '../core/clock.js';
import { Condition } from '../core/condition.js';
import { Fifo } from '../core/fifo.js';
import type { HealthReporter } from '../core/health.js';
import { type Linked, LinkedList } from '../core/linked-list.js';
import { Retrier } from '../core/retrier.js';
import type { Permits } from '../core/store.js';
import { describe } from '../core/text.js';
import { childOf, ignore, onAbort, whenAborted } from '../core/waiting.js';

/** A shared permit must be used within this many milliseconds, and counts for that much longer. */
const VALIDITY = { least: 20, most: 5000 };
/** A wait longer than this would keep messages past the broker's consumer timeout. */
const LONG_WAIT = 120_000;

export interface RateLimit {
  readonly max: number;
  readonly duration: number;
}

/** Asks the store that replicas share for up to `count` permits, which last for `ms`. */
export type SharedPermits = (count: number, ms: number) => Promise<Permits>;

/** The right to start one call. It counts towards the limit from its grant until `duration` after `redeem`. */
export interface Permit {
  /** Call when the call starts, or will not. Returns false if other replicas may no longer count it. Later calls do nothing. */
  redeem(): boolean;
}

/** `askedAt` and `validityMs` bound the time in which a permit from the store must be redeemed. */
interface Grant extends Permits {
  readonly lifetime?: { readonly askedAt: number; readonly validityMs: number };
}

interface Waiter extends Linked<Waiter> {
  readonly start: (permit: Permit) => void;
}

/** Lets at most `max` calls start in any span of `duration`, in the order in which they ask. */
export class RateLimiter {
  private readonly starts = new Fifo<{ at: number }>();
  private readonly waiters = new LinkedList<Waiter>();
  private isServing = false;
  private roundTrip = 0;
  /** How long the last permit from the store took from its request to `redeem`. */
  private startDelayMs = 0;
  private readonly redeemed = new Condition();
  private readonly retrier: Retrier;

  /** `onLongWait` is to give the messages back for that many milliseconds. */
  constructor(
    private readonly limit: RateLimit,
    private readonly shared: SharedPermits | undefined,
    private readonly clock: Clock,
    health: HealthReporter,
    private readonly onLongWait: (ms: number) => void,
    private readonly stopping: AbortSignal,
  ) {
    this.retrier = new Retrier(health, 'rate limit');
  }

  /** Resolves when the call may start, or with `undefined` when the signal aborts. */
  acquire(signal: AbortSignal): Promise<Permit | undefined> {
    return new Promise((resolve) => {
      const waiter: Waiter = { start: (permit) => (unlink(), resolve(permit)) };
      this.waiters.add(waiter);
      const unlink = onAbort(signal, () => (this.waiters.delete(waiter), resolve(undefined)));
      if (!this.isServing) void this.serve();
    });
  }

  private async serve(): Promise<void> {
    const { waiters, clock, stopping } = this;
    this.isServing = true;
    while (waiters.size > 0 && !stopping.aborted) {
      const { granted, waitMs, lifetime } = await this.ask();
      this.grant(Math.min(granted, waiters.size), lifetime);
      if (granted > 0 || waitMs <= 0) continue;
      if (waitMs > LONG_WAIT) this.onLongWait(waitMs);
      const over = childOf(stopping);
      const cancel = clock.after(Math.ceil(waitMs), () => over.abort());
      await whenAborted(over.signal).then(cancel);
    }
    this.retrier.giveUp();
    this.isServing = false;
  }

  private grant(count: number, lifetime: Grant['lifetime']): void {
    for (let remainingCount = count; remainingCount > 0; remainingCount--) {
      const waiter = this.waiters.first!;
      this.waiters.delete(waiter);
      waiter.start(this.createPermit(lifetime));
    }
  }

  private createPermit(lifetime: Grant['lifetime']): Permit {
    const start = { at: Infinity };
    this.starts.push(start);
    let isRedeemed = false;
    const recordStart = (): void => {
      start.at = this.clock.elapsed();
      this.redeemed.notify();
    };
    const redeem = (): boolean => {
      if (isRedeemed) {
        return false;
      }
      isRedeemed = true;
      // It counts from when the call has surely begun.
      setImmediate(recordStart);
      if (!lifetime) {
        return true;
      }
      const delayMs = performance.now() - lifetime.askedAt;
      // Bounded, or the permits after an outage would last as long as it did.
      this.startDelayMs = Math.min(delayMs, 2 * lifetime.validityMs);
      return delayMs <= lifetime.validityMs;
    };
    return { redeem };
  }

  private async ask(): Promise<Grant> {
    const { starts, limit, clock } = this;
    while (starts.length > 0 && starts.peek()!.at + limit.duration <= clock.elapsed())
      starts.shift();
    const room = Math.min(Math.max(0, limit.max - starts.length), this.waiters.size);
    if (room === 0 && starts.peek()!.at === Infinity) {
      await this.redeemed.until(() => starts.peek()!.at < Infinity, this.stopping).catch(ignore);
      return { granted: 0, waitMs: 0 };
    }
    if (room === 0)
      return { granted: 0, waitMs: starts.peek()!.at + limit.duration - clock.elapsed() };
    if (!this.shared) return { granted: room, waitMs: 0 };

    const validity = Math.max(
      Math.min(Math.max(limit.duration / 50, VALIDITY.least), VALIDITY.most),
      3 * this.roundTrip,
      2 * this.startDelayMs,
    );
    const askedAt = performance.now();
    try {
      const permits = await this.shared(
        room,
        Math.ceil(limit.duration + validity + VALIDITY.least),
      );
      this.retrier.succeeded();
      this.roundTrip = performance.now() - askedAt;
      if (permits.granted > 0 && this.roundTrip > validity) {
        return { granted: 0, waitMs: 0 };
      }
      return { ...permits, lifetime: { askedAt, validityMs: validity } };
    } catch (error) {
      await this.retrier.failed(
        `The rate limit cannot be checked: ${describe(error)}`,
        this.stopping,
      );
      return { granted: 0, waitMs: 0 };
    }
  }
}
