import type { IsolationLevel } from '../../core/store.js';

/** A row of a result, by column name. */
export type Row = Record<string, unknown>;

/** A value for a `$1`-style parameter. */
export type Parameter = string | number | Buffer;

/** How `Database.transaction` begins. */
export interface TransactionSettings {
  /** If it is `undefined`, the database's default applies. */
  readonly isolationLevel?: IsolationLevel | undefined;
  /** A statement without parameters to send with `BEGIN`. It is given only if `runsSetupSql` is true. */
  readonly setupSql?: string | undefined;
}

/** Calls `execute`, which sends one statement, and returns its result. Throws instead once the handler call has ended. */
export type StatementInterceptor = <Result>(execute: () => Result) => Result;

/** Two handles on one transaction. */
export interface InterceptedTransaction<Transaction> {
  /** For the handler. Its statements, and those of each handle derived from it, pass the interceptor. */
  readonly intercepted: Transaction;
  /** For the store, which only passes it to `Database.query`. */
  readonly direct: Transaction;
}

/** The app's database client, as the store needs it. `Transaction` is the client's own type for one. */
export interface Database<Transaction = unknown> {
  /** Runs `work` in a transaction with no time limit. Commits if it resolves, and rolls back if it rejects. */
  transaction(
    work: (transaction: Transaction) => Promise<void>,
    settings?: TransactionSettings,
  ): Promise<unknown>;
  /** Runs one statement with `$1`-style parameters, in the transaction or else by itself. */
  query(
    transaction: Transaction | undefined,
    text: string,
    values: readonly Parameter[],
  ): Promise<readonly Row[]>;
  /** The maximum number of connections, if that is known. Handlers' transactions then leave two of them free. */
  readonly poolSize?: number | undefined;
  /** Whether `transaction` runs `settings.setupSql`, which saves a round trip. */
  readonly runsSetupSql?: boolean;
  /** Returns false, without a round trip, if the value is a pool, a root client or a transaction that has ended. */
  isOpen?(transaction: Transaction): boolean;
  /** Needed if a handle that is derived from a transaction, such as a repository, still works after a rollback. */
  intercept?(
    transaction: Transaction,
    interceptor: StatementInterceptor,
  ): InterceptedTransaction<Transaction>;
  /** For a client with a unit of work: sends the changes that are pending when the handler returns. */
  flush?(transaction: Transaction): Promise<void>;
}
