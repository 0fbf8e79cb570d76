import { Condition } from '../core/condition.js';
import { MIB } from '../core/limits.js';
import { type CacheEntry, ReadCache } from './read-cache.js';

export type StateEntry = CacheEntry<Buffer>;

const HELD_BYTES = 32 * MIB;
/** A value's size is known only once it is read, so a page is what can overshoot. */
const PAGE = { first: 2, most: 256, bytes: 8 * MIB };

/** The state of the keys that have work in flight, bounded in bytes. */
export class StateCache {
  /** How many keys to hold before the next `load`. */
  pageSize = PAGE.first;
  private readonly cache: ReadCache<Buffer>;
  private readonly released = new Condition();
  private bytes = 0;

  constructor(read: (keys: string[]) => Promise<(Buffer | undefined)[]>) {
    this.cache = new ReadCache(read);
  }

  hasRoom(signal: AbortSignal): Promise<void> {
    return this.released.until(() => this.bytes < HELD_BYTES, signal);
  }

  hold(key: string): StateEntry {
    return this.cache.hold(key);
  }

  async load(): Promise<void> {
    const entries = await this.cache.load();
    const bytes = entries.reduce((sum, { value }) => sum + (value?.length ?? 0), 0);
    this.bytes += bytes;
    const fitting = bytes > 0 ? Math.ceil((PAGE.bytes * entries.length) / bytes) : Infinity;
    this.pageSize = Math.min(4 * this.pageSize, fitting, PAGE.most);
  }

  set(entry: StateEntry, value: Buffer | undefined): void {
    if (entry.holders > 0) this.bytes += (value?.length ?? 0) - (entry.value?.length ?? 0);
    entry.value = value;
  }

  release(entry: StateEntry): void {
    if (!this.cache.release(entry)) return;
    this.bytes -= entry.value?.length ?? 0;
    this.released.notify();
  }
}
