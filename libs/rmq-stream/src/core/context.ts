import type { Envelope, MessageProperties } from './message.js';

/** The state of the current key. Changes commit with the message, or not at all. */
export interface KeyedState<State> {
  /** The stored value, or `state.initial` if there is none. */
  get(): State;
  set(value: State): void;
  clear(): void;
}

/** The timers of the current key. Changes commit with the message, or not at all. */
export interface Timers {
  /** Sets or moves the timer of this name. A number is milliseconds since 1970, and a string ISO 8601 with a zone. */
  set(name: string, at: Date | number | string): void;
  cancel(name: string): void;
}

/** What the `onTimer` method gets. */
export interface FiredTimer {
  readonly key: string;
  readonly name: string;
  readonly at: number;
}

/** What a window handler gets. It covers `start <= time < end`, in milliseconds since 1970. */
export interface ClosedWindow<Aggregate> {
  readonly key: string;
  readonly start: number;
  readonly end: number;
  readonly value: Aggregate;
}

/** `Sinks` maps sink names to the types that `emit` accepts for them. `Tx` is the transaction type of the store's client. */
export interface StreamContext<
  State = unknown,
  Sinks = Record<string, unknown>,
  Tx = SqlTransaction,
> {
  /** The name of the source. */
  readonly source: string;
  /** The ID that dedup uses, if the message has one. */
  readonly id: string | undefined;
  /** What the handler's `key` gave for this message. */
  readonly key: string | undefined;
  /** The bytes as they arrived. */
  readonly body: Buffer;
  readonly properties: MessageProperties;
  readonly envelope: Envelope;
  /** Counts from 1. */
  readonly attempt: number;
  /** Aborts when the attempt times out or is abandoned. */
  readonly signal: AbortSignal;
  readonly state: KeyedState<State>;
  readonly timers: Timers;
  /** With `transaction: true`: the transaction that commits this message. */
  readonly tx: Tx;
  /** Milliseconds since 1970, on the clock that timers use. */
  now(): number;
  /**
   * A key's committed value in a named state, or nothing if it has none. After a start, it first waits
   * until that state has caught up with its backlog, unless `wait` is false.
   */
  lookup<Value = unknown>(
    name: string,
    key: string | number | bigint,
    options?: { wait?: boolean },
  ): Promise<Value | undefined>;
  /** Adds an output. It is published only if the attempt succeeds. */
  emit<Name extends keyof Sinks & string>(
    sink: Name,
    value: Sinks[Name],
    properties?: MessageProperties,
  ): void;
  /** Runs `write` after the handler has returned, in a transaction that also commits this call's messages. */
  onCommit<Transaction = Tx>(write: (transaction: Transaction) => unknown): void;
}

/** The context of a handler with `transaction: true`, such as `TransactionContext<EntityManager>`. */
export type TransactionContext<
  Tx,
  State = unknown,
  Sinks = Record<string, unknown>,
> = StreamContext<State, Sinks, Tx>;

/** The part of a `pg` client that most writes need. Annotate `PoolClient` for all of it. */
export interface SqlTransaction {
  query(
    text: string,
    values?: unknown[],
  ): Promise<{ rows: Record<string, unknown>[]; rowCount: number | null }>;
}
