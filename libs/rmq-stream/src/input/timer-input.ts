import type { Journal } from '../checkpoint/journal.js';
import { KEYS, parseDue, rangeOf } from '../checkpoint/keys.js';
import type { Position, Write } from '../checkpoint/outcome.js';
import type { Clock } from '../core/clock.js';
import { Condition } from '../core/condition.js';
import { digest } from '../core/text.js';
import { ignore } from '../core/waiting.js';
import type { ItemOutcome } from '../processing/item-outcome.js';
import { dueRecord, type InputRecord } from '../processing/record.js';
import type { StreamTime } from '../state/stream-time.js';
import type { BacklogBarrier } from './backlog-barrier.js';
import type { Emit, Input } from './input.js';
import { identityOf, type Probation } from './probation.js';

const PAGE = 500;
const KEYS_AT_ONCE = 16;

/** Emits the keys that have a timer, a window or a TTL due, from the store's index, a page at a time. */
export class TimerInput implements Input, Position<ItemOutcome> {
  /** No entry that is still to be emitted is earlier than this, or sorts before `after`. */
  private earliest = 0;
  private after = KEYS.due(0);
  /** Entries later than this have been looked for. They are from a clock that was ahead. */
  private sweptFrom = Infinity;
  /** Emitted, and not committed yet. */
  private readonly underway = new Set<string>();
  private isScanning = false;
  private readonly changed = new Condition();

  /** The records are `member`'s. Timers and TTLs wait at `barriers`. Windows have none, since waiting messages do not belong in a closed one. */
  constructor(
    private readonly journal: Journal,
    private readonly time: StreamTime,
    private readonly clock: Clock,
    private readonly member: number,
    private readonly barriers: readonly BacklogBarrier[],
    private readonly recordsOf: ((due: InputRecord) => Promise<InputRecord[]>) | undefined,
    private readonly probation: Probation,
    private readonly draining: AbortSignal,
  ) {}

  get isIdle(): boolean {
    return !this.isScanning && this.underway.size === 0 && !this.isDue;
  }

  async run(emit: Emit): Promise<void> {
    const { probation, time } = this;
    for (let isFirst = true; ; isFirst = false) {
      await this.untilDue();
      this.isScanning = true;
      const { earliest } = this;
      const dueBy = Math.min(
        ...(await Promise.all(this.barriers.map((it) => it.pass(earliest, this.draining)))),
        time.now(),
      );
      const keys = time.horizon < this.sweptFrom ? await this.sweep(time.horizon) : [];
      keys.push(...(await this.scan(dueBy)));
      // Those that were overdue at the start may be what the last process died of.
      if (isFirst && keys.length > 0) await probation.begin();
      const { isCrashLoop } = probation;
      for (let next = 0; next < keys.length; next += KEYS_AT_ONCE) {
        const due = keys
          .slice(next, next + KEYS_AT_ONCE)
          .map((key) => dueRecord(key, dueBy, this.member));
        const records = this.recordsOf ? (await Promise.all(due.map(this.recordsOf))).flat() : due;
        for (const record of records) {
          if (isCrashLoop)
            await probation.isolate(record, digest(record.dueKey ?? identityOf(record), 22), emit);
          else emit(probation.watch(record));
        }
      }
      this.isScanning = false;
    }
  }

  /** A wait for the next entry does not see the clock being set. */
  tick(): void {
    this.sweptFrom = Math.max(this.sweptFrom, this.time.horizon);
    this.changed.notify();
  }

  writesAfter(): Write[] {
    return [];
  }

  committed(outcomes: readonly ItemOutcome[]): void {
    for (const { item, sealed } of outcomes) {
      const isBack = item.isDue || item.record.wait?.line?.isLast;
      if (isBack) this.underway.delete(item.key!);
      if (sealed && (isBack || sealed.due !== sealed.wasDue)) this.note(sealed.due);
    }
    this.changed.notify();
  }

  close(): Promise<void> {
    return Promise.resolve(this.probation.close());
  }

  private get isDue(): boolean {
    return this.earliest <= this.time.now() || this.time.horizon < this.sweptFrom;
  }

  private note(due: number): void {
    if (due > this.earliest || due === Infinity) return;
    [this.earliest, this.after] = [due, KEYS.due(due)];
  }

  private async untilDue(): Promise<void> {
    const isReady = (): boolean => this.isDue && this.underway.size <= PAGE;
    while (!isReady()) {
      const { earliest } = this;
      // Event time moves only with checkpoints.
      const wait = this.time.isEventTime || this.isDue ? Infinity : earliest - this.time.now();
      let hasRung = false;
      const ring = (): void => {
        hasRung = true;
        this.changed.notify();
      };
      const cancel = wait < Infinity ? this.clock.after(wait, ring) : ignore;
      await this.changed
        .until(() => hasRung || this.earliest !== earliest || isReady(), this.draining)
        .finally(cancel);
    }
    this.draining.throwIfAborted();
  }

  /** Gives the due keys of the next page that are not under way. */
  private async scan(dueBy: number): Promise<string[]> {
    this.earliest = Infinity;
    const page = await this.journal.scan(this.after, rangeOf('due')[1], PAGE);
    const keys: string[] = [];
    for (const [index, [entry]] of page.entries()) {
      const { at, key } = parseDue(entry);
      if (at > dueBy) {
        this.note(at);
        break;
      }
      if (this.begin(key)) keys.push(key);
      if (index === PAGE - 1 && at < this.earliest) [this.earliest, this.after] = [at, entry];
    }
    return keys;
  }

  /** Gives a page of the keys whose windows end beyond the horizon. */
  private async sweep(horizon: number): Promise<string[]> {
    const page = await this.journal.scan(KEYS.due(horizon + 1), rangeOf('due')[1], PAGE);
    if (page.length < PAGE) this.sweptFrom = horizon;
    return page.map(([entry]) => parseDue(entry).key).filter((key) => this.begin(key));
  }

  private begin(key: string): boolean {
    return !this.underway.has(key) && !!this.underway.add(key);
  }
}
