import type { Receipt } from '../checkpoint/outcome.js';
import type { WholePack } from '../codecs/packs.js';
import type { IncomingMessage } from '../core/message.js';
import type { ReplayMark } from '../dead-letters/letter.js';
import type { Failure } from './failure.js';
import type { Wait } from './waiting-message.js';

/** A record that may have killed the process. It runs alone, so that a crash is blamed on it. */
export interface Suspect {
  /** How many processes have died while it ran. It is known once `enter` has resolved. */
  readonly crashes: number;
  /** Resolves when nothing else is running in the process, and the broker knows what is. */
  enter(signal: AbortSignal): Promise<void>;
  /** Lets other work go on, after `ms` at the latest. */
  leave(ms?: number): void;
}

/** What an input gives: one message, one record of a pack, or a key that has something due. */
export interface InputRecord {
  /** Which of the task's sources it belongs to. */
  readonly member: number;
  readonly message: IncomingMessage;
  readonly receipt: Receipt | undefined;
  /** Set in place of a message. `null` only carries the watermark into a checkpoint. */
  readonly dueKey?: string | null;
  /** With `dueKey`: the messages that were queued by this time have all come before this record. */
  readonly dueBy?: number;
  /** Its message's place in a stream. */
  readonly offset?: number | undefined;
  /** The pack or batch that it came in, and its place there. */
  readonly batch?: RecordBatch | undefined;
  readonly index?: number;
  readonly replay?: ReplayMark;
  readonly wait?: Wait;
  /** Why the delivery could not be opened. */
  readonly failure?: Failure;
  /** Whether it has been delivered before, and has waited for a batch long enough. */
  readonly isReturned?: boolean;

  readonly suspect?: Suspect;
}

/** The records of one message. Each is made only when it is about to run. */
export interface RecordBatch {
  readonly member: number;
  readonly size: number;
  readonly pack: WholePack | undefined;
  readonly at: (index: number) => InputRecord;
}

export type Arrival = InputRecord | RecordBatch;

export function isBatch(arrival: Arrival): arrival is RecordBatch {
  return 'size' in arrival;
}

export function recordsOf(arrival: Arrival): InputRecord[] {
  return isBatch(arrival)
    ? Array.from({ length: arrival.size }, (_, index) => arrival.at(index))
    : [arrival];
}

const NO_MESSAGE: IncomingMessage = {
  body: Buffer.alloc(0),
  properties: Object.freeze({}),
  envelope: { exchange: '', routingKey: '', redelivered: false },
};

export function dueRecord(dueKey: string | null, dueBy: number, member: number): InputRecord {
  return { member, message: NO_MESSAGE, receipt: undefined, dueKey, dueBy };
}
