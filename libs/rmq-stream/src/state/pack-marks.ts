import type { WholePack } from '../codecs/packs.js';
import type { IdWrite } from '../core/store.js';
import { type CacheEntry, ReadCache } from './read-cache.js';

const [NEW, RUNNING, SETTLED] = [0, 1, 2];

export function markKey(pack: string): string {
  return `*${pack}`;
}

/** A mark is the lengths of the runs of records that are settled and not, by turns: `250` or `10.2.5`. */
export function writeMark(settled: Uint8Array): string {
  const runs: number[] = [];
  for (let at = 0, end = settled.lastIndexOf(SETTLED) + 1; at < end;) {
    const next = settled.indexOf(runs.length % 2 ? SETTLED : NEW, at);
    const until = next === -1 ? end : next;
    runs.push(until - at);
    at = until;
  }
  return runs.join('.') || '0';
}

/** Gives a byte for each record, which is 0 unless the record is settled. */
export function readMark(mark: string | undefined, size?: number): Uint8Array {
  const runs = mark?.split('.').map(Number) ?? [];
  const settled = new Uint8Array(size ?? runs.reduce((sum, run) => sum + run, 0));
  let at = 0;
  runs.forEach((run, index) => settled.fill(index % 2 ? NEW : SETTLED, at, (at += run)));
  return settled;
}

/** `value` is what the store holds. */
interface Mark extends CacheEntry<string> {
  /** Also reflects records that are running, and outcomes that are not committed yet. */
  states?: Uint8Array;
  waiting?: (() => void)[];
  /** Set once another replica is known to have moved the stored mark. */
  isStale?: boolean;
}

/** A record's hold on the mark of its pack. It is also the change that the record's outcome makes. */
export class PackClaim {
  readonly conflicts = false;
  readonly hasDiedInConflict = false;
  /** A record's letter comes back as a message of its own, so the mark counts no deaths. */
  readonly deaths = 0;
  /** How many records, from `index` on, the change settles. */
  count = 1;
  private isTaken = false;

  constructor(
    readonly mark: Mark,
    readonly size: number,
    readonly index: number,
  ) {}

  get isRepeat(): boolean {
    return this.states[this.index] === SETTLED;
  }

  take(): boolean {
    const { states, index } = this;
    if (states[index] === RUNNING) return false;
    this.isTaken = states[index] === NEW;
    if (this.isTaken) states[index] = RUNNING;
    return true;
  }

  whenFree(): Promise<void> {
    if (this.states[this.index] !== RUNNING) return Promise.resolve();
    return new Promise((resolve) => (this.mark.waiting ??= []).push(resolve));
  }

  free(change: unknown): void {
    if (!this.isTaken) return;
    this.isTaken = false;
    this.states[this.index] = change ? SETTLED : NEW;
    if (this.mark.waiting) for (const resume of this.mark.waiting.splice(0)) resume();
  }

  /** Takes over the change of the record that comes next in the pack, and its hold. */
  absorb(next: unknown): boolean {
    if (
      !(next instanceof PackClaim) ||
      next.mark !== this.mark ||
      next.index !== this.index + this.count
    )
      return false;
    this.count++;
    this.mark.holders--;
    return true;
  }

  handled(): this {
    return this;
  }

  waits(): this {
    return this;
  }

  died(): this {
    return this;
  }

  acknowledgementKey(): undefined {
    return undefined;
  }

  private get states(): Uint8Array {
    return (this.mark.states ??= readMark(this.mark.value, this.size));
  }
}

/** Dedups whole packs, with one stored record for each: the mark that says which of its records are settled. */
export class PackMarks {
  private readonly cache: ReadCache<string, Mark>;
  private last: { pack: WholePack; mark: Mark } | undefined;

  constructor(readIds: (keys: string[]) => Promise<(string | undefined)[]>) {
    this.cache = new ReadCache(readIds);
  }

  /** The claim can be judged once `load` has resolved. */
  claim(part: string, pack: WholePack, index: number): PackClaim {
    let { last } = this;
    if (last?.pack === pack && last.mark.holders > 0 && !last.mark.isStale) last.mark.holders++;
    else last = this.last = { pack, mark: this.cache.hold(part + markKey(pack.id)) };
    return new PackClaim(last.mark, pack.size, index);
  }

  load(): Promise<unknown> {
    return this.cache.load();
  }

  release({ mark }: PackClaim): void {
    this.cache.release(mark);
  }

  /** The writes that settle these records, and a function to call once they are committed. */
  prepare(claims: readonly PackClaim[]): { ids: IdWrite[]; committed: () => void } {
    const moved = new Map<Mark, Uint8Array>();
    for (const { mark, size, index, count } of claims)
      moved.set(
        mark,
        (moved.get(mark) ?? readMark(mark.value, size)).fill(SETTLED, index, index + count),
      );
    const marks = [...moved.keys()];
    const ids = marks.map((it) => ({
      key: it.key,
      value: writeMark(moved.get(it)!),
      previous: it.value,
    }));
    return { ids, committed: () => marks.forEach((it, at) => (it.value = ids[at]!.value)) };
  }

  /** Later records read the mark again, and the outcomes of earlier ones can no longer be committed. */
  evict(key: string): void {
    const mark = this.cache.evict(key);
    if (mark) mark.isStale = true;
  }
}
