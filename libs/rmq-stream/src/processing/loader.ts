import { KEYS } from '../checkpoint/keys.js';
import type { Dedup } from '../state/dedup.js';
import type { StateCache } from '../state/state-cache.js';
import type { Admission } from './admission.js';
import type { Isolation } from './isolation.js';
import { type Arrival, type InputRecord, isBatch } from './record.js';
import { WorkItem } from './work-item.js';

/** Records that are made together and run together stay in the processor's cache, and are collected young. */
const PAGE = 128;
/** A store that takes more milliseconds than this is asked about everything at once. */
const QUICK_READ = 0.3;

/** Turns records into work items, and reads their IDs and state from the store a batch at a time. */
export class Loader {
  /** Whether more items are about to follow. */
  isLoading = false;
  /** Whether the record that ends the stream has been seen. */
  hasEnded = false;
  /** The marker's delivery is acknowledged as a whole, so its other records still run. */
  private endsHere = false;
  private isStoreQuick = true;

  constructor(
    private readonly admissions: readonly Admission[],
    private readonly dedup: Dedup | undefined,
    private readonly states: StateCache | undefined,
    private readonly isolation: Isolation,
    private readonly appetite: () => Promise<void>,
    private readonly draining: AbortSignal,
  ) {}

  /** Gives the items in pages. Between them it waits for the handlers, and while too much state is in memory. */
  async *load(arrivals: readonly Arrival[]): AsyncGenerator<WorkItem[]> {
    const { dedup, states, isolation, draining } = this;
    for (let next = 0, index = 0; next < arrivals.length;) {
      if (isBatch(arrivals[next]!) && this.isStoreQuick) await this.appetite();
      if (states) await states.hasRoom(draining);
      this.isLoading = true;
      const arrivedAt = performance.now();
      const items: WorkItem[] = [];
      for (
        let count = 0, most = states?.pageSize ?? Infinity;
        next < arrivals.length && count < most;
        count++
      ) {
        const arrival = arrivals[next]!;
        const isMany = isBatch(arrival);
        if (isMany && index === 0 && count >= PAGE && this.isStoreQuick) break;
        const record = isMany ? arrival.at(index) : arrival;
        if (!isMany || ++index === arrival.size) [next, index] = [next + 1, 0];
        // Users' codecs and key functions run here, and can kill the process as a handler can.
        if (record.suspect) await record.suspect.enter(draining);
        else if (!isolation.isOpen) await isolation.opened(draining);
        if (!this.hasEnded || record.dueKey !== undefined)
          items.push(this.admit(record, arrivedAt));
        record.suspect?.leave();
      }
      const askedAt = performance.now();
      if (dedup ?? states)
        await Promise.all([
          dedup?.load(),
          states?.load(),
          ...this.admissions.flatMap((it) => it.formerIds?.load() ?? []),
        ]);
      this.isStoreQuick = performance.now() - askedAt < QUICK_READ;
      this.isLoading = next < arrivals.length;
      yield items;
    }
  }

  /** Call once the item's outcome is committed or has been thrown away. */
  release({ claim, state }: WorkItem): void {
    if (claim) this.dedup!.release(claim);
    if (state) this.states!.release(state);
  }

  private admit(record: InputRecord, arrivedAt: number): WorkItem {
    const found = this.admissions[record.member]!.examine(record);
    if (found.key !== undefined) found.state = this.states?.hold(KEYS.state(found.key));
    this.endsHere ||= found.verdict === 'end';
    this.hasEnded ||= this.endsHere && (!record.batch || record.index === record.batch.size - 1);
    return new WorkItem(record, arrivedAt, found);
  }
}
