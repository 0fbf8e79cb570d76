/** A stored value, as the outcomes so far have left it. */
export interface CacheEntry<Value> {
  readonly key: string;
  value: Value | undefined;
  holders: number;
}

/**
 * Keeps stored values in memory from before they are read until every change to them is
 * committed, so a read can never overtake a write. Memory follows the work in flight.
 */
export class ReadCache<Value, Held extends CacheEntry<Value> = CacheEntry<Value>> {
  private readonly entries = new Map<string, Held>();
  private unread: Held[] = [];

  constructor(private readonly read: (keys: string[]) => Promise<(Value | undefined)[]>) {}

  /** The value is there once `load` has resolved. */
  hold(key: string, mayBeStored = true): Held {
    let entry = this.entries.get(key);
    if (!entry) {
      entry = { key, value: undefined, holders: 0 } as Held;
      this.entries.set(key, entry);
      if (mayBeStored) this.unread.push(entry);
    }
    entry.holders++;
    return entry;
  }

  /** Gives the entries that it has read. */
  async load(): Promise<Held[]> {
    const { unread } = this;
    if (unread.length === 0) return [];
    this.unread = [];
    const values = await this.read(unread.map(({ key }) => key));
    unread.forEach((entry, index) => (entry.value = values[index]));
    return unread;
  }

  /** Tells whether that was the last holder. */
  release(entry: Held): boolean {
    if (--entry.holders > 0) return false;
    if (this.entries.get(entry.key) === entry) this.entries.delete(entry.key);
    return true;
  }

  /** The store has changed behind the cache. Later holders read the key again. */
  evict(key: string): Held | undefined {
    const entry = this.entries.get(key);
    this.entries.delete(key);
    return entry;
  }
}
