/* eslint-disable @typescript-eslint/no-explicit-any -- a client's own signatures are wider than these */
import type { Database, Row } from '../database.js';
import { ignoreClientErrors, type PgPool } from './pg.js';

interface KyselySession {
  readonly isTransaction: boolean;
  executeQuery(query: any): Promise<{ rows: any[] }>;
}

interface TransactionBuilder {
  setIsolationLevel(level: any): TransactionBuilder;
  execute(work: (trx: any) => Promise<any>): Promise<any>;
}

interface Kysely extends KyselySession {
  transaction(): TransactionBuilder;
}

interface ConnectionProvider {
  provideConnection<Result>(consumer: (connection: unknown) => Promise<Result>): Promise<Result>;
}

/** Each query builder of a transaction gets its connection from the executor. */
interface TransactionInternals extends KyselySession {
  readonly introspection: unknown;
  getExecutor(): ConnectionProvider & {
    withConnectionProvider(provider: ConnectionProvider): object;
  };
}

type TransactionClass = new (props: object) => KyselySession;

/**
 * The adapter for a `Kysely`. A transaction is its `Transaction`. Kysely does not expose its pool, so pass that too.
 * @example new PostgresStore({ database: fromKysely(db, pool) })
 */
export function fromKysely(db: Kysely, pool?: PgPool): Database<KyselySession> {
  const library = import('kysely');
  if (pool) {
    ignoreClientErrors(pool);
  }
  return {
    poolSize: pool?.options?.max,
    transaction(work, { isolationLevel } = {}) {
      const builder = db.transaction();
      return (isolationLevel ? builder.setIsolationLevel(isolationLevel) : builder).execute(work);
    },
    // Plugins would rename the store's columns, so its statements name none with more than one word.
    async query(trx, text, values) {
      const { CompiledQuery } = await library;
      return (await (trx ?? db).executeQuery(CompiledQuery.raw(text, [...values]))).rows as Row[];
    },
    isOpen: (trx) => trx.isTransaction === true,
    intercept(trx, interceptor) {
      const internals = trx as TransactionInternals;
      const executor = internals.getExecutor();
      const provider: ConnectionProvider = {
        provideConnection: (consumer) =>
          executor.provideConnection(async (connection) => interceptor(() => consumer(connection))),
      };
      const intercepted = new (trx.constructor as TransactionClass)({
        config: {},
        driver: {},
        dialect: { createIntrospector: () => internals.introspection },
        executor: executor.withConnectionProvider(provider),
      });
      return { intercepted, direct: trx };
    },
  };
}
