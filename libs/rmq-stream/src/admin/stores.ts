// What an operator does to a store while no app has it.
import { randomUUID } from 'node:crypto';
import { KEYS, type Meta } from '../checkpoint/keys.js';
import { Marker } from '../checkpoint/marker.js';
import type { Broker } from '../core/broker.js';
import { RmqStreamError } from '../core/errors.js';
import { names } from '../core/names.js';
import { deserialize, serialize } from '../core/serial.js';
import type { CheckpointStore, Commit, Entry, Lease } from '../core/store.js';
import { quote } from '../core/text.js';
import {
  entriesIn,
  existingLanes,
  hasOutputs,
  idsIn,
  inUse,
  withLease,
  write,
} from './store-access.js';

export interface LaneReport {
  readonly lane: number;
  readonly storeId: string | undefined;
  readonly commits: number;
  readonly consumedMs: number;
  /** For the whole queue, so the same in each lane. */
  readonly ids: number;
  readonly stateKeys: number;
  readonly dueKeys: number;
  readonly outboxEntries: number;
}

async function count(all: AsyncGenerator<unknown[]>): Promise<number> {
  let total = 0;
  for await (const page of all) total += page.length;
  return total;
}

export async function reportOn(lease: Lease, lane: number): Promise<LaneReport> {
  const [stored] = await lease.read([KEYS.meta]);
  const meta = stored && deserialize<Meta>(stored);
  return {
    lane,
    storeId: meta?.id,
    commits: meta?.commits ?? 0,
    consumedMs: lease.clock,
    ids: await count(idsIn(lease)),
    stateKeys: await count(entriesIn(lease, 'state')),
    dueKeys: await count(entriesIn(lease, 'due')),
    outboxEntries:
      (await count(entriesIn(lease, 'outbox'))) + (await count(entriesIn(lease, 'commit'))),
  };
}

export async function inspectStore(store: CheckpointStore, queue: string): Promise<LaneReport[]> {
  const reports: LaneReport[] = [];
  for (const lane of await existingLanes(store, queue))
    reports.push(await withLease(store, queue, lane, (lease) => reportOn(lease, lane)));
  return reports;
}

/** Gives up a queue's IDs, state and marker. Without `force` it keeps a store that has outputs to deliver. */
export async function resetStore(
  store: CheckpointStore,
  broker: Broker,
  queue: string,
  force: boolean,
): Promise<{ hadStore: boolean }> {
  const lock = await broker.lock(names.lock(queue));
  if (!lock) throw inUse(queue);
  try {
    const lanes = await store.lanes(queue);
    const mark = await new Marker(broker, queue, 0, false).read();
    if (lanes.length === 0 && mark?.shared && !store.sharing && !force) {
      throw new RmqStreamError(
        'STORE_MISMATCH',
        `${quote(queue)} was last read with a shared store. Name it with --postgres, or pass --force to delete only the marker.`,
      );
    }
    if (lanes.length === 0 && !(await broker.inspectQueue(names.marker(queue, 0)))) {
      throw new RmqStreamError(
        'NOT_FOUND',
        `There is no store for ${quote(queue)} in ${store.location}, and no marker in the broker.`,
      );
    }
    for (const lane of force ? [] : lanes) {
      if (!(await withLease(store, queue, lane, hasOutputs))) continue;
      throw new RmqStreamError(
        'STORE_MISMATCH',
        `The store of ${quote(queue)} holds outputs that may not have been delivered. Run the app and stop it gracefully first, or pass --force.`,
      );
    }
    await store.erase(queue);
    await deleteMarkers(broker, queue, 0, lanes.length);
    return { hadStore: lanes.length > 0 };
  } finally {
    await broker.deleteQueue(names.lock(queue)).finally(() => lock.release());
  }
}

export async function deleteMarkers(
  broker: Broker,
  queue: string,
  from: number,
  atLeastTo: number,
): Promise<void> {
  for (
    let lane = from;
    (await broker.inspectQueue(names.marker(queue, lane))) ?? lane < atLeastTo;
    lane++
  )
    await broker.deleteQueue(names.marker(queue, lane));
}

/**
 * Makes the store the queue's own, as it is. It gets a new identity, so that no other copy of it
 * is taken for a later one. With `options`, it instead adopts the next options that it meets.
 */
export async function acceptStore(
  store: CheckpointStore,
  broker: Broker,
  queue: string,
  options: boolean,
): Promise<void> {
  const lanes = await existingLanes(store, queue);
  for (const lane of options ? [0] : lanes) {
    await withLease(store, queue, lane, async (lease) => {
      const commit = (key: string, value: Buffer | undefined): Promise<void> =>
        write(lease, [[key, value]]);
      if (options) return commit(KEYS.description, undefined);
      const [stored] = await lease.read([KEYS.meta]);
      if (!stored) return deleteMarkers(broker, queue, lane, lane + 1);
      const meta = { ...deserialize<Meta>(stored), id: randomUUID() };
      await commit(KEYS.meta, serialize(meta));
      const marker = new Marker(broker, queue, lane, !!store.sharing);
      return marker.write(meta).finally(() => marker.close());
    });
  }
  // Lanes that were first used after the backup.
  if (!options)
    await deleteMarkers(broker, queue, lanes.filter((it, index) => it === index).length, 0);
}

/** Copies the first lane of a queue's store and its IDs, to a name that has no store yet. */
export async function copyStore(
  from: CheckpointStore,
  to: CheckpointStore,
  queue: string,
  name = queue,
): Promise<{ ids: number; entries: number }> {
  await existingLanes(from, queue);
  return withLease(from, queue, 0, async (source) => {
    const [known] = await withLease(to, name, 0, (target) => target.read([KEYS.meta]));
    if (known)
      throw new RmqStreamError(
        'STORE_MISMATCH',
        `${to.location} already has a store for ${quote(name)}.`,
      );
    // Whatever is there is left from a copy that was interrupted.
    await to.erase(name);
    return withLease(to, name, 0, async (target) => {
      const copied = { ids: 0, entries: 0 };
      const commit = async (ids: Commit['ids'], entries: Entry[]): Promise<void> => {
        await write(target, entries, ids, source.clock);
        copied.ids += ids.length;
        copied.entries += entries.length;
      };
      for await (const page of idsIn(source))
        await commit(
          page.map(([key, value]) => ({ key, value, previous: undefined })),
          [],
        );
      const meta: Entry[] = [];
      for await (const page of entriesIn(source)) {
        meta.push(...page.filter(([key]) => key === KEYS.meta));
        await commit(
          [],
          page.filter(([key]) => key !== KEYS.meta),
        );
      }
      // Last, since it is what makes the copy the queue's store.
      await commit([], meta);
      return copied;
    });
  });
}
