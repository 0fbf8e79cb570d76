import type { Broker } from '../core/broker.js';
import { hasCode } from '../core/errors.js';
import type { IdleConsumer, IdleConsumers } from '../core/idle-consumers.js';
import { onAbort } from '../core/waiting.js';

/** How the library uses a queue, which decides how long an idle consumer may stay on it. */
export interface QueueUsage {
  /** Whether replicas coordinate by its consumer count, which a permanent idle consumer would falsify. */
  readonly isConsumed: boolean;
  /** Whether a user may have declared it, with any type and arguments. */
  readonly isUserDefined: boolean;
}

/**
 * - `permanent`: an idle consumer stays on the queue, which costs nothing afterwards.
 * - `periodic`: each refresh that finds no consumer starts an idle consumer and cancels it.
 * - `declare`: each refresh is only a passive declaration, which a classic queue counts as use.
 */
type Method = 'permanent' | 'periodic' | 'declare';

/** Keeps one queue from expiring, without any delivery from it. */
export class QueueKeepAlive {
  /** Whether the queue was there when it was last declared or inspected. */
  exists = false;
  private method: Method | undefined;
  private consumerCount = 0;
  private isRefreshing = false;

  constructor(
    readonly queue: string,
    readonly usage: QueueUsage,
    private readonly broker: Broker,
    private readonly idleConsumers: IdleConsumers,
  ) {}

  /** Whether the queue could expire unless it is refreshed. */
  get needsRefresh(): boolean {
    return this.exists && this.consumerCount === 0 && !this.isRefreshing;
  }

  /** Counts a consumer of this process until `ended` aborts. */
  addConsumer(ended: AbortSignal): void {
    this.exists = true;
    this.consumerCount++;
    onAbort(ended, () => this.consumerCount--);
  }

  /** Restarts or stops the queue's expiry timer. Rejects if the broker does not allow that now. */
  async refresh(): Promise<void> {
    this.isRefreshing = true;
    try {
      // Set first, so that a declaration that completes during the call is not overwritten.
      this.exists = false;
      const info = await this.broker.inspectQueue(this.queue).catch((error: unknown) => {
        this.exists ||= !hasCode(error, 'ACCESS_REFUSED');
        throw error;
      });
      if (!info) {
        return;
      }
      this.exists = true;
      if (this.usage.isConsumed && info.consumers > 0) {
        return;
      }
      this.method ??= await this.chooseMethod();
      const consumer = this.method === 'declare' ? undefined : await this.startIdleConsumer();
      if (consumer && this.method === 'permanent') {
        this.addConsumer(consumer.lost);
      } else {
        await consumer?.cancel();
      }
    } finally {
      this.isRefreshing = false;
    }
  }

  private async chooseMethod(): Promise<Method> {
    const { isConsumed, isUserDefined } = this.usage;
    const args = isUserDefined ? await this.broker.queueArguments(this.queue) : {};
    // The cancellation of a consumer would delete a classic queue that is auto-delete.
    if ((args['x-queue-type'] ?? 'quorum') !== 'quorum') {
      return 'declare';
    }
    // As the single active consumer, an idle one would block every other.
    return isConsumed || args['x-single-active-consumer'] ? 'periodic' : 'permanent';
  }

  private async startIdleConsumer(): Promise<IdleConsumer | undefined> {
    try {
      const consumer = await this.idleConsumers.start(this.queue);
      if (!consumer) {
        this.method = 'declare';
      }
      return consumer;
    } catch (error) {
      if (hasCode(error, 'ACCESS_REFUSED', 'INVALID_OPTIONS')) {
        this.method = 'declare';
      }
      throw error;
    }
  }
}
