import type { AddressedOutput } from '../core/message.js';
import type { IdChange } from '../state/dedup.js';
import type { PositionUpdate } from './position-update.js';

export type Write = readonly [key: string, value: Buffer | undefined];

/** Stands for a record until it may be acknowledged. */
export interface Receipt {
  /** `onAcknowledged` is called once the broker has the acknowledgement, if it ever does. */
  settle(onAcknowledged?: () => void, records?: number): void;
}

/** All that one message, timer or window adds to a checkpoint. */
export interface Outcome {
  /** `skipped` had nothing to do, as an end marker has. */
  readonly kind: 'done' | 'duplicate' | 'dead' | 'deferred' | 'skipped';
  /** Which of the task's sources it belongs to. */
  readonly member: number;
  /** How many records it stands for. */
  readonly count: number;
  readonly idChange: IdChange | undefined;
  /** For a dead letter's delivery: the ID to record once that is acknowledged. */
  readonly acknowledgementKey: string | undefined;
  readonly outputs: readonly AddressedOutput[];
  /** Whether it has outputs in common with other outcomes of its checkpoint, and so cannot be rejected alone. */
  readonly sharesOutputs?: boolean;
  readonly writes: readonly Write[];
  /** Set once a handler's transaction has committed its ID and writes, and its outputs under this key. */
  recordKey?: string | undefined;
  readonly receipt: Receipt | undefined;
  /** Takes over the outcome that comes next, if that only continues this one. */
  absorb(next: this): boolean;
  /** How many outputs it has, whether or not they are packed by now. */
  readonly published: number;
}

/** Something whose position is part of each checkpoint, such as a stream's offset. */
export interface Position<O extends Outcome> {
  /** The writes that move the position past these outcomes. The store may still refuse them. */
  writesAfter(outcomes: readonly O[]): Write[];
  /** What a transaction that commits these outcomes must store, in case the process dies before their checkpoint. */
  listUpdates?(outcomes: readonly O[]): PositionUpdate[];
  committed(outcomes: readonly O[]): void;
}
