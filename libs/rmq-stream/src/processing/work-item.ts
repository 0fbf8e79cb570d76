import type { Decoded, Decoder } from '../codecs/codecs.js';
import type { AddressedOutput } from '../core/message.js';
import type { Claim } from '../state/dedup.js';
import type { StateEntry } from '../state/state-cache.js';
import type { Sealed } from '../state/transaction.js';
import type { Context } from './context.js';
import type { Failure } from './failure.js';
import type { Handler } from './plan.js';
import type { InputRecord } from './record.js';

export const NOTHING: readonly never[] = [];

/** What admission has found out about a record. */
export interface Admitted {
  handler?: Handler;
  decoded?: Decoded;
  key?: string;
  id?: string;
  digest?: string;
  claim?: Claim;
  state?: StateEntry;
  /** Set if the handler is not to run. */
  verdict?: Failure | 'skip' | 'end';
}

/** A record with all that is needed to run it. */
export class WorkItem {
  readonly handler: Handler | undefined;
  readonly key: string | undefined;
  readonly id: string | undefined;
  readonly digest: string | undefined;
  readonly claim: Claim | undefined;
  readonly state: StateEntry | undefined;
  readonly verdict: Admitted['verdict'];
  /** Set if its batch has outputs of `send()`, which are valid only if all its messages commit together. */
  sharesOutputs = false;
  /** How many of its transactions a deadlock or a serialization failure has rolled back. */
  conflictCount = 0;
  private decoded: Decoded | undefined;

  constructor(
    readonly record: InputRecord,
    readonly arrivedAt: number,
    found: Admitted,
  ) {
    this.handler = found.handler;
    this.key = found.key;
    this.id = found.id;
    this.digest = found.digest;
    this.claim = found.claim;
    this.state = found.state;
    this.verdict = found.verdict;
    // An inflated value may be huge, and a whole prefetch of them would be held.
    this.decoded = record.message.properties.contentEncoding ? undefined : found.decoded;
  }

  /** Whether it looks at a key whose timer, window or TTL may be due. */
  get isDue(): boolean {
    return this.record.dueKey !== undefined;
  }

  /** Whether it is about a timer or a window: one that is due, or the replay of one that failed. */
  get fires(): boolean {
    return this.isDue || this.record.replay?.kind === 'firing';
  }

  /** Each call gives a value of its own, since an attempt may change it. */
  value(decode: Decoder): unknown {
    const { value } = this.decoded ?? decode(this.record.message);
    this.decoded = undefined;
    return value;
  }
}

/** A function that was passed to `ctx.onCommit`. */
export type CommitCallback = (transaction: never) => unknown;

/** The result of calling a handler once. It has changed nothing yet. */
export interface Attempt {
  /** Counts from 1. It is 0 for an item that was refused before its handler ran. */
  readonly number: number;
  readonly failure: Failure | undefined;
  readonly outputs: readonly AddressedOutput[];
  readonly callbacks: readonly CommitCallback[];
  readonly sealed: Sealed | undefined;
  /** Set if there are `callbacks`, which may add outputs to it with `send()`. */
  readonly context?: Context;
}

export function failedAttempt(number: number, failure: Failure): Attempt {
  return { number, failure, outputs: NOTHING, callbacks: NOTHING, sealed: undefined };
}

/** How a task's work comes to an end. Each signal implies those before it. */
export interface Halts {
  /** Start nothing new. */
  readonly draining: AbortSignal;
  /** Give up on what has failed, so that it returns to its queue. */
  readonly stopping: AbortSignal;
  /** Give up on what is running. */
  readonly abandoned: AbortSignal;
}
