import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import type { CheckpointStore, Commit, Lease } from '../../core/store.js';

export interface Fixture {
  readonly store: CheckpointStore;
  readonly queue: string;
  /** Lane 0, which must be free. */
  readonly acquire: (queue?: string, lane?: number) => Promise<Lease>;
}

/** By the title of each case. */
export type Cases = Record<string, (fixture: Fixture) => Promise<void>>;

type Writes = Record<string, string | undefined>;

export function createCommit(
  writes: Writes,
  ids: Record<string, string> = {},
  clock = 0,
  previous?: string,
): Commit {
  return {
    token: randomUUID(),
    clock,
    ids: Object.entries(ids).map(([key, value]) => ({ key, value, previous })),
    writes: new Map(
      Object.entries(writes).map(([key, value]) => [
        key,
        value === undefined ? undefined : Buffer.from(value),
      ]),
    ),
  };
}

/** By content, since a store's arrays may come from another realm than a test runner's. */
export function assertSameContent(actual: unknown[], expected: unknown[]): void {
  const plain = (value: unknown): unknown =>
    Array.isArray(value)
      ? Array.from(value, plain)
      : Buffer.isBuffer(value)
        ? value.toString()
        : value;
  assert.deepEqual(plain(actual), expected);
}
