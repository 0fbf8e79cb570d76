// The contract between the library and a checkpoint store. `storeConformance` tests it.

/** One dedup record to store. */
export interface IdWrite {
  readonly key: string;
  readonly value: string;
  /** What the writer read. A shared store rejects the commit if it holds something else. */
  readonly previous: string | undefined;
}

/** What one atomic write changes in a lane. */
export interface StoreChange {
  /** Milliseconds that the source has spent consuming. IDs are stamped with it. */
  readonly clock: number;
  /** At most one write for each key. */
  readonly ids: readonly IdWrite[];
  /** `undefined` deletes. */
  readonly writes: ReadonlyMap<string, Buffer | undefined>;
}

/** The argument of `Lease.commit`. */
export interface Commit extends StoreChange {
  /** Unique to this commit, and the same when it is tried again. */
  readonly token: string;
  /** Keys that committed transactions have written. If one is missing, the commit fails with `STORE_MISMATCH`. */
  readonly expectedKeys?: readonly string[];
  /** Rows from `OutboxTable.read` to delete as part of the commit. */
  readonly outboxRows?: OutboxRowSelection;
}

/** Rows of one topic, by `OutboxRow.id`. */
export interface OutboxRowSelection {
  readonly topic: string;
  readonly ids: readonly string[];
}

/** One message of `sendOnCommit`. */
export interface OutboxRow {
  /** Unique within its topic. */
  readonly id: string;
  readonly payload: Buffer;
}

/** A topic that has rows, or whose lane was released unfinished. */
export interface OutboxTopic {
  readonly topic: string;
  /** `undefined` if the topic has no row. */
  readonly oldestRow: { readonly id: string; readonly ageMs: number } | undefined;
}

/** Messages that the app writes in its own transactions. A topic stands for one destination. */
export interface OutboxTable {
  /** Adds a row in `transaction`. Rejects with `INVALID_USE` unless that is an open transaction. */
  add(transaction: unknown, topic: string, payload: Buffer): Promise<void>;
  /** It is called every second, so its cost must not depend on the number of rows. */
  listTopics(): Promise<OutboxTopic[]>;
  /** Returns the number of committed rows. */
  count(topic: string): Promise<number>;
  /** Returns a page of the oldest committed rows, in the order of `add`. `Commit.outboxRows` deletes them. */
  read(topic: string): Promise<OutboxRow[]>;
}

/** A topic of the outbox is also the queue name under which its relay keeps its checkpoints. */
export const TOPIC_PREFIX = '\u0001outbox ';

/** A commit has left the store unchanged, since these IDs do not have their `previous` value. */
export interface Rejection {
  readonly kind: 'ids';
  readonly keys: readonly string[];
}

export const ISOLATION_LEVELS = ['read committed', 'repeatable read', 'serializable'] as const;

/** The isolation level of a transaction, as PostgreSQL names it. */
export type IsolationLevel = (typeof ISOLATION_LEVELS)[number];

/** The argument of `Lease.begin`. */
export interface TransactionOptions {
  /** The handler's `timeout`, in milliseconds. It may be `Infinity`. */
  readonly timeout: number;
  /** Default: that of the database. */
  readonly isolationLevel?: IsolationLevel | undefined;
}

/** Why a transaction cannot commit. */
export interface TransactionFailure {
  readonly kind: 'transaction';
  /**
   * `handler` counts as a failed attempt. After a `conflict` (a deadlock or a serialization failure),
   * and once the `store` works again, the handler is called again under the same attempt number.
   */
  readonly cause: 'handler' | 'conflict' | 'store';
  readonly error: unknown;
}

/** What the library writes in the transaction of a handler call. */
export interface TransactionCommit extends StoreChange {
  /** A key of `writes` that no other commit of this lease writes, so its presence proves this one. */
  readonly recordKey: string;
}

/** The open transaction of one handler call. */
export interface StoreTransaction {
  /**
   * Calls `work` with the app's database client, once. After `work` has settled, that client and
   * all handles derived from it must refuse statements. Never rejects.
   */
  run(work: (client: unknown) => Promise<void>): Promise<TransactionFailure | undefined>;
  /**
   * Applies `commit` and the writes of `run`, durably, or none of them, and ends the transaction.
   * It must not wait for other transactions that write other keys. It rejects with `STORE_FENCED`
   * if the lease has ended, and otherwise if the result is unknown. It is then called again to find that out.
   */
  commit(commit: TransactionCommit): Promise<Rejection | TransactionFailure | undefined>;
  /** Does nothing once the transaction has ended. Never rejects. */
  rollBack(): Promise<void>;
}

/** The part of the `TransactionHost` of `@nestjs-cls/transactional` that a store needs for `checkHost`. */
export interface TransactionHost {
  readonly tx: unknown;
  withTransaction(propagation: string, options: object, work: () => Promise<void>): Promise<void>;
}

/** A key of a lane, and its value. */
export type Entry = readonly [key: string, value: Buffer];

/**
 * Sole ownership of one lane of a queue. IDs belong to the queue, and other keys to the lane.
 * Any call may fail and be tried again, unless its error has the code `STORE_FENCED`, or
 * `STORE_MISMATCH` for a store that has gone back in time.
 * `commit` and `prune` are never called while one of them is running. Transactions run beside them.
 */
export interface Lease {
  /** The highest clock committed for the queue, as far as this lease has seen. */
  readonly clock: number;
  /** Aborts when another owner has taken the lane. */
  readonly lost: AbortSignal;
  /** Returns the value of each ID, or `undefined`, in the order of `keys`. */
  readIds(keys: string[]): Promise<(string | undefined)[]>;
  /** Returns up to `limit` IDs with `after < key`, in the order of their UTF-8 bytes. */
  scanIds(after: string, limit: number): Promise<(readonly [key: string, value: string])[]>;
  /** Returns the value of each key of the lane, or `undefined`, in the order of `keys`. */
  read(keys: string[]): Promise<(Buffer | undefined)[]>;
  /** Entries with `after < key < before`, in the order of their UTF-8 bytes. */
  scan(after: string, before: string, limit: number): Promise<Entry[]>;
  /** Opens the transaction of one handler call. Required if the store is `transactional`. Several may be open at once. */
  begin?(options: TransactionOptions): Promise<StoreTransaction>;
  /** Applies all of the commit, durably, or none of it. */
  commit(commit: Commit): Promise<Rejection | undefined>;
  /** Removes some IDs stamped before `clock`. Returns true if more may be left. */
  prune(clock: number): Promise<boolean>;
  /** `finished` says that the lane has nothing left to deliver. Never rejects. */
  release(finished: boolean): Promise<void>;
}

/** The result of `Sharing.permit`. */
export interface Permits {
  readonly granted: number;
  /** If none is granted: when the next will be free. */
  readonly waitMs: number;
}

/** What a store offers when several replicas can use it at once. */
export interface Sharing {
  /** Lanes whose owner died, or left with work undone. */
  orphanedLanes(queue: string): Promise<number[]>;
  /** Records that `member` is alive, and returns its rank among the live members of the group. */
  attend(group: string, member: string): Promise<{ rank: number; size: number }>;
  /** Removes `member` from the group. */
  leave(group: string, member: string): Promise<void>;
  /** Grants up to `count` permits that last for `ms`, as far as that leaves at most `max` of this name alive. */
  permit?(name: string, max: number, count: number, ms: number): Promise<Permits>;
}

/** Where IDs, state and undelivered outputs are stored. */
export interface CheckpointStore {
  /** Where the data is, for messages. */
  readonly location: string;
  /** The flags that point the `rmq-stream` CLI at this store, for advice in errors. */
  readonly cliFlags?: string;
  /** Whether its leases have `begin`, which `transaction` and `ctx.onCommit` need. */
  readonly transactional: boolean;
  /** Absent if only one process can use the store. */
  readonly sharing?: Sharing;
  /** Absent if the store does not support `sendOnCommit`. */
  readonly outbox?: OutboxTable;
  /** Resolves with `undefined` while another owner holds the lane. */
  acquire(queue: string, lane: number): Promise<Lease | undefined>;
  /** Throws unless the host's services use the same client as `Lease.begin`. */
  checkHost?(host: TransactionHost): Promise<void>;
  /** Returns the cause of a stall that no call reports as an error. The health check shows it. */
  getStallReason?(): string | undefined;
  /** The lanes that the store holds for a queue. */
  lanes(queue: string): Promise<number[]>;
  /** Reads a committed value of lane 0 without owning it. */
  peek(queue: string, key: string): Promise<Buffer | undefined>;
  /** The same for several keys, in one read. */
  peekMany?(queue: string, keys: string[]): Promise<(Buffer | undefined)[]>;
  /** Deletes all that is stored for a queue. Fails while a lane is owned. */
  erase(queue: string): Promise<void>;
  /** Releases what the store has opened. */
  close(): Promise<void>;
}
