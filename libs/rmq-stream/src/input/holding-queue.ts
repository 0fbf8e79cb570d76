import type { OutboxEntry } from '../checkpoint/outbox.js';
import type { Broker, Delivery } from '../core/broker.js';
import { type Destination, HOLDING_SINK, ownQueue } from '../core/message.js';
import { names } from '../core/names.js';
import { settledDepth } from '../topology/browse.js';
import { messageOf } from './input.js';
import { type HeldMessage, unwrap, wrap } from './wrapping.js';

/**
 * Where messages go that a source queue has redelivered too often, before it deletes them.
 */
export class HoldingQueue {
  /** Whether it is known to exist. It is made when it is first needed. */
  isKnown = false;
  readonly name: string;
  readonly destination: Destination;

  constructor(scope: string, connection: string) {
    this.name = names.holding(scope);
    this.destination = ownQueue(HOLDING_SINK, connection, this.name);
  }

  /** How many messages it has, once a reader that has just left has given its own back. */
  async depth(broker: Broker, signal: AbortSignal): Promise<number> {
    const found = await broker.inspectQueue(this.name);
    this.isKnown = found !== undefined;
    return found?.consumers ? settledDepth(broker, this.name, signal) : (found?.messages ?? 0);
  }

  entryFor(held: readonly HeldMessage[]): OutboxEntry {
    return {
      destination: this.destination,
      outputs: held.map((it) => wrap(it, this.name)),
      sequence: 0,
    };
  }

  unwrap(delivery: Delivery): HeldMessage {
    return unwrap(messageOf(delivery), this.name);
  }
}
