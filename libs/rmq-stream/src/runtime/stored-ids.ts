// Reads and removes one ID of a source, from any instance that can reach its store.
import { Journal } from '../checkpoint/journal.js';
import { parseRecordId } from '../codecs/packs.js';
import { RmqStreamError } from '../core/errors.js';
import type { Lease } from '../core/store.js';
import { quote } from '../core/text.js';
import { sleep, stopped, within } from '../core/waiting.js';
import { idKey } from '../state/dedup.js';
import { formerKey, wasHandledFormerly } from '../state/former-ids.js';
import { FORGOTTEN, getDeadLetterCount } from '../state/id-record.js';
import { markKey, readMark, writeMark } from '../state/pack-marks.js';
import { MOST_REPLICAS, type StreamTask } from './stream-task.js';

/** IDs belong to the queue, so a lane that no replica uses serves an instance that has none. */
const SPARE_LANE = MOST_REPLICAS;
const PATIENCE = 10_000;

/** A stored record that may say that an ID has been seen. */
interface Trace {
  readonly key: string;
  /** Gives the record without the ID, or nothing if it does not have it. */
  without(record: string | undefined): string | undefined;
}

function tracesOf(part: string, id: string): Trace[] {
  const own: Trace = {
    key: part + idKey(id),
    without: (record) => (getDeadLetterCount(record) === 0 ? undefined : FORGOTTEN),
  };
  const former: Trace = {
    key: part + formerKey(idKey(id)),
    without: (it) => (wasHandledFormerly(it) ? FORGOTTEN : undefined),
  };
  const place = parseRecordId(id);
  if (!place) return [own, former];
  const without = (mark: string | undefined): string | undefined => {
    const settled = readMark(mark);
    return settled[place.index]
      ? writeMark(settled.fill(0, place.index, place.index + 1))
      : undefined;
  };
  return [own, former, { key: part + markKey(place.pack), without }];
}

export async function isRecorded(task: StreamTask, part: string, id: string): Promise<boolean> {
  const traces = tracesOf(part, id);
  const records = await withJournal(task, (journal) =>
    journal.readIds(traces.map(({ key }) => key)),
  );
  return traces.some((it, at) => it.without(records[at]) !== undefined);
}

/** Tells whether there was a record to forget. */
export function forgetRecord(task: StreamTask, part: string, id: string): Promise<boolean> {
  const traces = tracesOf(part, id);
  // A commit that the end of a lease interrupts may still have been made.
  let wasRecorded = false;
  return withJournal(task, async (journal) => {
    for (;;) {
      const records = await journal.readIds(traces.map(({ key }) => key));
      const ids = traces.flatMap((trace, at) => {
        const value = trace.without(records[at]);
        return value === undefined ? [] : { key: trace.key, value, previous: records[at] };
      });
      if (ids.length === 0) return wasRecorded;
      wasRecorded = true;
      if (!(await journal.commit({ ids, writes: new Map() }))) return true;
    }
  });
}

async function withJournal<T>(
  task: StreamTask,
  work: (journal: Journal) => Promise<T>,
): Promise<T> {
  const { store, home: scope, health } = task.setup;
  const failure = (text: string): Error => new RmqStreamError('STORE_UNAVAILABLE', text);
  const late = (): Error =>
    failure(`The store of ${quote(scope)} did not answer in ${PATIENCE / 1000} s.`);
  const own = task.lease;
  try {
    if (own?.storage) return await within(PATIENCE, work(own.storage.journal), late);
  } catch (error) {
    // The lease was given up meanwhile, so this instance asks as any other would.
    if (!own?.ended.aborted) throw error;
  }
  if (!store?.sharing)
    throw failure(
      `This instance is not consuming ${quote(scope)}, and only the one that is can use its store.`,
    );
  const end = new AbortController();
  const borrow = async (): Promise<T> => {
    let lease: Lease | undefined;
    while (!(lease = await store.acquire(scope, SPARE_LANE))) {
      await sleep(20, end.signal);
      end.signal.throwIfAborted();
    }
    return Journal.open(lease, health, end)
      .then(work)
      .finally(() => lease.release(true));
  };
  return within(PATIENCE, borrow(), late).finally(() => end.abort(stopped()));
}
