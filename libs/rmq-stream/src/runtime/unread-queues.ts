import type { Formerly } from '../checkpoint/keys.js';
import { queuesOf } from '../core/names.js';
import { quote } from '../core/text.js';
import { ignore, sleep } from '../core/waiting.js';
import type { TaskSetup } from './task-setup.js';

const TOPIC = 'unread queues';
/** Milliseconds between looks, and what each queue adds to that. */
const POLL = { least: 3000, each: 100 };

/** Reports messages in the queues that a repartition has left behind, until the signal aborts. */
export async function watchUnreadQueues(
  { config, health, broker }: TaskSetup,
  formerly: Formerly | undefined,
  signal: AbortSignal,
): Promise<void> {
  const watched = new Set(Object.values(formerly?.scopes ?? {}).flat());
  for (const { queue, partitions } of config.sources.values())
    for (const name of queuesOf(queue, partitions)) watched.delete(name);

  const look = async (): Promise<string | undefined> => {
    for (const name of watched) {
      const found = await broker().inspectQueue(name);
      // The broker logs an error for each look at a missing queue.
      if (!found) watched.delete(name);
      else if (found.messages > 0 && found.consumers === 0)
        return (
          `${found.messages} messages are in ${quote(name)}, which is no longer read since the repartition. ` +
          'Point its producers at the partitions, and send these messages there'
        );
    }
    return undefined;
  };
  while (watched.size > 0 && !signal.aborted) {
    // Outages are reported by the source itself.
    const trouble = await look().catch(ignore);
    if (trouble) health.raise(TOPIC, trouble);
    else health.clear(TOPIC);
    await sleep(POLL.least + POLL.each * watched.size, signal);
  }
  health.forget(TOPIC);
}
