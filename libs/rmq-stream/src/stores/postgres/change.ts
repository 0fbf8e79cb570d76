// The arguments and the result of the SQL function `write_change`.
import type { Rejection, StoreChange } from '../../core/store.js';
import type { Parameter } from './database.js';
import { encodeSlices } from './sql.js';

/** The SQL for the parameters `$1` to `$6`, which `encodeChange` returns. */
export const CHANGE_ARGUMENTS =
  '$1::bytea, $2::text::int[], $3::int, $4::int, $5::int, $6::text::jsonb';

export function encodeChange({ ids, writes }: StoreChange): Parameter[] {
  const puts: (string | Buffer)[] = [];
  const deletedKeys: string[] = [];
  for (const [key, value] of writes) {
    if (value) {
      puts.push(key, value);
    } else {
      deletedKeys.push(key);
    }
  }
  const previousIds: Record<string, string> = {};
  const slices = puts.concat(deletedKeys);
  for (const { key, value, previous } of ids) {
    slices.push(key, value);
    if (previous !== undefined) {
      previousIds[Buffer.from(key).toString('hex')] = previous;
    }
  }
  const counts = [puts.length / 2, deletedKeys.length, ids.length];
  return [...encodeSlices(slices), ...counts, JSON.stringify(previousIds)];
}

/** `writtenKeys` is the function's result. Returns `undefined` if all IDs of `change` were written. */
export function decodeRejection(
  change: StoreChange,
  writtenKeys: string | null,
): Rejection | undefined {
  if (writtenKeys === null) {
    return undefined;
  }
  const written = new Set(writtenKeys.split(' ').map((hex) => Buffer.from(hex, 'hex').toString()));
  return { kind: 'ids', keys: change.ids.map(({ key }) => key).filter((key) => !written.has(key)) };
}
