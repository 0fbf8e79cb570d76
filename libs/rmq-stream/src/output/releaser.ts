import type { ConsumerChannel, Delivery } from '../core/broker.js';
import { Condition } from '../core/condition.js';
import { LIMITS } from '../core/limits.js';
import { HEADERS } from '../core/names.js';
import { gather } from '../topology/browse.js';
import type { Epochs } from './epochs.js';
import { readStamp, type Stamp } from './staging-queue.js';

interface Held {
  readonly stamp: Stamp;
  readonly delivery: Delivery;
}

/** Consumes a staging queue for one epoch: keeps what is staged until it is released, and discards what is abandoned. */
export class Releaser {
  /** Every output of the entries up to this one has been released. */
  released = 0;
  /** How many outputs have been released. */
  count = 0;
  heldBytes = 0;
  readonly changed = new Condition();
  /** Those of earlier epochs. They go one by one, since their order is not that of their delivery tags. */
  private leftovers: Held[] = [];
  /** In the order of their delivery tags. */
  private held: Held[] = [];
  private decided = 0;
  private inherited = 0;
  private epoch: string | undefined;
  private taken = 0;

  /** `onCanary` settles it. `onStranger` is to end the epoch. */
  constructor(
    readonly channel: ConsumerChannel,
    private readonly queue: string,
    private readonly epochs: Epochs,
    private readonly onCanary: (delivery: Delivery, name: unknown) => void,
    private readonly onStranger: () => void,
  ) {}

  get size(): number {
    return this.leftovers.length + this.held.length;
  }

  /**
   * Starts consuming, and waits for the `count` messages that are there. Its priority
   * keeps new messages from an earlier consumer that the broker has not dropped.
   */
  async consume(count: number): Promise<void> {
    const wanted = this.taken + Math.min(count, LIMITS.prefetch);
    const take = (delivery: Delivery): void => this.take(delivery);
    await this.channel.consume(this.queue, LIMITS.prefetch, take, {
      'x-priority': this.epochs.rank,
    });
    await gather(() => this.taken, wanted, this.changed, this.channel.lost);
  }

  /** Call once the new epoch has begun. Puts the leftovers in the outputs' own order, which a redelivery need not keep. */
  open(): void {
    for (const one of this.held.splice(0)) {
      if (this.epochs.isAbandoned(one.stamp)) this.discard(one);
      else this.leftovers.push(one);
    }
    this.leftovers.sort(
      ({ stamp: a }, { stamp: b }) => a.sequence - b.sequence || b.following - a.following,
    );
    this.epoch = this.epochs.current;
    this.decided = this.inherited = this.epochs.through;
    if (this.leftovers.length === 0) this.released = this.inherited;
  }

  /** Call once the decision is durable. */
  decide(through: number): void {
    this.decided = through;
    this.changed.notify();
  }

  get hasDecided(): boolean {
    return this.leftovers.length > 0 || (this.held[0]?.stamp.sequence ?? Infinity) <= this.decided;
  }

  /** The outputs that are next to be released. */
  next(most: number): Delivery[] {
    const decided =
      this.leftovers.length > 0
        ? this.leftovers.slice(0, most)
        : this.held.slice(0, most).filter(({ stamp }) => stamp.sequence <= this.decided);
    return decided.map(({ delivery }) => delivery);
  }

  /** Hands the first `count` of those to the broker's mover. */
  release(count: number): void {
    const areLeftovers = this.leftovers.length > 0;
    const batch = (areLeftovers ? this.leftovers : this.held).splice(0, count);
    for (const { delivery } of areLeftovers ? batch : batch.slice(-1))
      this.channel.reject(delivery, !areLeftovers);
    for (const { delivery } of batch) this.heldBytes -= delivery.content.length;
    const { sequence, following } = batch.at(-1)!.stamp;
    if (!areLeftovers) this.released = sequence - Math.sign(following);
    else if (this.leftovers.length === 0) this.released = this.inherited;
    this.count += count;
    this.changed.notify();
  }

  private take(delivery: Delivery): void {
    const { headers } = delivery.properties;
    const one = { delivery, stamp: readStamp(headers) };
    this.taken++;
    if (one.stamp.epoch === '' && headers?.[HEADERS.canary] !== undefined)
      this.onCanary(delivery, headers[HEADERS.canary]);
    else {
      this.heldBytes += delivery.content.length;
      if (this.epoch === undefined || one.stamp.epoch === this.epoch) this.held.push(one);
      else if (this.epochs.isAbandoned(one.stamp)) this.discard(one);
      // It may be a successor's, undecided. Only a new epoch, whose first write is fenced, can tell.
      else this.onStranger();
    }
    this.changed.notify();
  }

  private discard({ delivery }: Held): void {
    this.heldBytes -= delivery.content.length;
    this.channel.ack(delivery, false);
  }
}
