import type { Broker } from '../core/broker.js';
import { atMost, limiter } from '../core/waiting.js';

/** The minimum time between two periodic checks that find no pending output. */
const CHECK_INTERVAL_MS = 60_000;
/** After a check that found pending outputs, the interval starts here and doubles up to `CHECK_INTERVAL_MS`. */
const FIRST_RECHECK_DELAY_MS = 1000;
/** Ticks between a release and the check of it. Under steady traffic, the check waits longer for an idle tick. */
const DELAY_TICKS = { idle: 2, busy: 5 };
/** A check that waits for a blocked sink lets the next one start after this time. */
const EXCLUSIVE_CHECK_TIMEOUT_MS = 3000;

/** The checks of one connection run sequentially, since each sends over a thousand padding messages. */
const mutexes = new WeakMap<Broker, ReturnType<typeof limiter>>();

/** Decides when a staging queue's pending-count check runs, and keeps its last result. */
export class PendingCountSchedule {
  /** True if the last check found outputs that the broker's dead-letter worker has not delivered. */
  hasPendingOutputs = false;
  private needsRecheck = false;
  private nextCheckAt = -Infinity;
  private recheckDelayMs = FIRST_RECHECK_DELAY_MS;
  private uncheckedTicks = 0;
  private previousReleasedCount = 0;

  /** True if the interval after the last check has passed. */
  get hasIntervalPassed(): boolean {
    return performance.now() >= this.nextCheckAt;
  }

  /**
   * Call once a tick. Returns true if a periodic check is due. `checkedCount` is the
   * `releasedCount` at the last check that found no pending output.
   */
  tick(releasedCount: number, checkedCount: number): boolean {
    const isIdle = releasedCount === this.previousReleasedCount;
    this.previousReleasedCount = releasedCount;
    this.uncheckedTicks = releasedCount === checkedCount ? 0 : this.uncheckedTicks + 1;
    const delayTicks = isIdle ? DELAY_TICKS.idle : DELAY_TICKS.busy;
    return (this.needsRecheck || this.uncheckedTicks >= delayTicks) && this.hasIntervalPassed;
  }

  /**
   * Records the result of a check, and sets the time of the next one. `needsRecheck` asks for another
   * although nothing more is released. That ends once the delay has grown to `CHECK_INTERVAL_MS`.
   */
  recordResult(hasPendingOutputs: boolean, needsRecheck = false): void {
    this.hasPendingOutputs = hasPendingOutputs;
    this.needsRecheck = needsRecheck && this.recheckDelayMs < CHECK_INTERVAL_MS;
    if (hasPendingOutputs || needsRecheck) {
      this.nextCheckAt = performance.now() + this.recheckDelayMs;
      this.recheckDelayMs = Math.min(2 * this.recheckDelayMs, CHECK_INTERVAL_MS);
    } else {
      this.nextCheckAt = performance.now() + CHECK_INTERVAL_MS;
      this.recheckDelayMs = FIRST_RECHECK_DELAY_MS;
    }
  }
}

/** Starts `check` once the earlier checks on the connection `broker` have finished. */
export function runCheckSequentially<T>(broker: Broker, check: () => Promise<T>): Promise<T> {
  const mutex = mutexes.get(broker) ?? limiter(1);
  mutexes.set(broker, mutex);
  return new Promise((resolve) => {
    void mutex(() => {
      const result = check();
      resolve(result);
      return atMost(EXCLUSIVE_CHECK_TIMEOUT_MS, result);
    });
  });
}
