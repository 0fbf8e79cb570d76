import type { Delivery } from '../core/broker.js';
import { queuesOf } from '../core/names.js';
import { presumed } from '../topology/ensure.js';
import type { StagingQueue } from './staging-queue.js';
import type { Target } from './targets.js';

/** How long a look at a sink holds, while nothing depends on its depth. */
const FRESH = { queue: 100, binding: 500 };
/** A quorum queue that has been over its limit refuses until it is down to this share. */
const REFILL_AT = 0.8;

/**
 * Checks that a staged sink exists, and computes how many outputs it can accept. Its limit is the
 * option `maxLength` or an argument of the queue. Nothing else counts as one.
 */
export class SinkGauge {
  private limit: Promise<{ messages: number; bytes: number }> | undefined;
  private largest = 1;
  private readonly full = new Set<string>();
  private readonly seenAt = new Map<string, number>();

  constructor(
    private readonly target: Target,
    private readonly staging: StagingQueue,
  ) {}

  /** Throws if there is nowhere to put these. The broker would hold them, and try again only every three minutes. */
  async check(routingKeys: Iterable<string>): Promise<void> {
    const { queue, exchange } = this.target.destination;
    if (queue !== undefined) {
      for (const name of routingKeys)
        if (!this.isFresh(name, FRESH.queue)) await this.depthOf(name);
    } else if (!this.isFresh('', FRESH.binding) || this.staging.isFirstForm) {
      if (!(await this.target.broker().hasExchange(exchange).catch(presumed))) throw gone();
      await this.staging.bindSink();
      this.seenAt.set('', performance.now());
    }
  }

  async isBounded(): Promise<boolean> {
    return (await this.bound()) < Infinity;
  }

  /** How many of the deliveries, from the first on, fit. All earlier ones must have arrived. */
  async roomFor(deliveries: readonly Delivery[]): Promise<number> {
    for (const { content } of deliveries) this.largest = Math.max(this.largest, content.length);
    const bound = await this.bound();
    const rooms = new Map<string, number>();
    for (const [index, { fields }] of deliveries.entries()) {
      const queue = fields.routingKey;
      const room = rooms.get(queue) ?? this.roomAt(queue, await this.depthOf(queue), bound);
      if (room <= 0) return index;
      rooms.set(queue, room - 1);
    }
    return deliveries.length;
  }

  /** Half of what is free, since the depth may lag, and other publishers may be looking too. */
  private roomAt(queue: string, depth: number, bound: number): number {
    if (depth >= bound) this.full.add(queue);
    else if (depth <= bound * REFILL_AT) this.full.delete(queue);
    return this.full.has(queue) ? 0 : Math.ceil((bound - depth) / 2);
  }

  private async bound(): Promise<number> {
    this.limit ??= this.readLimit();
    const { messages, bytes } = await this.limit;
    return Math.min(messages, Math.max(1, Math.floor(bytes / this.largest)));
  }

  /** Call for each new link, since the sink may have been made anew. */
  reset(): void {
    this.limit = undefined;
    this.seenAt.clear();
  }

  private async readLimit(): Promise<{ messages: number; bytes: number }> {
    const { sink, destination } = this.target;
    const [first] =
      destination.queue === undefined ? [] : queuesOf(destination.queue, destination.partitions);
    // A probe declares the queue, and would create a deleted one without its declared arguments.
    const declared = sink?.declare ? (sink.declare.arguments ?? {}) : undefined;
    const args = first && (declared ?? (await this.target.broker().queueArguments(first)));
    const refuses = args && String(args['x-overflow']).startsWith('reject-publish');
    const stated = (name: string): number => (refuses ? Number(args[name] ?? Infinity) : Infinity);
    return {
      messages: Math.min(sink?.maxLength ?? Infinity, stated('x-max-length')),
      bytes: stated('x-max-length-bytes'),
    };
  }

  private async depthOf(queue: string): Promise<number> {
    const found = await this.target.broker().inspectQueue(queue).catch(presumed);
    if (!found) throw gone();
    this.seenAt.set(queue, performance.now());
    return found.messages;
  }

  private isFresh(name: string, ms: number): boolean {
    return performance.now() - (this.seenAt.get(name) ?? -Infinity) < ms;
  }
}

function gone(): Error {
  return new Error('it does not exist');
}
