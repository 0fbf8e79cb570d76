import { LIMITS, MIB } from '../core/limits.js';

const HELD_BYTES = 8 * MIB;
/** A consumer holds about this many milliseconds of work, so others get their share. */
const HELD_WORK = 2000;
const HELD_MESSAGES = 2000;
const HELD_RECORDS = 16_000;
const GROWTH = 16;
/** For a single active consumer, which cannot be replaced without handing the queue to another. */
const PINNED = 100;

class Sample {
  deliveries = 0;
  bytes = 0;
  records = 0;
  items = 0;
  ms = 0;
  mostHeld = 0;
}

/** Chooses how many unacknowledged messages the broker may send. */
export class Prefetch {
  wanted = 1;
  /** `eager` lets the next consumer start at once. `flooded` stops this one before more bytes arrive. */
  urgency: 'eager' | 'flooded' | undefined;
  /** What the current consumer has. */
  size = 1;
  private recordsEach = 1;
  private bytesEach = 1;
  private probing = false;
  private sample = new Sample();

  /** `least` and `most` are in records. */
  constructor(
    private fixed: number | undefined,
    private readonly concurrency: number,
    private readonly least: number,
    private readonly most = Infinity,
  ) {}

  /** How many records the source holds when it is full. */
  get records(): number {
    return this.size * this.recordsEach;
  }

  /** The first size. An unknown backlog is opened one message wide, to see how large its messages are. */
  open(remembered: number | undefined, hasBacklog: boolean, isPinned: boolean): number {
    if (isPinned)
      this.fixed ??= Math.max(this.floor(), remembered ?? 0, Math.min(PINNED, this.most));
    const size = this.fixed ?? remembered ?? (hasBacklog ? 1 : this.floor());
    this.probing = size === 1 && !this.fixed;
    return this.use(size);
  }

  use(size: number): number {
    this.urgency = undefined;
    return (this.size = this.wanted = size);
  }

  /** Tells whether another size is wanted now. */
  delivered(bytes: number, records: number, held: { count: number; bytes: number }): boolean {
    const { sample } = this;
    sample.deliveries++;
    sample.bytes += bytes;
    sample.records += records;
    sample.mostHeld = Math.max(sample.mostHeld, held.count);
    if (this.probing || (this.recordsEach === 1 && records > 1))
      [this.bytesEach, this.recordsEach] = [bytes, records];
    if (this.probing && this.least > 2) [this.wanted, this.urgency] = [this.floor(), 'eager'];
    else if (!this.fixed && held.bytes > 2 * HELD_BYTES) {
      this.bytesEach = Math.max(bytes, held.bytes / held.count);
      this.wanted = Math.min(this.wanted, this.byBytes());
      if (this.wanted < this.size) this.urgency = 'flooded';
    }
    this.probing = false;
    return this.wanted !== this.size;
  }

  worked(ms: number, items: number): void {
    this.sample.ms += ms;
    this.sample.items += items;
    if (this.sample.items >= this.records) this.review();
  }

  /** Changes only by a wide margin, since each change starts a new consumer. */
  review(): void {
    const { deliveries, bytes, records, items, ms, mostHeld } = this.sample;
    if (items === 0) return;
    this.sample = new Sample();
    if (this.probing || this.wanted !== this.size) return;

    if (deliveries > 0)
      [this.bytesEach, this.recordsEach] = [bytes / deliveries, records / deliveries];
    if (this.fixed) return;
    const byTime = (HELD_WORK * this.concurrency * items) / Math.max(ms, 1e-6);
    const byCount = Math.min(
      HELD_MESSAGES,
      Math.min(byTime, HELD_RECORDS, this.most) / this.recordsEach,
    );
    const target = Math.max(this.floor(), Math.min(Math.floor(byCount), this.byBytes()));
    const wasFull = mostHeld * 2 >= this.size;
    if (target >= this.size * 1.5 && wasFull) this.wanted = Math.min(target, this.size * GROWTH);
    else if (target * 3 <= this.size) this.wanted = target;
  }

  private byBytes(): number {
    return Math.max(2, Math.floor(HELD_BYTES / Math.max(this.bytesEach, 1)));
  }

  private floor(): number {
    const busy = Math.max(2, Math.ceil(this.least / this.recordsEach));
    return Math.min(busy, this.byBytes(), LIMITS.prefetch, Math.ceil(this.most / this.recordsEach));
  }
}
