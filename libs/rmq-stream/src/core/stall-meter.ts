const SAMPLE_EVERY = 1000;

/** Notices when the event loop was blocked, so that heartbeats and leases can allow for it. */
export class StallMeter {
  private last = performance.now();
  private longest = { ms: 0, at: -Infinity };
  private readonly timer = setInterval(() => this.sample(), SAMPLE_EVERY).unref();

  /** A stall is remembered for `memory` milliseconds, unless a longer one follows. */
  constructor(private readonly memory: number) {}

  /** The length of the longest recent stall, which may be up to a second more than this. */
  get stall(): number {
    this.sample();
    return this.longest.ms;
  }

  stop(): void {
    clearInterval(this.timer);
  }

  private sample(): void {
    const at = performance.now();
    const ms = Math.max(0, at - this.last - SAMPLE_EVERY);
    this.last = at;
    if (at - this.longest.at > this.memory) this.longest = { ms, at };
    else if (2 * ms > this.longest.ms) this.longest = { ms: Math.max(ms, this.longest.ms), at };
  }
}
