import type { Broker } from '../core/broker.js';
import { hasCode } from '../core/errors.js';
import type { HealthReporter } from '../core/health.js';
import type { IdleConsumers } from '../core/idle-consumers.js';
import { describe, quote } from '../core/text.js';
import { limiter, sleep, stopped } from '../core/waiting.js';
import type { QueueObserver } from './observed-broker.js';
import { QueueKeepAlive, type QueueUsage } from './queue-keep-alive.js';

const MIN_INTERVAL_MS = 1000;
/** With many queues to refresh, this bounds the load on the broker. */
const INTERVAL_PER_QUEUE_MS = 20;
const CONCURRENT_REFRESHES = 2;

const TEMPORARY_QUEUE = /\.rmq-stream\.(staging\..*\.probe|reader)$/s;
const DISCARD_QUEUE = /\.rmq-stream\.discard$/;
const CONSUMED_QUEUE = /\.rmq-stream\.(retry|holding|staging\..*)$/s;
const UNCONSUMED_QUEUE =
  /\.rmq-stream\.(crashes|partitions|(marker|delay)\.\d+|outbox\.dead-letter)$/;

/** The usage of a queue that only the library declares and whose consumer count it ignores. */
export const UNCONSUMED: QueueUsage = { isConsumed: false, isUserDefined: false };
/** The usage of a queue that only the library declares and that its tasks consume. */
export const CONSUMED: QueueUsage = { isConsumed: true, isUserDefined: false };

/** Returns the usage of an internal queue, or `undefined` if `queue` is none that must stay. */
function getUsageByName(queue: string): QueueUsage | undefined {
  if (TEMPORARY_QUEUE.test(queue)) {
    return undefined;
  }
  if (DISCARD_QUEUE.test(queue)) {
    return UNCONSUMED;
  }
  if (CONSUMED_QUEUE.test(queue)) {
    return CONSUMED;
  }
  return UNCONSUMED_QUEUE.test(queue) ? UNCONSUMED : undefined;
}

/**
 * Keeps a policy with `expires` from deleting the queues that this process knows on one broker.
 * Policies cannot be read over AMQP, so it runs whether or not there is one.
 */
export class KeepAlive implements QueueObserver {
  private readonly usages = new Map<string, QueueUsage>();
  private readonly queues = new Map<string, QueueKeepAlive>();
  private readonly runLimited = limiter(CONCURRENT_REFRESHES);
  private readonly queued = new Set<QueueKeepAlive>();
  private readonly closing = new AbortController();
  private hasWarned = false;

  constructor(
    readonly broker: Broker,
    private readonly idleConsumers: IdleConsumers,
    private readonly health: HealthReporter,
  ) {}

  /** Covers `queue`, whatever its name, from when it is next found. */
  register(queue: string, usage: QueueUsage): void {
    // One source's dead-letter queue may be another's source queue.
    if (!this.usages.get(queue)?.isConsumed) {
      this.usages.set(queue, usage);
    }
  }

  onQueueFound(queue: string): void {
    const keepAlive = this.findQueue(queue);
    if (!keepAlive || keepAlive.exists) {
      return;
    }
    keepAlive.exists = true;
    // Nothing tells how long it has been unused. A task is about to consume any other queue.
    if (!keepAlive.usage.isConsumed) {
      void this.refresh(keepAlive);
    }
  }

  onConsume(queue: string, ended: AbortSignal): void {
    this.findQueue(queue)?.addConsumer(ended);
  }

  /** Returns whether `queue` exists and may be inspected, and covers it if so. */
  async search(queue: string): Promise<boolean> {
    if (this.queues.get(queue)?.exists) {
      return true;
    }
    try {
      const exists = (await this.broker.inspectQueue(queue)) !== undefined;
      if (exists) {
        this.onQueueFound(queue);
      }
      return exists;
    } catch (error) {
      if (hasCode(error, 'ACCESS_REFUSED')) {
        return false;
      }
      throw error;
    }
  }

  /** Refreshes the queues until `close`. One that does not answer delays no other for long. */
  async run(): Promise<void> {
    const { signal } = this.closing;
    while (!signal.aborted) {
      const dueQueues = [...this.queues.values()].filter((queue) => queue.needsRefresh);
      for (const keepAlive of dueQueues) {
        void this.refresh(keepAlive);
      }
      await sleep(Math.max(MIN_INTERVAL_MS, dueQueues.length * INTERVAL_PER_QUEUE_MS), signal);
    }
  }

  close(): Promise<void> {
    this.closing.abort(stopped());
    return this.idleConsumers.close();
  }

  private findQueue(queue: string): QueueKeepAlive | undefined {
    if (!this.queues.has(queue)) {
      const usage = this.usages.get(queue) ?? getUsageByName(queue);
      if (usage) {
        this.queues.set(queue, new QueueKeepAlive(queue, usage, this.broker, this.idleConsumers));
      }
    }
    return this.queues.get(queue);
  }

  private async refresh(keepAlive: QueueKeepAlive): Promise<void> {
    if (this.queued.has(keepAlive)) {
      return;
    }
    this.queued.add(keepAlive);
    try {
      await this.runLimited(async () => {
        if (keepAlive.needsRefresh && !this.closing.signal.aborted) {
          await keepAlive.refresh();
        }
      });
    } catch (error) {
      this.reportFailure(keepAlive.queue, error);
    } finally {
      this.queued.delete(keepAlive);
    }
  }

  /** Any other failure is retried, and the sources report an outage. */
  private reportFailure(queue: string, error: unknown): void {
    if (hasCode(error, 'ACCESS_REFUSED', 'INVALID_OPTIONS') && !this.hasWarned) {
      this.hasWarned = true;
      this.health.notice(
        'keep-alive',
        `a policy with "expires" could delete the queue ${quote(queue)}, which cannot be kept in use: ${describe(error)}`,
      );
    }
  }
}
