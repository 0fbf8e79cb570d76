import type { Broker } from '../core/broker.js';
import type { HealthReporter } from '../core/health.js';
import { quote } from '../core/text.js';
import { ignore, sleep } from '../core/waiting.js';
import type { ConsumerObserver } from './consumer.js';

const POLL_INTERVAL_MS = 1000;
/** The broker removes a lost connection's consumers a moment after the app has reconnected. */
const POLLS_BEFORE_REPORT = 3;
/** Other replicas may have lost their connections too, and a stranded consumer shows only once they are back. */
const WATCH_DURATION_MS = 60_000;

interface MonitoredQueue {
  readonly name: string;
  readonly broker: Broker;
}

/**
 * Reports messages that a quorum queue keeps assigned to a cancelled consumer. When a node dies, the
 * queue requeues the messages of that node's active consumers only. A cancelled one keeps its messages
 * and stays in the consumer count, which is then higher than it was at the cancel.
 */
export class StrandedMessageMonitor {
  /** By queue name: when its watch ends, unless messages are stranded then. */
  private readonly deadlines = new Map<string, number>();

  /** `countCompetingReplicas` returns how many live replicas may each have a consumer on the queue. */
  constructor(
    private readonly health: HealthReporter,
    private readonly countCompetingReplicas: () => Promise<number>,
    private readonly stopping: AbortSignal,
  ) {}

  /** `initialConsumerCount` is the queue's count with the observed consumer. */
  createObserver(queue: MonitoredQueue, initialConsumerCount: number): ConsumerObserver {
    let expectedCount = initialConsumerCount;
    return {
      onCancel: () => {
        queue.broker.inspectQueue(queue.name).then((info) => {
          expectedCount = Math.max(1, info?.consumers ?? 0);
        }, ignore);
      },
      onLostAfterCancel: () => {
        const isWatched = this.deadlines.has(queue.name);
        this.deadlines.set(queue.name, performance.now() + WATCH_DURATION_MS);
        if (!isWatched) {
          void this.watch(queue, expectedCount);
        }
      },
    };
  }

  private async watch({ name, broker }: MonitoredQueue, countAtCancel: number): Promise<void> {
    const topic = `stranded ${name}`;
    let excessPollCount = 0;
    while (!this.stopping.aborted) {
      await sleep(POLL_INTERVAL_MS, this.stopping);
      let consumerCount: number;
      let expectedCount: number;
      try {
        // Replicas may have joined since the cancel.
        expectedCount = Math.max(countAtCancel, await this.countCompetingReplicas());
        consumerCount = (await broker.inspectQueue(name))?.consumers ?? 0;
      } catch {
        // The source reports the outage. The watch's duration counts from its end.
        this.deadlines.set(name, performance.now() + WATCH_DURATION_MS);
        continue;
      }
      excessPollCount = consumerCount > expectedCount ? excessPollCount + 1 : 0;
      if (excessPollCount >= POLLS_BEFORE_REPORT) {
        this.health.raise(topic, formatReason(name, consumerCount, expectedCount));
      } else if (excessPollCount === 0) {
        this.health.clear(topic);
        if (performance.now() >= this.deadlines.get(name)!) {
          break;
        }
      }
    }
    this.deadlines.delete(name);
    this.health.forget(topic);
  }
}

function formatReason(queue: string, consumerCount: number, expectedCount: number): string {
  return (
    `messages of ${quote(queue)} are still assigned to a cancelled consumer whose connection was lost: ` +
    `the queue has ${consumerCount} consumers, and had ${expectedCount}. If a broker node died, start it, ` +
    "and then restart the node that has the queue's leader"
  );
}
