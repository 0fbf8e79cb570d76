/** How far event time has come: the newest time seen, less the grace. It never goes back. */
export class Watermark {
  constructor(
    private readonly grace: number,
    public value = -Infinity,
  ) {}

  /** Event time counts only up to the present, so one future timestamp closes nothing early. */
  observe(time: number, now: number): void {
    this.value = Math.max(this.value, Math.min(time, now) - this.grace);
  }

  /** Lets event time pass while the queue is empty, so that the last windows close too. */
  idle(ms: number, now: number, others: readonly Watermark[]): void {
    // A source that has never had an event has no time of its own to go on from.
    if (this.value === -Infinity) this.value = Math.max(...others.map(({ value }) => value));
    this.observe(Math.floor(this.value + this.grace + ms), now);
  }
}
