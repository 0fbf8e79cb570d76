import type { Journal } from '../checkpoint/journal.js';
import { LIMITS } from '../core/limits.js';
import type { CrashLog } from './crash-log.js';

/**
 * How many messages a queue's last consumer may have held. A quorum queue puts a second redelivery
 * behind what remains of the first, so the next consumer must take them all at once to keep their order.
 */
export interface PrefetchRecord {
  read(): Promise<number | undefined>;
  write(capacity: number | undefined): Promise<void>;
}

export function recordInStore(journal: Journal, key: string): PrefetchRecord {
  return {
    read: () => journal.get<number>(key),
    async write(capacity) {
      if (capacity === undefined) journal.forget(key);
      else await journal.put({ [key]: Math.min(capacity, LIMITS.prefetch) });
    },
  };
}

export function recordInCrashLog(log: CrashLog, scope: string): PrefetchRecord {
  return {
    read: () => Promise.resolve(log.prefetchOf(scope)),
    write: (capacity) => log.setPrefetch(scope, capacity && Math.min(capacity, LIMITS.prefetch)),
  };
}
