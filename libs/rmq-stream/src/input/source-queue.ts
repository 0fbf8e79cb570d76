import type { Broker, Delivery, QueueInfo } from '../core/broker.js';
import { RmqStreamError } from '../core/errors.js';
import { quote } from '../core/text.js';
import type { SourceConfig } from '../options/endpoint-schemas.js';
import type { StrandedMessageMonitor } from './stranded-message-monitor.js';

const DEFAULT_LIMIT = 20;
/** A message that has been redelivered this often is moved, long before any likely limit. */
export const MOVE_AT = 3;

/** How often this queue has redelivered the message. A classic queue says only whether it has. */
export function redeliveriesOf({ fields, properties }: Delivery): number {
  return fields.redelivered ? Number(properties.headers?.['x-delivery-count']) || 1 : 0;
}

/** What the broker says about a source queue. Its arguments are asked for once, when they matter. */
export class SourceQueue {
  private found: Promise<Readonly<Record<string, unknown>>> | undefined;

  constructor(
    readonly name: string,
    readonly broker: Broker,
    private readonly statedLimit: number | undefined,
    /** Absent for a queue that is not consumed. */
    readonly monitor?: StrandedMessageMonitor,
  ) {}

  inspect(): Promise<QueueInfo | undefined> {
    return this.broker.inspectQueue(this.name);
  }

  async hasSingleActiveConsumer(): Promise<boolean> {
    return (await this.arguments())['x-single-active-consumer'] === true;
  }

  /** Returns `undefined` if the broker does not disclose the type to this user. */
  async getType(): Promise<string | undefined> {
    return (await this.arguments())['x-queue-type'] as string | undefined;
  }

  /** The most redeliveries that a message survives. */
  async deliveryLimit(): Promise<number> {
    if (this.statedLimit) return this.statedLimit;
    const { 'x-queue-type': type = 'quorum', 'x-delivery-limit': limit } = await this.arguments();
    if (type !== 'quorum') return Infinity;
    return typeof limit === 'number' && limit >= 0 ? Math.min(limit, DEFAULT_LIMIT) : DEFAULT_LIMIT;
  }

  /** Whether the broker would soon delete any of these. */
  async endangers(deliveries: readonly Delivery[]): Promise<boolean> {
    const limit = await this.deliveryLimit();
    const moveAt = Math.max(1, Math.min(MOVE_AT, limit - MOVE_AT));
    return limit < Infinity && deliveries.some((it) => redeliveriesOf(it) >= moveAt);
  }

  private arguments(): Promise<Readonly<Record<string, unknown>>> {
    return (this.found ??= this.broker.queueArguments(this.name));
  }
}

/** Throws if `queue` is a stream and `source` would read it without an offset, which skips every stored message. */
export async function checkSourceQueueType(
  source: SourceConfig,
  queue: SourceQueue,
): Promise<void> {
  if (source.stream || (await queue.getType()) !== 'stream') {
    return;
  }
  throw new RmqStreamError(
    'TOPOLOGY_CONFLICT',
    `The queue ${quote(queue.name)} is a stream. To read it, set sources.${source.name}.stream to {}. ` +
      `To use another type, delete it and set sources.${source.name}.declare.type to 'quorum' or 'classic'`,
  );
}
