import { names } from '../core/names.js';
import { limiter, sleep } from '../core/waiting.js';
import { deadLetterQueueOf } from '../options/config.js';
import { HOP_DELAYS_MS } from '../processing/deferrals.js';
import { CONSUMED, type KeepAlive, UNCONSUMED } from '../topology/keep-alive.js';
import type { QueueUsage } from '../topology/queue-keep-alive.js';
import type { TaskSetup } from './task-setup.js';

const POLL_INTERVAL_MS = 1000;
const CONCURRENT_SEARCHES = 3;

/**
 * Finds the queues of one connection's sources that this process may never use itself, and so
 * registers them with `KeepAlive`: those of an earlier run, of another replica, or of a task on standby.
 */
export class QueueDiscovery {
  /** `outboxQueues` are the dead-letter queues that `sendOnCommit` may have created. */
  constructor(
    private readonly keepAlive: KeepAlive,
    private readonly setups: readonly TaskSetup[],
    private readonly outboxQueues: readonly string[],
  ) {
    for (const { plan, queue, crashLog } of setups) {
      keepAlive.register(crashLog.queue, UNCONSUMED);
      crashLog.addDelays(plan.delays);
      const { deadLetter, stream } = plan.source;
      if (!stream) {
        keepAlive.register(queue, { isConsumed: true, isUserDefined: true });
      }
      keepAlive.register(deadLetterQueueOf(plan.source), {
        isConsumed: false,
        isUserDefined: (deadLetter.queue ?? deadLetter.declare) !== undefined,
      });
    }
  }

  /** Searches at the start, and again whenever a replica has left, until `stopping` aborts. */
  async run(stopping: AbortSignal): Promise<void> {
    let lastReplicaCount = Infinity;
    while (!stopping.aborted) {
      try {
        const replicaCount = (await this.setups[0]?.crashLog.countReplicas()) ?? 0;
        const isComplete = replicaCount >= lastReplicaCount || (await this.findQueues(stopping));
        lastReplicaCount = isComplete ? replicaCount : Infinity;
      } catch {
        // The sources report an outage. A replica may leave unnoticed during it.
        lastReplicaCount = Infinity;
      }
      await sleep(POLL_INTERVAL_MS, stopping);
    }
  }

  /** Returns false if a task's queue did not answer. The other tasks' queues are still found. */
  private async findQueues(stopping: AbortSignal): Promise<boolean> {
    let isComplete = true;
    for (const setup of this.setups) {
      stopping.throwIfAborted();
      try {
        await this.findInputQueues(setup);
        await this.findStoreQueues(setup);
      } catch {
        isComplete = false;
      }
    }
    for (const queue of this.outboxQueues) {
      await this.findQueue(queue, UNCONSUMED);
    }
    return isComplete;
  }

  private async findInputQueues({
    plan,
    queue,
    scope,
    isFirst,
    crashLog,
  }: TaskSetup): Promise<void> {
    if (!plan.source.stream) {
      await this.findQueue(queue);
      await this.findQueue(names.holding(scope), CONSUMED);
    }
    if (isFirst) {
      await this.findQueue(deadLetterQueueOf(plan.source));
    }
    const retryQueue = names.retry(scope);
    if (await this.findQueue(retryQueue, CONSUMED)) {
      await this.findQueue(names.holding(retryQueue), CONSUMED);
      await this.findDelayQueues(scope, [...plan.delays, ...HOP_DELAYS_MS]);
      await this.findDelayQueues(scope, await crashLog.readDelays());
    }
  }

  private async findDelayQueues(scope: string, delaysMs: readonly number[]): Promise<void> {
    const runLimited = limiter(CONCURRENT_SEARCHES);
    await Promise.all(
      delaysMs.map((delayMs) =>
        runLimited(() => this.findQueue(names.delay(scope, delayMs), UNCONSUMED)),
      ),
    );
  }

  private async findStoreQueues({ plan, home, store }: TaskSetup): Promise<void> {
    if (!store) {
      return;
    }
    for (let lane = 0; await this.findQueue(names.marker(home, lane), UNCONSUMED); lane++) {
      for (const destination of plan.stagedDestinations) {
        if (destination.connection === plan.source.connection) {
          await this.findQueue(names.staging(home, lane, destination), CONSUMED);
        }
      }
    }
  }

  /** Returns whether `queue` exists. Without `usage` it must be registered already. */
  private async findQueue(queue: string, usage?: QueueUsage): Promise<boolean> {
    if (usage) {
      this.keepAlive.register(queue, usage);
    }
    return this.keepAlive.search(queue);
  }
}
