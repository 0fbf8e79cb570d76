import type { Cancel } from '../../libs/rmq-stream/src/core/clock.js';
import { HealthReporter } from '../../libs/rmq-stream/src/core/health.js';
import { ManualClock } from '../../libs/rmq-stream/src/testing/manual-clock.js';

export const PROPERTY_OPTIONS = { seed: Number(process.env.PROPERTY_SEED ?? 1), numRuns: 100 };

/** Resolves after all pending microtasks, `nextTick` callbacks and `setImmediate` callbacks. */
export function runEventLoopTurn(): Promise<void> {
  return new Promise((resolve) => setImmediate(resolve));
}

/** A `ManualClock` whose `delay` also expires only when the test advances the time. */
export class VirtualClock extends ManualClock {
  /** The `ms` argument of each call of `delay`. */
  readonly requestedDelays: number[] = [];
  private readonly pendingTimers = new Set<Cancel>();

  constructor() {
    super(0);
  }

  get pendingTimerCount(): number {
    return this.pendingTimers.size;
  }

  override after(ms: number, callback: () => void): Cancel {
    const cancel = super.after(ms, () => {
      this.pendingTimers.delete(cancel);
      callback();
    });
    this.pendingTimers.add(cancel);
    return () => {
      this.pendingTimers.delete(cancel);
      cancel();
    };
  }

  override delay(ms: number, callback: () => void): Cancel {
    this.requestedDelays.push(ms);
    return this.after(ms, callback);
  }

  /** Advances by `ms`, and runs an event loop turn at the start and after each expired timer. */
  async advanceBy(ms: number): Promise<void> {
    const targetMs = this.elapsed() + ms;
    await runEventLoopTurn();
    do {
      this.stepTowards(targetMs);
      await runEventLoopTurn();
    } while (this.elapsed() < targetMs);
  }
}

const REAL_TIME_GLOBALS = { setTimeout, clearTimeout, performance };

/**
 * Makes `setTimeout`, `clearTimeout` and `performance.now` use a new clock, until `restoreRealTime`.
 * Jest's fake timers patch the global object that `test/support/environment.js` replaces.
 */
export function installVirtualClock(): VirtualClock {
  const clock = new VirtualClock();
  Object.assign(globalThis, {
    setTimeout: (callback: () => void, ms: number) => clock.after(ms, callback),
    clearTimeout: (cancel: Cancel | undefined) => cancel?.(),
    performance: { now: () => clock.elapsed() },
  });
  return clock;
}

export function restoreRealTime(): void {
  Object.assign(globalThis, REAL_TIME_GLOBALS);
}

export function createDeferred() {
  let resolve!: () => void;
  const promise = new Promise<void>((resolvePromise) => (resolve = resolvePromise));
  return { promise, resolve };
}

export type PromiseState<T> =
  | { status: 'pending' }
  | { status: 'fulfilled'; value: T }
  | { status: 'rejected'; reason: unknown };

/** Returns the state of `promise` after one event loop turn. */
export async function getPromiseState<T>(promise: Promise<T>): Promise<PromiseState<T>> {
  return Promise.race([
    Promise.allSettled([promise]).then(([result]) => result),
    runEventLoopTurn().then(() => ({ status: 'pending' as const })),
  ]);
}

/** Returns whether `promise` is still pending after one event loop turn. Throws if it rejects. */
export async function isPending(promise: Promise<unknown>): Promise<boolean> {
  const state = await getPromiseState(promise);
  if (state.status === 'rejected') {
    throw state.reason;
  }
  return state.status === 'pending';
}

/** Returns a `HealthReporter`, and the lines that it logs at the info level. */
export function createHealthReporter() {
  const infoLines: string[] = [];
  const health = new HealthReporter('source', {
    log: (line) => infoLines.push(line),
    warn: () => undefined,
    error: () => undefined,
  });
  return { health, infoLines };
}

export function repeatCall(count: number, callback: (index: number) => void): void {
  for (let index = 0; index < count; index++) {
    callback(index);
  }
}
