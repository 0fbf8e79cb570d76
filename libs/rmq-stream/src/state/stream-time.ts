import type { Clock } from '../core/clock.js';
import type { Watermark } from './watermark.js';

/** A clock that is set back by up to this much is waited for, so that no window opens twice. */
const SETBACK = 60_000;

/** The time by which a task's windows close: the watermark of its slowest source, or else the clock. */
export class StreamTime {
  private latest = 0;

  /** `span` is the length of the longest window that goes by the clock. */
  constructor(
    private readonly clock: Clock,
    readonly watermarks: readonly Watermark[],
    private readonly span = Infinity,
  ) {}

  get isEventTime(): boolean {
    return this.watermarks.length > 0;
  }

  now(): number {
    if (this.isEventTime)
      return this.watermarks.reduce((slowest, { value }) => Math.min(slowest, value), Infinity);
    const now = this.clock.now();
    if (now > this.latest || now < this.latest - SETBACK || this.span === Infinity)
      this.latest = now;
    return this.latest;
  }

  /** A window that ends later than this was opened while the clock was ahead. */
  get horizon(): number {
    return this.isEventTime ? Infinity : this.now() + this.span + SETBACK;
  }

  hasClosed(end: number): boolean {
    return end <= this.now() || (end > this.horizon && end < Infinity);
  }
}
