import { deserialize, serialize } from '../core/serial.js';

/**
 * A change to a position that all of a lane's messages share. Transactions commit side by side, so
 * each stores its updates in its commit record, in a form that can be applied in any order.
 */
export type PositionUpdate =
  | { readonly kind: 'max' | 'add'; readonly key: string; readonly value: number }
  | {
      readonly kind: 'offset';
      readonly key: string;
      readonly offset: number;
      readonly index: number;
    };

/** Returns the value of `update.key`, given its `stored` one. */
export function applyPositionUpdate(stored: Buffer | undefined, update: PositionUpdate): Buffer {
  if (update.kind === 'offset') {
    const saved = deserialize<{ beyond: Map<number, number[]> }>(stored!);
    saved.beyond.set(update.offset, [...(saved.beyond.get(update.offset) ?? []), update.index]);
    return serialize(saved);
  }
  const previous = stored && deserialize<number>(stored);
  if (update.kind === 'add') {
    return serialize((previous ?? 0) + update.value);
  }
  return serialize(Math.max(previous ?? -Infinity, update.value));
}
