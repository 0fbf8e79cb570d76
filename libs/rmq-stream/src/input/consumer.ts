import type { Receipt } from '../checkpoint/outcome.js';
import type { ConsumerChannel, Delivery } from '../core/broker.js';
import { Condition } from '../core/condition.js';
import { MIB } from '../core/limits.js';
import { atMost, childOf, onAbort } from '../core/waiting.js';
import { Acknowledger } from './acknowledger.js';
import type { Prefetch } from './prefetch.js';

/** How long a change of the prefetch waits for the slowest message. */
const RESIZE_PATIENCE = 1500;

/** A consumer that does not fill up in this time, with no acknowledgements, has no need to grow. */
const FILL_PATIENCE = 250;
/** The wait before a consumer that could not finish its messages tries to grow again. */
const GROWTH_PAUSE = 15_000;
/** Messages that a slowed handler has not reached in this time are offered to other consumers. */
const HOARDING_AFTER = 10_000;
/** For deliveries that should be on their way. Another consumer may have taken them. */
const GATHER = { patience: 1000, bytes: 32 * MIB };

/** What an input knows that a change of its prefetch depends on. */
export interface Resizing {
  hasCompany(): Promise<boolean>;
  /** Whether it is a quorum queue, for which a cancel has its dangers. */
  readonly isDelicate: boolean;
  /** Resolves once the next owner would know that up to `capacity` messages may be returned. */
  remember(capacity: number): Promise<void>;
}

/** Is notified of the events that can strand messages in a quorum queue. */
export interface ConsumerObserver {
  /** The consumer is about to be cancelled. */
  onCancel(): void;
  /** The channel was lost while a cancelled consumer had unacknowledged deliveries. */
  onLostAfterCancel(): void;
}

/** One channel that consumes one queue: its deliveries, their acknowledgements and its prefetch. */
export class Consumer {
  /** The prefetch of the broker's current consumer. */
  size = 0;
  observer: ConsumerObserver | undefined;
  private lastDeliveryTag = 0;
  /** Deliveries up to this tag belong to consumers that are cancelled. */
  private lastCancelledTag = 0;
  private isConsuming = false;
  private unread: Delivery[] = [];
  private unreadBytes = 0;
  /** Taken, and without a receipt so far. */
  private inHand = 0;
  private readonly acknowledger: Acknowledger;
  private readonly changed = new Condition();

  /** `streamArguments` says where a stream is to be read from. */
  constructor(
    readonly channel: ConsumerChannel,
    private readonly queue: string,
    private readonly streamArguments?: () => Record<string, unknown>,
  ) {
    // A stream's acknowledgements are only credit. In order, they bound what a checkpoint must list.
    this.acknowledger = new Acknowledger(channel, !!streamArguments, () => this.changed.notify());
    onAbort(channel.lost, () => {
      if (this.hasCancelledDeliveries) {
        this.observer?.onLostAfterCancel();
      }
    });
  }

  /** True if a cancelled consumer has unacknowledged deliveries. */
  get hasCancelledDeliveries(): boolean {
    // Receipts are opened in the order of delivery, so the waiting deliveries are the last ones.
    const firstWaitingTag = this.waiting > 0 ? this.acknowledger.newest + 1 : Infinity;
    const oldestTag = Math.min(this.acknowledger.oldest, firstWaitingTag);
    return this.held > 0 && oldestTag <= this.lastCancelledTag;
  }

  /** Deliveries that have no receipt yet. */
  get waiting(): number {
    return this.unread.length + this.inHand;
  }

  get held(): number {
    return this.waiting + this.acknowledger.count;
  }

  /** Whether the broker is free to send more. */
  get hasRoom(): boolean {
    return this.isConsuming && this.held < this.size;
  }

  async start(size: number): Promise<void> {
    this.size = size;
    const receive = (delivery: Delivery): void => {
      this.lastDeliveryTag = delivery.fields.deliveryTag;
      this.unread.push(delivery);
      this.unreadBytes += delivery.content.length;
      this.changed.notify();
    };
    await this.channel.consume(this.queue, size, receive, this.streamArguments?.());
    this.isConsuming = true;
  }

  /** Stops deliveries. Those already made stay unacknowledged. */
  async cancel(): Promise<void> {
    this.isConsuming = false;
    this.observer?.onCancel();
    this.lastCancelledTag = Infinity;
    await this.channel.cancel();
    this.lastCancelledTag = this.lastDeliveryTag;
  }

  /** Closes the channel, which requeues every unacknowledged delivery. */
  close(): Promise<void> {
    this.observer = undefined;
    return this.channel.close();
  }

  /** Waits for a delivery, and takes all that have come. */
  async next(signal: AbortSignal): Promise<Delivery[]> {
    await this.changed.until(() => this.unread.length > 0, signal);
    signal.throwIfAborted();
    return this.take();
  }

  /** Takes `count` deliveries, or as many as come without a pause. */
  async gather(count: number, signal: AbortSignal): Promise<Delivery[]> {
    const isEnough = (): boolean => this.unread.length >= count || this.unreadBytes > GATHER.bytes;
    for (let before = -1; !isEnough() && this.unread.length > before;) {
      before = this.unread.length;
      await this.forAWhile(GATHER.patience, isEnough, signal);
    }
    return this.take();
  }

  take(): Delivery[] {
    const { unread } = this;
    [this.unread, this.unreadBytes] = [[], 0];
    this.inHand += unread.length;
    return unread;
  }

  /** Call for every delivery that is taken, in order. `prefetch` learns from it. */
  receiptFor(delivery: Delivery, records: number, prefetch?: Prefetch): Receipt {
    this.inHand--;
    const receipt = this.acknowledger.open(delivery, records);
    if (prefetch?.delivered(delivery.content.length, records, this.acknowledger))
      this.changed.notify();
    return receipt;
  }

  /** Resolves once every delivery with a receipt is acknowledged. */
  acknowledged(signal: AbortSignal): Promise<void> {
    return this.changed.until(() => this.acknowledger.count === 0, signal);
  }

  acknowledgedSoFar(signal: AbortSignal): Promise<void> {
    const { newest } = this.acknowledger;
    return this.changed.until(() => this.acknowledger.oldest > newest, signal);
  }

  /** Lets `adapt` see a change that no delivery or acknowledgement has come with. */
  tick(): void {
    this.changed.notify();
  }

  /**
   * Starts a new consumer for each change of the prefetch, since the broker applies one only to
   * those. Returns if what is held should go back to the queue, for other consumers.
   */
  async adapt(prefetch: Prefetch, input: Resizing, signal: AbortSignal): Promise<void> {
    for (;;) {
      const isDue = (): boolean =>
        prefetch.wanted < this.size || (prefetch.wanted > this.size && this.held > 0);
      await this.changed.until(isDue, signal);
      const obstacle = await this.cancelSafely(prefetch, input.isDelicate, signal);
      if (obstacle === 'room') prefetch.use(this.size);
      if (obstacle === 'work')
        await this.forAWhile(GROWTH_PAUSE, () => prefetch.wanted < this.size, signal);
      if (obstacle) continue;
      // If the flood kills the process, the next one must not open as wide.
      if (prefetch.urgency === 'flooded') await input.remember(prefetch.wanted);
      const fits = (): boolean => prefetch.urgency === 'eager' || this.held <= prefetch.wanted;
      while (!(await this.forAWhile(HOARDING_AFTER, fits, signal)))
        if (await input.hasCompany()) return;
      const size = prefetch.use(prefetch.wanted);
      await input.remember(size + this.held);
      signal.throwIfAborted();
      await this.start(size);
    }
  }

  /**
   * A cancel makes a quorum queue put the messages that are on their way ahead of those that are
   * held, and none are on their way to a full consumer. The queue also keeps what a cancelled
   * consumer holds if its node dies. So one that is to grow first fills up and then finishes its
   * messages. If it cannot, it stays, and this tells what stood in the way.
   */
  private async cancelSafely(
    prefetch: Prefetch,
    isDelicate: boolean,
    signal: AbortSignal,
  ): Promise<'room' | 'work' | undefined> {
    const { acknowledger } = this;
    const isFull = (): boolean => this.held >= this.size;
    const isFinished = (): boolean => acknowledger.isAllFinished && this.waiting === 0;
    const within = (ms: number, holds: () => boolean): Promise<boolean> =>
      this.forAWhile(ms, () => !isDelicate || prefetch.urgency !== undefined || holds(), signal);
    acknowledger.withhold(true);
    try {
      if (prefetch.wanted < this.size)
        await within(RESIZE_PATIENCE, () => isFull() || isFinished());
      else if (!(await within(FILL_PATIENCE, isFull))) return 'room';
      else if (!(await within(RESIZE_PATIENCE, isFinished))) return 'work';
      await this.cancel();
      return undefined;
    } finally {
      acknowledger.withhold(false);
    }
  }

  private async forAWhile(ms: number, holds: () => boolean, signal: AbortSignal): Promise<boolean> {
    const wait = childOf(signal);
    await atMost(ms, this.changed.until(holds, wait.signal));
    wait.abort();
    signal.throwIfAborted();
    return holds();
  }
}
