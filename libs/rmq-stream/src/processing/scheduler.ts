import type { Cancel, Clock } from '../core/clock.js';
import { Condition } from '../core/condition.js';
import { Fifo } from '../core/fifo.js';
import { type Linked, LinkedList } from '../core/linked-list.js';
import { onAbort } from '../core/waiting.js';
import type { Plan } from './plan.js';
import type { WorkItem } from './work-item.js';

/** Where the outcomes go. It can hold work up, and wants to know when none is ready. */
export interface Downstream {
  hasRoom(): boolean;
  rest(): void;
  worked(ms: number, items: readonly WorkItem[]): void;
  failed(error: unknown): void;
}

/** Milliseconds of work after which the event loop gets a turn, for heartbeats and checkpoints. */
const SLICE = 10;
/** After a slice this long, one turn would not be enough for a commit's several round trips. */
const LONG_SLICE = { ms: 1000, pause: 100 };

/** Items that have outlasted their turn of the event loop. */
interface Underway extends Linked<Underway> {
  readonly items: readonly WorkItem[];
}

/** Starts items in arrival order, at most `concurrency` at once and one at a time for each key. */
export class Scheduler {
  private running = 0;
  /** Of those, the ones that have given up their slot for a wait. */
  private resting = 0;
  private restedFor = 0;
  private taken = 0;
  private readonly returning = new Fifo<() => void>();
  private readonly ready = new Fifo<WorkItem>();
  /** Has an entry for each key with an item that is ready or running, which holds that key's later items. */
  private readonly keys: Map<string, Fifo<WorkItem> | undefined> | undefined;
  private readonly underway = new LinkedList<Underway>();
  private readonly started = new Condition();
  private readonly finished = new Condition();
  private sliceStart: number | undefined;
  private pumping = false;
  private batchWait: Cancel | undefined;
  private batchIsDue = false;

  constructor(
    private readonly plan: Pick<Plan, 'concurrency' | 'batchSize'>,
    private readonly run: (items: WorkItem[]) => Promise<void> | undefined,
    private readonly downstream: Downstream,
    private readonly clock: Clock,
    private readonly draining: AbortSignal,
  ) {
    this.keys = plan.concurrency > 1 || plan.batchSize > 1 ? new Map() : undefined;
    onAbort(draining, () => this.batchWait?.());
  }

  get isIdle(): boolean {
    return this.running + this.ready.length === 0;
  }

  submit(items: readonly WorkItem[]): void {
    const { keys } = this;
    for (const item of items) {
      const { key } = item;
      if (keys && key !== undefined && keys.has(key)) {
        if (!keys.get(key)) keys.set(key, new Fifo());
        keys.get(key)!.push(item);
        continue;
      }
      if (key !== undefined) keys?.set(key, undefined);
      this.ready.push(item);
    }
    this.pump();
  }

  /** Starts what can start. Call it when there may be room downstream again. */
  pump(): void {
    if (this.pumping) return;
    this.pumping = true;
    while (this.returning.length > 0 && this.hasSlot) {
      this.resting--;
      this.returning.shift()!();
    }
    let starved = this.ready.length === 0;
    try {
      while (!starved && this.hasSlot && this.mayStart) {
        const now = performance.now();
        if (now - (this.sliceStart ?? now) > SLICE) break;
        const items = this.take(now);
        if (items) this.start(items, now);
        starved = !items || this.ready.length === 0;
      }
    } catch (error) {
      this.downstream.failed(error);
    }
    this.pumping = false;
    this.started.notify();
    if (starved || !this.mayStart) this.downstream.rest();
  }

  /** Lets another key have the caller's slot during the wait. At a concurrency of 1 that would break the order, so the slot is kept. */
  async aside(wait: Promise<void>): Promise<void> {
    if (this.plan.concurrency === 1) {
      return wait;
    }
    const startedAt = performance.now();
    this.resting++;
    this.pump();
    await wait;
    await new Promise<void>((resolve) => {
      this.returning.push(resolve);
      this.pump();
    });
    this.restedFor += performance.now() - startedAt;
  }

  /** What has started and not ended, oldest first. */
  get active(): WorkItem[] {
    return this.underway.toArray().flatMap(({ items }) => items);
  }

  /** The first `count` that are ready, and the next of each key that is held up. */
  waiting(count: number): WorkItem[] {
    return [
      ...this.ready.first(count),
      ...[...(this.keys?.values() ?? [])].flatMap((it) => it?.peek() ?? []),
    ];
  }

  /** Resolves when all that is ready by now has started, or cannot start without more. */
  async appetite(): Promise<void> {
    // After the promise continuations of this turn, which may be about to submit more.
    await new Promise((resolve) => process.nextTick(resolve));
    const target = this.taken + this.ready.length;
    await this.started.until(
      () => this.taken >= target || this.ready.length < this.plan.batchSize,
      this.draining,
    );
  }

  /** Resolves when nothing is running. */
  stopped(signal: AbortSignal): Promise<void> {
    return this.finished.until(() => this.running === 0, signal);
  }

  private get hasSlot(): boolean {
    return this.running - this.resting < this.plan.concurrency;
  }

  private get mayStart(): boolean {
    return !this.draining.aborted && this.downstream.hasRoom();
  }

  /** Call only when work starts. The end of a slice calls `pump`, so a slice without work would be a busy loop. */
  private startSlice(now: number): void {
    const resume = (): void => {
      this.sliceStart = undefined;
      this.pump();
    };
    setImmediate(() => {
      if (performance.now() - now < LONG_SLICE.ms) return resume();
      this.downstream.rest();
      setTimeout(resume, LONG_SLICE.pause);
    });
    this.sliceStart = now;
  }

  private take(now: number): WorkItem[] | undefined {
    const head = this.ready.peek()!;
    const batch = head.fires ? undefined : head.handler?.config.batch;
    if (!batch) return [this.ready.shift()!];
    // A wait longer than the broker's consumer timeout would otherwise start over for ever.
    const hasWaited =
      this.batchIsDue || head.record.isReturned || head.record.wait || head.record.suspect;
    const wait = hasWaited ? 0 : head.arrivedAt + batch.maxWait - now;
    if (this.ready.length < batch.size && wait > 0) {
      this.batchWait ??= this.clock.delay(wait, () => {
        this.batchIsDue = true;
        this.pump();
      });
      return undefined;
    }
    this.batchWait?.();
    this.batchWait = undefined;
    this.batchIsDue = false;
    const items: WorkItem[] = [];
    const fits = (next: WorkItem | undefined): boolean =>
      next !== undefined &&
      !next.fires &&
      next.record.member === head.record.member &&
      next.record.wait?.attempts === head.record.wait?.attempts &&
      (next.handler ?? head.handler) === head.handler;
    while (items.length < batch.size && fits(this.ready.peek())) items.push(this.ready.shift()!);
    return items;
  }

  private start(items: WorkItem[], startedAt: number): void {
    if (this.sliceStart === undefined) {
      this.startSlice(startedAt);
    }
    this.running++;
    this.taken += items.length;
    const pending = this.run(items);
    if (!pending) return this.finish(items, startedAt);
    const entry: Underway = { items };
    this.underway.add(entry);
    pending.then(
      () => {
        this.underway.delete(entry);
        this.finish(items, startedAt);
        this.pump();
      },
      (error: unknown) => this.downstream.failed(error),
    );
  }

  private finish(items: WorkItem[], startedAt: number): void {
    this.running--;
    this.finished.notify();
    const took = performance.now() - startedAt;
    const rested = Math.min(took, this.restedFor);
    this.restedFor -= rested;
    this.downstream.worked(took - rested, items);
    if (!this.keys) return;
    for (const { key } of items) {
      if (key === undefined) continue;
      const next = this.keys.get(key)?.shift();
      if (next) this.ready.push(next);
      else this.keys.delete(key);
    }
  }
}
