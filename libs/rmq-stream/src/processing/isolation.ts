import { Condition } from '../core/condition.js';

/** Other work stays out this long after a suspect, since the next one usually follows. */
const LINGER = 20;

/** Where it is recorded that a suspect has stopped running. */
export interface Acquittal {
  flush(): Promise<unknown>;
}

/** Lets a suspect run with no other handler of the process beside it. Suspects go first. */
export class Isolation {
  /** Whether ordinary work may start. */
  isOpen = true;
  private running = 0;
  private readonly line: symbol[] = [];
  private reopening: NodeJS.Timeout | undefined;
  private readonly acquittals = new Set<Acquittal>();
  private readonly changed = new Condition();

  async opened(signal: AbortSignal): Promise<void> {
    while (!this.isOpen) await this.changed.until(() => this.isOpen, signal);
  }

  /** Handlers report the calls that outlast their turn of the event loop. */
  count(calls: 1 | -1): void {
    this.running += calls;
    this.changed.notify();
  }

  /** Resolves, once the caller is alone, with the function that ends that. */
  async enter(signal: AbortSignal, acquittal: Acquittal): Promise<() => void> {
    const place = Symbol();
    const leave = (): void => {
      this.line.splice(this.line.indexOf(place), 1);
      this.acquittals.add(acquittal);
      if (this.line.length === 0) this.reopening = setTimeout(() => void this.reopen(), LINGER);
      this.changed.notify();
    };
    this.line.push(place);
    this.isOpen = false;
    clearTimeout(this.reopening);
    try {
      await this.changed.until(() => this.line[0] === place && this.running === 0, signal);
      return leave;
    } catch (error) {
      leave();
      throw error;
    }
  }

  /** Until the broker knows that the suspects have left, a crash of other work would be blamed on them. */
  private async reopen(): Promise<void> {
    const { reopening } = this;
    await Promise.all([...this.acquittals].map((it) => it.flush()));
    if (this.line.length > 0 || this.reopening !== reopening) return;
    this.isOpen = true;
    this.changed.notify();
  }
}
