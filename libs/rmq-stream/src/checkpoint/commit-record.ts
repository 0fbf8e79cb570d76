// A handler's transaction stores its outputs and position updates in a commit record. The next checkpoint
// moves them to the outbox and the positions, and deletes the record. After a crash, the lane's next owner does.
import { deserialize, serialize } from '../core/serial.js';
import type { Journal } from './journal.js';
import {
  decodeEntry,
  encodeEntry,
  type Outbox,
  type OutboxEntry,
  type SerializedEntry,
} from './outbox.js';
import { applyPositionUpdate, type PositionUpdate } from './position-update.js';

const RECOVERY_PAGE_SIZE = 32;

type SerializedRecord = [entries: SerializedEntry[], updates: readonly PositionUpdate[]];

export function encodeCommitRecord(
  entries: readonly OutboxEntry[],
  updates: readonly PositionUpdate[],
): Buffer {
  const record: SerializedRecord = [entries.map((entry) => encodeEntry(entry)), updates];
  return serialize(record);
}

/** Call before the outbox or a position is read. */
export async function recoverCommitRecords(journal: Journal, outbox: Outbox): Promise<void> {
  for await (const page of journal.pages('commit', RECOVERY_PAGE_SIZE)) {
    const writes = new Map<string, Buffer | undefined>();
    for (const [recordKey, bytes] of page) {
      const [entries, updates] = deserialize<SerializedRecord>(bytes);
      outbox.add(
        entries.map((entry) => decodeEntry(entry, 0)),
        writes,
      );
      for (const update of updates) {
        const stored = writes.get(update.key) ?? (await journal.read([update.key]))[0];
        writes.set(update.key, applyPositionUpdate(stored, update));
      }
      writes.set(recordKey, undefined);
    }
    await journal.commit({ ids: [], writes });
  }
}
