import { Semaphore } from 'async-mutex';
import { ignore } from '../../core/waiting.js';
import type { Database } from './database.js';

/** One for the store's leases and checkpoints, and one for its reads and for queries outside `ctx.tx`. */
const SPARE_CONNECTION_COUNT = 2;
const PROBE_INTERVAL_MS = 1000;
const EXHAUSTION_TIMEOUT_MS = 5000;

/** Limits the open transactions of handlers to what the pool has capacity for, and detects a pool that is exhausted even so. */
export class TransactionSlots {
  /** The transactions that are open, or that wait for a connection. */
  activeCount = 0;
  private readonly semaphore: Semaphore;
  private probeTimer: NodeJS.Timeout | undefined;
  private isProbing = false;
  /** When the oldest probe started that no successful one has followed. */
  private waitingSince: number | undefined;

  constructor(private readonly database: Database) {
    const { poolSize = Number.MAX_SAFE_INTEGER } = database;
    this.semaphore = new Semaphore(Math.max(1, poolSize - SPARE_CONNECTION_COUNT));
  }

  /** Resolves with the function that releases the slot. */
  async acquire(): Promise<() => void> {
    const [, release] = await this.semaphore.acquire();
    this.activeCount++;
    this.probeTimer ??= setInterval(() => this.probe(), PROBE_INTERVAL_MS).unref();
    return () => {
      this.activeCount--;
      release();
    };
  }

  getStallReason(): string | undefined {
    if (performance.now() - (this.waitingSince ?? Infinity) < EXHAUSTION_TIMEOUT_MS) {
      return undefined;
    }
    return (
      `the PostgreSQL pool has had no free connection for ${EXHAUSTION_TIMEOUT_MS} ms while handlers hold transactions. ` +
      'If they query outside ctx.tx, enlarge the pool or lower their concurrency'
    );
  }

  close(): void {
    clearInterval(this.probeTimer);
    this.probeTimer = this.waitingSince = undefined;
  }

  private probe(): void {
    if (this.activeCount === 0) {
      this.close();
    } else if (!this.isProbing) {
      this.isProbing = true;
      this.waitingSince ??= performance.now();
      void this.database
        .query(undefined, 'SELECT 1', [])
        .then(() => (this.waitingSince = undefined), ignore)
        .then(() => (this.isProbing = false));
    }
  }
}
