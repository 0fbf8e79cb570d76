import type { ChainedBatch, ClassicLevel } from 'classic-level';
import type { IdWrite } from '../core/store.js';
import { sortable } from '../core/text.js';
import { IdFilters, MOST_FILTERS } from './id-filters.js';

/** `i<key>` holds `<clock> <value>`. */
const ID = 'i';
/** `e<clock><number>` lists the IDs of one commit, so that pruning finds them without a scan. */
const EXPIRY = 'e';
/** `f<list's key>` holds the filter that the list filled. */
const FILTER = 'f';
const PAGE_BYTES = 128 * 1024;

export const BINARY = { valueEncoding: 'buffer' } as const;

function valueOf(stamped: string): string {
  return stamped.slice(stamped.indexOf(' ') + 1);
}

/** The IDs in an embedded store. After a failed write it must be loaded anew. */
export class EmbeddedIds {
  private readonly filters = new IdFilters();
  private lastList = EXPIRY;
  private prunedThrough = EXPIRY;

  private constructor(private readonly db: ClassicLevel) {}

  /** Reads the full filters, and makes the open one again from the lists that came after them. */
  static async load(db: ClassicLevel): Promise<EmbeddedIds> {
    const ids = new EmbeddedIds(db);
    const newest = { gt: FILTER, lt: 'g', reverse: true, limit: MOST_FILTERS + 1, ...BINARY };
    for (const [key, bits] of (await db.iterator<string, Buffer>(newest).all()).reverse())
      ids.filters.keep((ids.lastList = key.slice(1)), bits);
    const later = { gt: ids.lastList, lt: FILTER, highWaterMarkBytes: PAGE_BYTES };
    for await (const [key, list] of db.iterator(later))
      ids.filters.add((ids.lastList = key), JSON.parse(list) as string[]);
    return ids;
  }

  async read(keys: string[]): Promise<(string | undefined)[]> {
    const values = new Array<string | undefined>(keys.length).fill(undefined);
    const likely = [...keys.keys()].filter((index) => this.filters.mayHold(keys[index]!));
    if (likely.length === 0) return values;
    const found = await this.db.getMany(likely.map((index) => ID + keys[index]!));
    found.forEach((stamped, at) => (values[likely[at]!] = stamped && valueOf(stamped)));
    return values;
  }

  async scan(after: string, limit: number): Promise<[string, string][]> {
    const found = await this.db.iterator({ gt: ID + after, lt: 'j', limit }).all();
    return found.map(([key, stamped]) => [key.slice(1), valueOf(stamped)]);
  }

  /** `clock` must never go back. */
  write(
    batch: ChainedBatch<ClassicLevel, string, string>,
    ids: readonly IdWrite[],
    clock: number,
  ): void {
    if (ids.length === 0) return;
    for (const { key, value } of ids) batch.put(ID + key, `${clock} ${value}`);
    const keys = ids.map(({ key }) => key);
    this.lastList = EXPIRY + sortable(clock) + sortable(Number(this.lastList.slice(17)) + 1);
    batch.put(this.lastList, JSON.stringify(keys));
    const filled = this.filters.add(this.lastList, keys);
    if (filled) batch.put<string, Buffer>(FILTER + this.lastList, filled, BINARY);
  }

  /** Deletes some of the IDs from before `clock`, and tells whether there may be more. */
  async prune(clock: number): Promise<boolean> {
    // Starting past the last pruned list avoids walking over the tombstones of earlier ones.
    const iterator = this.db.iterator({
      gt: this.prunedThrough,
      lt: EXPIRY + sortable(clock),
      highWaterMarkBytes: PAGE_BYTES,
    });
    const lists = await iterator.nextv(1000).finally(() => iterator.close());
    if (lists.length === 0) return false;
    const keys = lists.flatMap(([, list]) => (JSON.parse(list) as string[]).map((it) => ID + it));
    const stamps = await this.db.getMany(keys);
    const batch = this.db.batch();
    // An ID that was written again since has a later list of its own.
    keys.forEach((key, index) => parseInt(stamps[index] ?? '') < clock && batch.del(key));
    for (const [key] of lists) batch.del(key);
    await batch.write();
    this.prunedThrough = lists.at(-1)![0];
    this.filters.expire(this.prunedThrough);
    await this.db.clear({ gt: FILTER, lte: FILTER + this.prunedThrough });
    return true;
  }
}
