import type { Observable } from 'rxjs';
import type { IsolationLevel } from '../core/store.js';

type Pattern = string | Record<string, unknown>;

export interface HandlerOptions {
  /** The name of the source to read. */
  source: string;
  /** The sink for return values. Without it they are ignored. */
  sink?: string;
  /** Routing keys or Nest patterns, with `*` and `#` as in a topic exchange. */
  match?: Pattern | Pattern[];
  retry?: {
    /** Counts the first. `Infinity` holds the line. Default: 3. */
    attempts?: number;
    /** Milliseconds before the second attempt, doubling after it. Default: 200. */
    delay?: number;
    /** Milliseconds. Default: 30,000. */
    maxDelay?: number;
    /** Milliseconds. After `attempts`, waits that hold nothing up. Each gives one more round of attempts. */
    delayed?: number[];
  };
  /** Milliseconds for each attempt, or `Infinity`. Default: 60,000. */
  timeout?: number;
  /** Messages, or batches, in progress at once. Default: 1, which keeps the source's order. */
  concurrency?: number;
  /** At most `max` calls start in any `duration` of milliseconds, retries included. */
  rateLimit?: { max: number; duration: number };
  /**
   * Runs each call of the handler in a transaction of its own, which is `ctx.tx`, and which also commits
   * the message's ID, state and outputs. `true` takes the database's default isolation level. Default: false.
   */
  transaction?: boolean | { isolationLevel?: IsolationLevel };
}

/** How stored values get from an earlier release of the app to this one. */
interface Versioning<Value> {
  /** Raise it when the form of the values changes. Default: 0. */
  version?: number;
  /** Turns a value of an earlier version into today's form, when its key is next read. */
  // eslint-disable-next-line @typescript-eslint/no-explicit-any -- only the user knows the old forms
  migrate?: (old: any, fromVersion: number) => NoInfer<Value>;
}

export interface KeyedOptions<Value, State> extends HandlerOptions {
  /** Messages of one key run one at a time, in order. */
  key?: (value: Value) => string | number | bigint;
  state?: Versioning<State> & {
    /** Handlers of any sources that give the same name share the state and its timers. `ctx.lookup` reads it. */
    name?: string;
    /** What `ctx.state.get()` gives for a key without state, or a function that makes it. */
    initial?: State | (() => State);
    /** Milliseconds after its last change at which a key's state is dropped. */
    ttl?: number;
  };
  /** The method of this class that gets `(timer, ctx)` when one of `ctx.timers` is due. */
  onTimer?: string;
}

export interface BatchOptions<Value, State> extends KeyedOptions<Value, State> {
  batch: {
    size: number;
    /** Milliseconds that the first message waits for the batch to fill. Default: 50. */
    maxWait?: number;
  };
}

export interface WindowOptions<Value, Aggregate> extends Omit<
  HandlerOptions,
  'concurrency' | 'transaction'
> {
  /** Each key has its own windows. Default: one key for all. */
  key?: (value: Value) => string | number | bigint;
  /** Window handlers of any sources that give the same name share their windows. */
  state?: { name: string };
  window: Versioning<Aggregate> & {
    /** Milliseconds. Alone it gives tumbling windows. */
    size?: number;
    /** Milliseconds between the starts of sliding windows. */
    slide?: number;
    /** Milliseconds of silence that end a session window. */
    gap?: number;
    /** Windows of calendar periods. A week starts on Monday. */
    calendar?: 'day' | 'week' | 'month';
    /** The IANA time zone of `calendar`. Default: UTC. */
    timeZone?: string;
    /** The event time: a Date, milliseconds since 1970, or ISO 8601 with a zone. Default: the time of processing. */
    time?: (value: Value) => Date | number | bigint | string;
    /** Milliseconds with an empty queue after which the clock moves the watermark. Default: never. */
    idle?: number;
    /** Milliseconds by which the watermark trails the newest event time. Needed with `time`. */
    grace?: number;
    /** Milliseconds by which an event time may be ahead of the clock. Default: one hour. */
    maxAhead?: number;
    initial: Aggregate | (() => Aggregate);
    add: (aggregate: Aggregate, value: Value) => Aggregate;
    /** Joins two sessions. Needed with `gap`. */
    merge?: (earlier: Aggregate, later: Aggregate) => Aggregate;
    /** The sink for late messages. Default: they become dead letters. */
    late?: string;
  };
}

type Maybe<Output> = Output | null | undefined | void;
type Eventually<T> = T | PromiseLike<T>;

/** What a handler may return. */
export type Outputs<Output> = Eventually<
  | Maybe<Output>
  | Generator<Maybe<Output>, unknown>
  | AsyncGenerator<Maybe<Output>, unknown>
  | Observable<Maybe<Output>>
>;

/** What a batch handler may return: for each item an output, nothing, or the error that fails it. */
export type BatchOutputs<Output> = Eventually<(Maybe<Output> | Error)[] | void>;
