import type { Clock } from '../core/clock.js';
import { Condition } from '../core/condition.js';
import { Fifo } from '../core/fifo.js';
import type { HealthReporter } from '../core/health.js';
import { describe } from '../core/text.js';
import { backoff, childOf, ignore, sleep } from '../core/waiting.js';
import type { Failure } from './failure.js';

/** A bad time is this many failures among the first attempts of the last so many messages. */
const BAD_TIME = { failures: 20, of: 30 };
/** So many successes in a row end it. */
const RECOVERY = 3;
/** If this many messages pass at once while no retry does, the others are simply bad. */
const PROOF = { successes: 5, expiresAfterFailures: 60 };
/**
 * While nothing succeeds, an outage looks just like a run of bad messages. So messages are still given up,
 * at a pace that gets through a few hundred bad ones in minutes, and then ever more slowly.
 */
const PACE = { ms: 700, for: 250, growth: 1.01, slowest: 15_000 };
/** A retry that succeeds shows that waiting helps, for this many ticks. */
const HOPE = 5;
const RETRY_EVERY = 1000;
const TOPIC = 'failures';

/** Tells a bad time from bad messages, by the failures that another attempt could mend. */
export class OutageDetector {
  private readonly recent = new Fifo<boolean>();
  private failures = 0;
  private streak = 0;
  private failureStreak = 0;
  private proof = 0;
  private hope = 0;
  private givenUp = 0;
  private pacing = false;
  private kept = 0;
  private quietTicks = 0;
  private readonly changed = new Condition();

  constructor(
    private readonly health: HealthReporter,
    private readonly clock: Clock,
  ) {}

  get isBadTime(): boolean {
    return (
      this.failures >= BAD_TIME.failures && this.streak < RECOVERY && this.proof < PROOF.successes
    );
  }

  failed(isFirstAttempt: boolean): void {
    this.streak = 0;
    if (!isFirstAttempt) return;
    this.sample(true);
    if (++this.failureStreak >= PROOF.expiresAfterFailures) this.proof = 0;
  }

  succeeded(isFirstAttempt: boolean): void {
    if (this.failures === 0) return;
    const wasBadTime = this.isBadTime;
    this.streak++;
    this.failureStreak = 0;
    if (isFirstAttempt) this.sample(false);
    else this.hope = HOPE;
    this.proof =
      isFirstAttempt && 2 * this.failures > BAD_TIME.of
        ? this.proof + Number(this.failures >= BAD_TIME.failures)
        : 0;
    if (!wasBadTime || this.isBadTime) return;
    this.changed.notify();
    this.givenUp = 0;
    this.health.clear(TOPIC);
  }

  /** For a message that has run out of attempts in a bad time. Tells whether to keep it, after a wait for its next attempt. */
  async keeps({ reason, error }: Failure, halted: AbortSignal): Promise<boolean> {
    if (!this.health.has(TOPIC)) {
      const text = `slowing down and keeping messages, since ${this.failures} of the last ${this.recent.length} failed`;
      this.health.raise(TOPIC, `${text} (${reason}: ${describe(error)})`);
    }
    this.quietTicks = 0;
    if (this.hope === 0 && !this.pacing) {
      this.pacing = true;
      const pause = PACE.ms * PACE.growth ** Math.max(0, this.givenUp++ - PACE.for);
      void sleep(Math.min(pause, PACE.slowest), halted, this.clock).then(() => {
        this.pacing = false;
        this.changed.notify();
      });
      return false;
    }

    const over = childOf(halted);
    const wait = sleep(backoff(1, RETRY_EVERY, RETRY_EVERY), over.signal, this.clock);
    // The first in line tries as soon as it may be given up.
    const isFirst = this.kept++ === 0 && this.pacing;
    await Promise.race([
      wait,
      this.changed
        .until(() => !this.isBadTime || (isFirst && !this.pacing), over.signal)
        .catch(ignore),
    ]);
    over.abort();
    // Hope also fades with the waits themselves, since the harness's clock does not tick during them.
    if (--this.kept === 0) this.hope = Math.max(0, this.hope - HOPE / 50);
    return true;
  }

  /** With no message left to fail, the source is no longer held up. */
  tick(): void {
    this.hope = Math.max(0, this.hope - 1);
    if (this.kept === 0 && ++this.quietTicks > HOPE) this.health.forget(TOPIC);
  }

  private sample(failed: boolean): void {
    this.recent.push(failed);
    this.failures += Number(failed);
    if (this.recent.length > BAD_TIME.of) this.failures -= Number(this.recent.shift());
  }
}
