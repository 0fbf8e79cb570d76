import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import type { CheckpointStore, Lease } from '../../core/store.js';
import { LANE_CASES } from './lane-cases.js';
import { TRANSACTION_CASES } from './transaction-cases.js';

/** One test of `storeConformance`. */
export interface ConformanceCase {
  readonly name: string;
  /** Rejects if the store breaks the contract. */
  readonly run: () => Promise<void>;
}

/**
 * What every `CheckpointStore` must do, for any test runner:
 * `for (const { name, run } of storeConformance(() => new MyStore())) test(name, run);`
 */
export function storeConformance(
  createStore: () => CheckpointStore | Promise<CheckpointStore>,
): ConformanceCase[] {
  return Object.entries({ ...LANE_CASES, ...TRANSACTION_CASES }).map(([name, check]) => ({
    name,
    async run() {
      const store = await createStore();
      const own = `conformance-${randomUUID()}`;
      const leases: Lease[] = [];
      const acquire = async (queue = own, lane = 0): Promise<Lease> => {
        const lease = await store.acquire(queue, lane);
        assert.ok(lease, `lane ${lane} should be free`);
        leases.push(lease);
        return lease;
      };
      try {
        await check({ store, queue: own, acquire });
      } finally {
        for (const lease of leases) await lease.release(true);
        await store.close();
      }
    },
  }));
}
