// A filter's size and hashes are part of the embedded store's format.
const CAPACITY = 2 ** 20;
/** With these, a full filter is wrong about one new ID in 2,000. */
const POSITION_BITS = 24;
const PROBES = 11;
const FILTER_BYTES = 2 ** POSITION_BITS / 8;

/** Bounds the memory. While the store has more filters, every ID is looked up. */
export const MOST_FILTERS = 128;

function mix(key: string, multiplier: number): number {
  let hash = key.length;
  for (let index = 0; index < key.length; index++) {
    hash = Math.imul(hash ^ key.charCodeAt(index), multiplier);
    hash ^= hash >>> 15;
  }
  return Math.imul(hash, multiplier);
}

const startOf = (key: string): number => mix(key, 0x9e3779b1);
const strideOf = (key: string): number => mix(key, 0x85ebca6b);

function positionOf(start: number, stride: number, probe: number): number {
  return (start + Math.imul(probe, stride)) >>> (32 - POSITION_BITS);
}

function holds(bits: Buffer, start: number, stride: number): boolean {
  for (let probe = 0; probe < PROBES; probe++) {
    const position = positionOf(start, stride, probe);
    if ((bits[position >>> 3]! & (1 << (position & 7))) === 0) return false;
  }
  return true;
}

/**
 * Bloom filters over the stored IDs, which spare nearly every new ID its look-up. LevelDB has such
 * filters too, but it counts each miss towards a compaction, and so rewrites a large store without end.
 *
 * IDs are added in the order of their expiry lists, and a full filter goes by its last list's key.
 */
export class IdFilters {
  private open = Buffer.alloc(FILTER_BYTES);
  private count = 0;
  private full: { through: string; bits: Buffer }[] = [];
  /** The latest of the stored filters that are not in memory. */
  private missing: string | undefined;

  /** Never false for an ID that was added and has not expired. */
  mayHold(key: string): boolean {
    if (this.missing !== undefined) return true;
    const start = startOf(key);
    const stride = strideOf(key);
    for (const { bits } of this.full) if (holds(bits, start, stride)) return true;
    return holds(this.open, start, stride);
  }

  /** Adds one expiry list. If that fills the filter, it is given back, to be stored with the list. */
  add(list: string, keys: readonly string[]): Buffer | undefined {
    const bits = this.open;
    for (const key of keys) {
      const start = startOf(key);
      const stride = strideOf(key);
      for (let probe = 0; probe < PROBES; probe++) {
        const position = positionOf(start, stride, probe);
        bits[position >>> 3]! |= 1 << (position & 7);
      }
    }
    if ((this.count += keys.length) < CAPACITY) return undefined;
    this.keep(list, bits);
    this.open = Buffer.alloc(FILTER_BYTES);
    this.count = 0;
    return bits;
  }

  /** Takes full filters, oldest first. */
  keep(through: string, bits: Buffer): void {
    if (this.full.push({ through, bits }) > MOST_FILTERS) this.missing = this.full.shift()!.through;
  }

  /** Every list up to this one has been pruned. */
  expire(list: string): void {
    this.full = this.full.filter(({ through }) => through > list);
    if (this.missing !== undefined && this.missing <= list) this.missing = undefined;
  }
}
