import type { Broker } from '../core/broker.js';

/** The messages that wait in these queues. One that does not exist has none. */
export async function depthOf(broker: Broker, queues: readonly string[]): Promise<number> {
  let depth = 0;
  for (const queue of queues) depth += (await broker.inspectQueue(queue))?.messages ?? 0;
  return depth;
}
