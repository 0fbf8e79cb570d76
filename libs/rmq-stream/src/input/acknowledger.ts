import type { Receipt } from '../checkpoint/outcome.js';
import type { ConsumerChannel, Delivery } from '../core/broker.js';
import { type Linked, LinkedList } from '../core/linked-list.js';
import { ignore } from '../core/waiting.js';
import { NOTHING } from '../processing/work-item.js';

/** One delivery that is still to be acknowledged. Each of its records settles it once. */
class DeliveryReceipt implements Receipt, Linked<DeliveryReceipt> {
  before?: DeliveryReceipt = undefined;
  after?: DeliveryReceipt = undefined;
  callbacks: (() => void)[] | undefined = undefined;

  constructor(
    readonly delivery: Delivery,
    public left: number,
    private readonly owner: Acknowledger,
  ) {}

  settle(onAcknowledged?: () => void, records = 1): void {
    if (onAcknowledged) (this.callbacks ??= []).push(onAcknowledged);
    if ((this.left -= records) === 0) this.owner.finish(this);
  }
}

/** Acknowledges the deliveries of one channel, and of no other. */
export class Acknowledger {
  bytes = 0;
  /** The tag of the last delivery that got a receipt. */
  newest = 0;
  /** In the order of their tags. */
  private readonly held = new LinkedList<DeliveryReceipt>();
  private finished: DeliveryReceipt[] = [];
  private callbacks: (() => void)[] = [];
  private scheduled = false;
  private withholding = false;

  /** With `inOrder`, a finished delivery waits for those before it. */
  constructor(
    private readonly channel: ConsumerChannel,
    private readonly inOrder: boolean,
    private readonly onProgress: () => void,
  ) {}

  get count(): number {
    return this.held.size;
  }

  get oldest(): number {
    return this.held.first?.delivery.fields.deliveryTag ?? Infinity;
  }

  get isAllFinished(): boolean {
    return this.finished.length === this.held.size;
  }

  /** Call in the order of delivery. */
  open(delivery: Delivery, records: number): Receipt {
    const receipt = new DeliveryReceipt(delivery, records, this);
    this.held.add(receipt);
    this.newest = delivery.fields.deliveryTag;
    this.bytes += delivery.content.length;
    return receipt;
  }

  finish(receipt: DeliveryReceipt): void {
    this.finished.push(receipt);
    if (this.scheduled) return;
    this.scheduled = true;
    queueMicrotask(() => this.flush());
  }

  /** While set, nothing is acknowledged, so the broker sends no more than the prefetch. */
  withhold(withholding: boolean): void {
    this.withholding = withholding;
    this.flush();
  }

  /** Cumulatively where the tags are contiguous, and singly behind a slow message. */
  private flush(): void {
    this.scheduled = false;
    if (this.withholding) return this.onProgress();
    let last: DeliveryReceipt | undefined;
    while (this.held.first && this.held.first.left <= 0) this.remove((last = this.held.first));
    if (last) this.channel.ack(last.delivery, true);
    for (const receipt of this.inOrder ? [] : this.finished) {
      if (this.remove(receipt)) this.channel.ack(receipt.delivery, false);
    }
    this.finished = [];
    const callbacks = this.callbacks.splice(0);
    if (callbacks.length > 0)
      this.channel.ping().then(() => callbacks.forEach((it) => it()), ignore);
    this.onProgress();
  }

  private remove(receipt: DeliveryReceipt): boolean {
    if (!this.held.delete(receipt)) return false;
    this.bytes -= receipt.delivery.content.length;
    for (const callback of receipt.callbacks ?? NOTHING) this.callbacks.push(callback);
    return true;
  }
}
