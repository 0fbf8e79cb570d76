import type { Clock } from '../core/clock.js';
import { abortable, sleep } from '../core/waiting.js';
import type { MessageInput } from './input.js';

/** The waits between looks at the backlog. */
const POLL = { first: 5, longest: 250 };

/** The messages that were queued at `time` have been emitted once `emitted` in all have. */
interface Mark {
  readonly time: number;
  readonly emitted: number;
}

/** Tells up to which time an input has emitted all that was queued, so that timers can follow those messages. */
export class BacklogBarrier {
  private marks: Mark[] = [];
  private reached = -Infinity;
  private lookedAt = -Infinity;

  constructor(
    private readonly messages: MessageInput,
    private readonly clock: Clock,
  ) {}

  /** Resolves with the time that has been reached, once that is `time` or later, or the clock has gone back. */
  async pass(time: number, signal: AbortSignal): Promise<number> {
    for (let pause = POLL.first; ;) {
      const now = this.clock.now();
      if (now < (this.marks.at(-1)?.time ?? this.reached))
        [this.marks, this.reached] = [[], -Infinity];
      this.advance();
      if (this.reached >= time || now < time) return this.reached;
      const wait = this.lookedAt + pause - performance.now();
      if (wait > 0) await sleep(Math.min(wait, POLL.first), signal);
      else {
        await abortable(this.look(), signal);
        pause = Math.min(2 * pause, POLL.longest);
      }
      signal.throwIfAborted();
    }
  }

  /** Each look is kept, so a timer that comes due during this wait is late by one backlog and not by two. */
  private async look(): Promise<void> {
    const time = this.clock.now();
    const backlog = await this.messages.backlog().catch(() => Infinity);
    const emitted = this.messages.emitted + backlog;
    this.lookedAt = performance.now();
    // Messages can also leave a queue by expiring, so a later look may ask for less.
    while (this.marks.length > 0 && this.marks.at(-1)!.emitted >= emitted) this.marks.pop();
    this.marks.push({ time, emitted });
  }

  private advance(): void {
    while (this.marks[0] && this.marks[0].emitted <= this.messages.emitted)
      this.reached = this.marks.shift()!.time;
  }
}
