import { getHeartbeatMs } from '../faults.js';
import { getLeaseMs } from '../replica.js';
import { RETRY_LATER_MS, TIMER_DELAY_MS } from '../workload/handler-code.js';
import { findPendingIds } from './pending.js';

/** How long work may make no progress with health up, beyond three heartbeats or two leases, and the waits that the options ask for. */
const STALL_TIMEOUT_MS = 15_000;
/** How long attempts may keep failing, with no success and with health up. */
const FAILURE_TIMEOUT_MS = 30_000;
const MIN_FAILING_MESSAGES = 5;
/** How long health may stay down when nothing is wrong any more. */
const RECOVERY_TIMEOUT_MS = 20_000;
/** Either limit is this much longer for outputs that the broker's dead-letter worker holds, which the library checks once a minute. */
const PENDING_CHECK_INTERVAL_MS = 60_000;
const MAX_WINDOW_MS = 5000;

/** Returns the longest time for which `options` may make a healthy source wait. */
export function getLongestWaitMs(options) {
  return Math.max(
    RETRY_LATER_MS,
    TIMER_DELAY_MS,
    MAX_WINDOW_MS,
    options['handler.rateLimit.duration'] ?? 0,
    ...(options['handler.retry.delayed'] ?? []),
  );
}

/** Samples the health of every replica, and compares it with whether work is stuck. */
export class HealthMonitor {
  #simulation;
  #lastDownMs = 0;
  #lastIdleMs = 0;
  #lastTroubleMs = 0;
  #lastHeldOutputMs = -Infinity;
  #downSinceMs = undefined;

  constructor(simulation) {
    this.#simulation = simulation;
  }

  /** Call once a second. */
  sample() {
    const { loop, deployment, server, pauseCount, activeDisturbanceCount } = this.#simulation;
    const { nowMs } = loop;
    const { runningReplicas } = deployment;
    const reason = runningReplicas.map((replica) => replica.getHealthReason()).find(Boolean);
    // An orchestrator sees a replica that is frozen, missing or has just started.
    const isUnavailable =
      runningReplicas.length < Math.max(1, deployment.slots.length) ||
      runningReplicas.some(({ process, startMs }) => process.isFrozen || startMs > nowMs - 1000);
    const hasWork = this.#hasWork();
    this.#downSinceMs = reason ? (this.#downSinceMs ?? nowMs) : undefined;
    if (reason || isUnavailable) {
      this.#lastDownMs = nowMs;
    }
    if (!hasWork || pauseCount > 0) {
      this.#lastIdleMs = nowMs;
    }
    if (activeDisturbanceCount > 0 || isUnavailable) {
      this.#lastTroubleMs = nowMs;
    }
    if ([...server.queues.values()].some(({ worker }) => worker?.hasRejectedMessage)) {
      this.#lastHeldOutputMs = nowMs;
    }
    this.#checkStall();
    this.#checkFailures();
    if (reason) {
      this.#checkFalseAlarm(reason, hasWork);
    }
  }

  #hasWork() {
    const { history, scenario, areWindowsFlushed } = this.#simulation;
    const waitsForWatermark = scenario.options['handler.window.time'] && !areWindowsFlushed;
    const isWaiting = (id) => waitsForWatermark && history.inputs.get(id).calls.length > 0;
    return findPendingIds(this.#simulation).some((id) => !isWaiting(id));
  }

  #checkStall() {
    const { loop, history } = this.#simulation;
    const { lastProgressMs, lastFailureMs } = history;
    const stalledMs =
      loop.nowMs - Math.max(lastProgressMs, lastFailureMs, this.#lastIdleMs, this.#lastDownMs);
    const { options } = this.#simulation.scenario;
    const detectionMs = Math.max(3 * getHeartbeatMs(options), 2 * getLeaseMs(options));
    const heldOutputMs = this.#lastHeldOutputMs === loop.nowMs ? PENDING_CHECK_INTERVAL_MS : 0;
    const waitMs = Math.max(...history.releases.map(getLongestWaitMs));
    if (stalledMs > STALL_TIMEOUT_MS + detectionMs + heldOutputMs + waitMs) {
      const text = `Health is up, and ${findPendingIds(this.#simulation)} made no progress for ${Math.round(stalledMs)} ms`;
      this.#simulation.reportViolation('unreported-stall', text);
    }
  }

  #checkFailures() {
    const { history, outageKind } = this.#simulation;
    if (!outageKind) {
      return;
    }
    const lastSuccessMs = history.calls.findLast(({ hasSucceeded }) => hasSucceeded)?.endMs ?? 0;
    const sinceMs = Math.max(lastSuccessMs, this.#lastDownMs, this.#lastIdleMs);
    const failures = history.calls.filter(
      ({ failureKind, startMs }) => failureKind && startMs > sinceMs,
    );
    const messageCount = new Set(failures.flatMap(({ ids }) => ids)).size;
    const failingMs = failures.at(-1)?.startMs - failures[0]?.startMs;
    if (messageCount >= MIN_FAILING_MESSAGES && failingMs > FAILURE_TIMEOUT_MS) {
      const text = `Health is up, and every attempt at ${messageCount} messages failed for ${Math.round(failingMs)} ms`;
      this.#simulation.reportViolation('unreported-failures', text);
    }
  }

  #checkFalseAlarm(reason, hasWork) {
    const { loop, history, scenario } = this.#simulation;
    const { options } = scenario;
    const isSinkBounded = options['sink.declare.arguments'] || options['sink.maxLength'];
    const hasHadCause =
      history.getEventCount('disturbance') > 0 || history.lastFailureMs >= 0 || isSinkBounded;
    const isRecoveryOver =
      loop.nowMs >
        Math.max(
          this.#lastTroubleMs,
          this.#downSinceMs,
          history.lastProgressMs,
          history.lastFailureMs,
        ) +
          RECOVERY_TIMEOUT_MS &&
      loop.nowMs > this.#lastHeldOutputMs + RECOVERY_TIMEOUT_MS + PENDING_CHECK_INTERVAL_MS;
    if (!hasHadCause || (isRecoveryOver && !hasWork)) {
      this.#simulation.reportViolation(
        'false-alarm',
        `Health is down, and no work is stuck: ${reason}`,
      );
    }
  }
}
