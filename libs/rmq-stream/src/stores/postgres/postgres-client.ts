import { misuse } from '../../core/errors.js';
import type { Rejection, TransactionOptions } from '../../core/store.js';
import { atMost, limiter } from '../../core/waiting.js';
import type { Database, Parameter } from './database.js';
import { isConflict, toStoreError } from './errors.js';
import { HandlerTransaction } from './handler-transaction.js';
import { migrate } from './migrations.js';
import { OpenTransaction } from './open-transaction.js';
import { buildBeginSql, inTime, type Query } from './sql.js';
import { TransactionSlots } from './transaction-slots.js';

/** The store's own transactions do not depend on the database's default. */
const OWN_SETTINGS = { isolationLevel: 'read committed' } as const;
const MAX_CONFLICT_RETRIES = 10;

/** A single statement runs at the database's default isolation level, at which it may have to be repeated. */
async function retryOnConflict<T>(execute: () => Promise<T>): Promise<T> {
  for (let retryCount = 0; ; retryCount++) {
    try {
      return await execute();
    } catch (error) {
      if (!isConflict(error) || retryCount === MAX_CONFLICT_RETRIES) {
        throw error;
      }
    }
  }
}

/**
 * The store's way to the database. Nothing here outlives a transaction (no prepared statement,
 * session setting or session lock), so it works behind a transaction-mode pooler.
 */
export class PostgresClient {
  readonly transactionSlots: TransactionSlots;
  #reserved: Promise<OpenTransaction> | undefined;
  #migrated: Promise<void> | undefined;
  readonly #inTurn = limiter(1);
  readonly #database: Database;

  /** `schema` is quoted, for use in SQL. */
  constructor(
    database: Database,
    readonly schema: string,
    private readonly migrates: boolean,
  ) {
    this.#database = database;
    this.transactionSlots = new TransactionSlots(database);
  }

  get database(): Database {
    return this.#database;
  }

  ready(): Promise<void> {
    return (this.#migrated ??= this.#transaction((query) =>
      migrate(query, this.schema, this.migrates),
    ).catch((error: unknown) => {
      this.#migrated = undefined;
      throw toStoreError(error);
    }));
  }

  readonly query: Query = <R>(text: string, ...values: Parameter[]) =>
    this.#guarded(() =>
      retryOnConflict(() => inTime(this.#database.query(undefined, text, values)) as Promise<R[]>),
    );

  /** For what must not wait until the user's work gives a connection back. */
  readonly urgentQuery: Query = <R>(text: string, ...values: Parameter[]) =>
    this.#reserved
      ? this.#guarded(() =>
          this.#onReserved((query) => retryOnConflict(() => query<R>(text, ...values))),
        )
      : this.query<R>(text, ...values);

  /** Waits until the pool has capacity for it. */
  async beginHandlerTransaction(options: TransactionOptions): Promise<HandlerTransaction> {
    if (this.#database.poolSize === 1) {
      throw misuse('Transactions for handlers need a pool of at least two connections');
    }
    const releaseSlot = await this.transactionSlots.acquire();
    try {
      await this.reserve();
      return await HandlerTransaction.begin(this.#database, this.schema, options, releaseSlot);
    } catch (error) {
      releaseSlot();
      throw toStoreError(error);
    }
  }

  /** Commits if `work` resolves. It may wait for locks, since it does not use the reserved connection. */
  pooledTransaction<T>(work: (query: Query) => Promise<T>): Promise<T> {
    return this.#guarded(() => this.#transaction(work));
  }

  /** Commits if `work` resolves. It does not wait for the connections of handlers' transactions. */
  transaction<T>(work: (query: Query) => Promise<T>): Promise<T> {
    if (this.transactionSlots.activeCount === 0) return this.pooledTransaction(work);
    return this.#guarded(() =>
      this.#onReserved(async (query) => {
        await query(buildBeginSql(OWN_SETTINGS.isolationLevel));
        try {
          const result = await work(query);
          await query('COMMIT');
          return result;
        } catch (error) {
          await query('ROLLBACK');
          if (error instanceof Refused) return error as T;
          throw error;
        }
      }).then((result) => (result instanceof Refused ? Promise.reject(result) : result)),
    );
  }

  /** Takes a connection out of the pool. A transaction is the one way to hold one that all clients have, and it is committed at once. */
  reserve(): Promise<OpenTransaction> {
    const reserving = (this.#reserved ??= OpenTransaction.begin(this.#database, OWN_SETTINGS).then(
      async (held) => {
        await held
          .query('COMMIT')
          .catch((error: unknown) => held.rollBack().then(() => Promise.reject(error as Error)));
        return held;
      },
    ));
    reserving.catch(() => this.#reserved === reserving && (this.#reserved = undefined));
    return reserving;
  }

  async unreserve(): Promise<void> {
    const reserved = this.#reserved;
    this.#reserved = undefined;
    await atMost(
      1500,
      this.#inTurn(async () => (await reserved)?.rollBack()),
    );
  }

  #onReserved<T>(work: (query: Query) => Promise<T>): Promise<T> {
    const reserved = this.reserve();
    return this.#inTurn(async () => {
      const held = await reserved;
      return work(held.query).catch((error: unknown) => {
        if (this.#reserved === reserved) this.#reserved = undefined;
        void held.rollBack();
        throw error;
      });
    });
  }

  async #transaction<T>(work: (query: Query) => Promise<T>): Promise<T> {
    const held = await OpenTransaction.begin(this.#database, OWN_SETTINGS);
    try {
      const result = await work(held.query);
      await held.commit();
      return result;
    } finally {
      await held.rollBack();
    }
  }

  async #guarded<T>(work: () => Promise<T>): Promise<T> {
    await this.ready();
    return work().catch((error: unknown) =>
      Promise.reject(error instanceof Refused ? error : toStoreError(error)),
    );
  }
}

/** Rolls a checkpoint's transaction back with a verdict. Nothing means that an earlier try went through. */
export class Refused extends Error {
  constructor(readonly rejection: Rejection | undefined) {
    super('The checkpoint was not written');
  }
}
