import type { Receipt } from '../checkpoint/outcome.js';
import { openRecords, type Unpacked } from '../codecs/packs.js';
import type { Delivery } from '../core/broker.js';
import type { IncomingMessage } from '../core/message.js';
import { HEADERS } from '../core/names.js';
import { readReplay, type ReplayMark } from '../dead-letters/letter.js';
import { type Failure, refusal } from '../processing/failure.js';
import type { Arrival, InputRecord, RecordBatch } from '../processing/record.js';
import { decodeWaiting, type Wait } from '../processing/waiting-message.js';
import { unwrap } from './wrapping.js';

export type Emit = (records: Arrival) => void;

/** Where a task's records come from: a queue, a stream, or its own timers. */
export interface Input {
  /** Whether it holds no record that it has yet to emit. */
  readonly isIdle: boolean;
  /** Emits records until the task drains. It returns earlier if the task should start over. */
  run(emit: Emit): Promise<void>;
  tick(elapsed: number): void;
  /** Gives back what is not acknowledged. */
  close(): Promise<void>;
}

/** An input that the broker feeds. */
export interface MessageInput extends Input {
  /** Resolves once it is known to be readable. */
  readonly started: Promise<void>;
  /** Whether it reads the source itself, with nothing set aside that would have to come first. */
  readonly isFlowing: boolean;
  /** Deliveries that are not acknowledged. */
  readonly inFlight: number;
  /** How many deliveries it has emitted. */
  readonly emitted: number;
  /** Resolves once all that it has emitted up to now is acknowledged. */
  acknowledgedSoFar(signal: AbortSignal): Promise<void>;
  /** At least as many deliveries as are waiting now, here or in the broker. */
  backlog(): Promise<number>;
}

/** What a message holds. */
export interface Opened {
  readonly message: IncomingMessage;
  /** Set if it is a pack or a batch. */
  readonly records?: Unpacked | undefined;
  readonly replay?: ReplayMark | undefined;
  readonly wait?: Wait;
  /** Set if it cannot be opened, and is to become a dead letter. */
  readonly failure?: Failure;
}

export function openMessage(whole: IncomingMessage, queue: string): Opened {
  let replayed: ReturnType<typeof readReplay>;
  try {
    if (whole.properties.headers?.[HEADERS.moved] !== undefined)
      whole = unwrap(whole, queue).message;
    if (whole.properties.headers?.[HEADERS.waiting] === true) return decodeWaiting(whole.body);
    replayed = readReplay(whole, queue);
    if (replayed?.mark.kind === 'output')
      throw new Error(
        'This letter holds an output, not an input. Replay it, which sends it on to its sink.',
      );
    const message = replayed?.message ?? whole;
    return { message, records: openRecords(message), replay: replayed?.mark };
  } catch (error) {
    return {
      message: replayed?.message ?? whole,
      replay: replayed?.mark,
      failure: refusal('undecodable', error),
    };
  }
}

/** `offset` is the message's place in a stream. */
export function arrivalOf(
  { message, records, replay, wait, failure }: Opened,
  member: number,
  receipt: Receipt,
  isReturned: boolean,
  offset?: number,
): Arrival {
  const recordOf = (
    message: IncomingMessage,
    batch: RecordBatch | undefined,
    index: number,
  ): InputRecord => ({
    member,
    message,
    receipt,
    replay,
    wait,
    failure,
    isReturned,
    offset,
    batch,
    index,
  });
  if (!records) return recordOf(message, undefined, 0);
  const { size, pack } = records;
  const batch: RecordBatch = {
    member,
    size,
    pack,
    at: (index) => recordOf(records.at(index), batch, index),
  };
  return batch;
}

export function messageOf({ content, properties, fields }: Delivery): IncomingMessage {
  return { body: content, properties, envelope: fields };
}
