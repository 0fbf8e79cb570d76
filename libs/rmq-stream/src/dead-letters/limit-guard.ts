import type { Delivery } from '../core/broker.js';
import { MIB } from '../core/limits.js';
import type { LimitProbe } from './limit-probe.js';
import type { Mover } from './mover.js';

/** The most that a reader keeps in memory for sorting, and again for renewal. */
export const BUFFER_BYTES = 64 * MIB;
/** An estimate of the memory for a delivery's properties. */
const OVERHEAD_BYTES = 1024;
/** How many readers in a row may die with a dead letter before a delivery limit deletes it. */
const SPARE_RETURNS = 5;
/** Each return of the probe is a round trip. Past this delivery count, renewal is used without one. */
const MAX_PROBED_COUNT = 200;

/** Returns the approximate memory that `deliveries` take. */
export function estimateBytes(deliveries: readonly Delivery[]): number {
  return deliveries.reduce((bytes, { content }) => bytes + content.length + OVERHEAD_BYTES, 0);
}

/** Returns how often a quorum queue has taken the message back. For any other queue it is 0. */
function getReturnCount({ fields, properties }: Delivery): number {
  return fields.redelivered ? Number(properties.headers?.['x-delivery-count']) || 0 : 0;
}

/**
 * Each read returns the dead letters to their queue, which counts towards a delivery limit. This
 * replaces them with copies, whose count is 0, unless it can show that no limit is near.
 */
export class LimitGuard {
  /** Whether it has published copies. */
  hasRenewed = false;
  private retained: Delivery[] = [];
  private retainedBytes = 0;
  private hasFailed = false;

  constructor(
    private readonly mover: Mover,
    private readonly probe: LimitProbe,
  ) {}

  /** Takes charge of those of `deliveries` that will return to the queue. */
  async add(deliveries: readonly Delivery[]): Promise<void> {
    const remaining = deliveries.filter(({ fields }) => !this.mover.hasTaken(fields.deliveryTag));
    this.retained.push(...remaining);
    this.retainedBytes += estimateBytes(remaining);
    if (this.retainedBytes > BUFFER_BYTES && !this.hasRenewed) {
      // A message on its first delivery survives one return under any positive limit.
      this.retained = this.retained.filter((delivery) => getReturnCount(delivery) > 0);
      this.retainedBytes = estimateBytes(this.retained);
    }
    if (this.retainedBytes > BUFFER_BYTES || this.hasRenewed) {
      await this.renewRetained();
    }
  }

  /** Call this once the whole queue is read. Returns whether every message that it was given is safe. */
  async finish(): Promise<boolean> {
    const highestCount = this.retained.map(getReturnCount).reduce((a, b) => Math.max(a, b), 0);
    if (highestCount > 0) {
      const isLimitFar =
        highestCount <= MAX_PROBED_COUNT &&
        (await this.probe.survivesReturns(highestCount + 1 + SPARE_RETURNS));
      if (!isLimitFar) {
        this.retained.push(...this.probe.otherDeliveries);
        await this.renewRetained();
      }
    }
    return !this.hasFailed;
  }

  private async renewRetained(): Promise<void> {
    const { retained } = this;
    this.retained = [];
    this.retainedBytes = 0;
    this.hasRenewed = true;
    if (!(await this.mover.renew(retained))) {
      this.hasFailed = true;
    }
  }
}
