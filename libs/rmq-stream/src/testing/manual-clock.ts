import type { Cancel, Clock } from '../core/clock.js';

interface Deadline {
  readonly at: number;
  readonly callback: () => void;
}

/** Time that stands still until it is moved. Backoffs and other mere pauses take no time at all. */
export class ManualClock implements Clock {
  private readonly deadlines = new Set<Deadline>();
  private readonly tickers = new Set<(elapsed: number) => void>();

  private error = 0;

  constructor(private time: number) {}

  /** Sets the clock forward or back, with no time passing. */
  jump(ms: number): void {
    this.error += ms;
    for (const tick of this.tickers) tick(0);
  }

  now(): number {
    return this.time + this.error;
  }

  elapsed(): number {
    return this.time;
  }

  after(ms: number, callback: () => void): Cancel {
    const deadline = { at: this.time + ms, callback };
    this.deadlines.add(deadline);
    return () => this.deadlines.delete(deadline);
  }

  delay(_ms: number, callback: () => void): Cancel {
    const timer = setTimeout(callback, 0);
    return () => clearTimeout(timer);
  }

  every(_ms: number, callback: (elapsed: number) => void): Cancel {
    this.tickers.add(callback);
    return () => this.tickers.delete(callback);
  }

  /** Moves to the next deadline, or until `elapsed()` is `target` if that comes first. */
  stepTowards(target: number): void {
    const next = Math.max(
      this.time,
      [...this.deadlines].reduce((first, { at }) => Math.min(first, at), target),
    );
    const elapsed = next - this.time;
    this.time = next;
    for (const tick of this.tickers) tick(elapsed);
    for (const deadline of [...this.deadlines]) {
      if (deadline.at <= next && this.deadlines.delete(deadline)) deadline.callback();
    }
  }
}
