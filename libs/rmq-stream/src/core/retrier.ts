import type { HealthReporter } from './health.js';
import { backoff, sleep } from './waiting.js';

const WAITS = { first: 50, longest: 2000 };

/** Paces the attempts at something that must succeed in the end, and reports while it does not. */
export class Retrier {
  private failures = 0;
  private since = 0;

  /** A failure that clears within `grace` milliseconds is not reported. */
  constructor(
    private readonly health: HealthReporter,
    private readonly topic: string,
    private readonly grace = 0,
  ) {}

  get failing(): boolean {
    return this.failures > 0;
  }

  /** Resolves when it is time to try again, or when the signal aborts. */
  failed(reason: string, signal: AbortSignal, { first, longest } = WAITS): Promise<void> {
    if (signal.aborted) return Promise.resolve();
    if (this.failures++ === 0) this.since = performance.now();
    if (performance.now() - this.since >= this.grace) this.health.raise(this.topic, reason);
    return sleep(backoff(this.failures, first, longest), signal);
  }

  report(reason: string): void {
    this.health.raise(this.topic, reason);
  }

  succeeded(): void {
    this.failures = 0;
    this.health.clear(this.topic);
  }

  giveUp(): void {
    this.health.forget(this.topic);
  }
}
