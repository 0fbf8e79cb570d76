// How an operator's commands take a store, and go through it.
import { randomUUID } from 'node:crypto';
import { setTimeout } from 'node:timers/promises';
import { OUTPUT_SECTIONS, rangeOf, type Section } from '../checkpoint/keys.js';
import { RmqStreamError } from '../core/errors.js';
import { names } from '../core/names.js';
import { pagesOf } from '../core/pages.js';
import type { CheckpointStore, Commit, Entry, Lease } from '../core/store.js';
import { quote } from '../core/text.js';

const ID_PAGE = 1000;

/** Is told how far a long step has come. */
export type OnProgress = (done: number, total: number, what: string) => void;

/** Without a section, all of the lane. `~` sorts after every key that a lane uses. */
export function entriesIn(lease: Lease, section?: Section): AsyncGenerator<Entry[]> {
  const [after, before] = section ? rangeOf(section) : ['', '~'];
  return pagesOf(after, (from) => lease.scan(from, before, 100));
}

export function idsIn(lease: Lease): AsyncGenerator<(readonly [string, string])[]> {
  return pagesOf('', (from) => lease.scanIds(from, ID_PAGE));
}

export async function hasAny(lease: Lease, section: Section): Promise<boolean> {
  return (await lease.scan(...rangeOf(section), 1)).length > 0;
}

/** Returns true if the lane has committed outputs that may not have been delivered. */
export async function hasOutputs(lease: Lease): Promise<boolean> {
  return (await Promise.all(OUTPUT_SECTIONS.map((section) => hasAny(lease, section)))).includes(
    true,
  );
}

export async function write(
  lease: Lease,
  writes: Iterable<readonly [string, Buffer | undefined]>,
  ids: Commit['ids'] = [],
  clock = lease.clock,
): Promise<void> {
  const rejection = await lease.commit({
    token: randomUUID(),
    clock,
    ids,
    writes: new Map(writes),
  });
  if (rejection)
    throw new RmqStreamError(
      'STORE_UNAVAILABLE',
      'Something else has changed the store meanwhile. Stop it, and try again.',
    );
}

export function inUse(queue: string): RmqStreamError {
  return new RmqStreamError('BUSY', `The store of ${quote(queue)} is in use. Stop the app first.`);
}

/** An app that has refused the store takes it for a moment with each new try, and a lease outlives a killed owner by seconds. */
export async function acquire(
  store: CheckpointStore,
  queue: string,
  lane = 0,
  patience = 1000,
): Promise<Lease> {
  for (let waited = 0; ; waited += 200) {
    const lease = await store.acquire(queue, lane);
    if (lease) return lease;
    if (waited >= patience) throw inUse(queue);
    await setTimeout(200);
  }
}

export async function withLease<T>(
  store: CheckpointStore,
  queue: string,
  lane: number,
  work: (lease: Lease) => Promise<T>,
  patience?: number,
): Promise<T> {
  const lease = await acquire(store, queue, lane, patience);
  return work(lease).finally(() => lease.release(false));
}

export async function existingLanes(store: CheckpointStore, queue: string): Promise<number[]> {
  const lanes = await store.lanes(queue);
  if (lanes.length > 0) return lanes;
  const first = names.partition(queue, 0);
  const advice =
    (await store.lanes(first)).length > 0 ? ` Name one partition, such as ${quote(first)}.` : '';
  throw new RmqStreamError(
    'NOT_FOUND',
    `There is no store for ${quote(queue)} in ${store.location}.${advice}`,
  );
}
