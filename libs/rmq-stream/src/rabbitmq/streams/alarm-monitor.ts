import { ignore, sleep } from '../../core/waiting.js';

const CHECK_INTERVAL_MS = 2000;

/** The broker's own words for a disk alarm over AMQP. No other alarm blocks the stream protocol. */
export const DISK_ALARM_REASON = 'low on disk';

/**
 * Finds out whether a disk alarm is why a publisher gets no confirms. The broker stops reading from
 * an open connection without notice, and states the alarm only to a new publisher.
 */
export class AlarmMonitor {
  /** The broker's reason, while an alarm blocks the publisher. */
  reason: string | undefined;
  private confirmCount = 0;

  /** `hasDiskAlarm` declares a publisher on a new connection. */
  constructor(private readonly hasDiskAlarm: () => Promise<boolean>) {}

  /** Call for each confirm frame. */
  recordConfirm(): void {
    this.confirmCount++;
    this.reason = undefined;
  }

  /** Checks for an alarm after each interval in which `isAwaitingConfirm` held and no confirm arrived. */
  async run(isAwaitingConfirm: () => boolean, signal: AbortSignal): Promise<void> {
    while (!signal.aborted) {
      const { confirmCount } = this;
      const wasAwaitingConfirm = isAwaitingConfirm();
      const isStalled = (): boolean =>
        wasAwaitingConfirm && this.confirmCount === confirmCount && !signal.aborted;
      await sleep(CHECK_INTERVAL_MS, signal);
      if (isStalled()) {
        const hasAlarm = await this.hasDiskAlarm().catch(ignore);
        this.reason = hasAlarm && isStalled() ? DISK_ALARM_REASON : undefined;
      }
    }
  }
}
