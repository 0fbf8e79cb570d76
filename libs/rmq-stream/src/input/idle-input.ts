import type { Position, Write } from '../checkpoint/outcome.js';
import type { Clock } from '../core/clock.js';
import { ignore, whenAborted } from '../core/waiting.js';
import type { ItemOutcome } from '../processing/item-outcome.js';
import { dueRecord } from '../processing/record.js';
import type { StreamTime } from '../state/stream-time.js';
import type { Emit, Input, MessageInput } from './input.js';
import type { WindowProgress } from './window-progress.js';

/** For `window.idle`: lets event time pass on a queue that has been empty for a while. */
export class IdleInput implements Input, Position<ItemOutcome> {
  isIdle = true;
  private emit: Emit = ignore;
  private quietSince: number;
  /** The watermark has moved for the quiet up to this moment. */
  private countedUpTo: number;

  constructor(
    private readonly after: number,
    private readonly member: number,
    private readonly time: StreamTime,
    private readonly windows: WindowProgress,
    private readonly messages: MessageInput,
    private readonly clock: Clock,
    private readonly draining: AbortSignal,
  ) {
    this.quietSince = this.countedUpTo = clock.elapsed();
  }

  run(emit: Emit): Promise<void> {
    this.emit = emit;
    return whenAborted(this.draining);
  }

  tick(): void {
    const { messages, clock } = this;
    const [now, { emitted }] = [clock.elapsed(), messages];
    if (
      !this.isIdle ||
      now - this.quietSince < this.after ||
      this.windows.open === 0 ||
      messages.inFlight > 0
    )
      return;
    this.isIdle = false;
    void messages
      .backlog()
      .catch(ignore)
      .then((backlog) => {
        this.isIdle = true;
        if (backlog !== 0 || emitted !== messages.emitted) return;
        const { watermarks } = this.time;
        watermarks[this.member]!.idle(now - this.countedUpTo, clock.now(), watermarks);
        this.countedUpTo = now;
        this.emit(dueRecord(null, this.time.now(), this.member));
      });
  }

  writesAfter(): Write[] {
    return [];
  }

  committed(outcomes: readonly ItemOutcome[]): void {
    if (outcomes.some(({ item, member }) => member === this.member && !item.isDue))
      this.quietSince = this.countedUpTo = this.clock.elapsed();
  }

  close(): Promise<void> {
    return Promise.resolve();
  }
}
