/* eslint-disable @typescript-eslint/no-explicit-any -- a client's own signatures are wider than these */
import type { Database, Row } from '../database.js';
import { createUnsupportedClientError } from '../errors.js';
import { ignoreClientErrors, isInTransaction, isPgPool, type PgClient } from './pg.js';

interface DrizzleSession {
  execute(query: any): PromiseLike<any>;
}

interface Drizzle extends DrizzleSession {
  readonly $client?: unknown;
  transaction(work: (tx: any) => Promise<any>, config?: any): Promise<any>;
}

/** Each query builder of a transaction sends its statements through `session.client`. */
interface TransactionInternals extends DrizzleSession {
  readonly dialect: unknown;
  readonly schema: unknown;
  readonly session?: { readonly client: PgClient };
}

type TransactionClass = new (dialect: unknown, session: unknown, schema: unknown) => DrizzleSession;

/**
 * The adapter for a Drizzle database on a `pg.Pool`. A transaction is what `db.transaction()` passes to its callback.
 * @throws `UNSUPPORTED_DEPENDENCY` for another driver, such as postgres.js, and for a single `pg.Client`.
 * @example new PostgresStore({ database: fromDrizzle(drizzle(pool)) })
 */
export function fromDrizzle(db: Drizzle): Database<DrizzleSession> {
  const pool = db.$client;
  // A test's stub has no client.
  if (pool !== undefined && !isPgPool(pool)) {
    const found =
      typeof pool === 'function' ? 'postgres.js' : 'a single pg.Client or another driver';
    throw createUnsupportedClientError(
      `fromDrizzle() needs a database on a pg.Pool, and this one is on ${found}. ` +
        `Create it with drizzle(pool) from 'drizzle-orm/node-postgres'`,
    );
  }
  if (pool) {
    ignoreClientErrors(pool);
  }
  const library = import('drizzle-orm');
  return {
    poolSize: pool?.options?.max,
    transaction: (work, { isolationLevel } = {}) =>
      db.transaction(work, isolationLevel && { isolationLevel }),
    async query(tx, text, values) {
      const { sql } = await library;
      const parts = values.length > 0 ? text.split(/\$(\d+)/) : [text];
      const chunks = parts.map((part, index) =>
        index % 2 ? sql.param(values[Number(part) - 1]) : sql.raw(part),
      );
      return ((await (tx ?? db).execute(sql.join(chunks))) as { rows: Row[] }).rows;
    },
    isOpen(tx) {
      const client = (tx as TransactionInternals).session?.client;
      return client !== undefined && isInTransaction(client);
    },
    intercept(tx, interceptor) {
      const { dialect, schema, session } = tx as Required<TransactionInternals>;
      const client: PgClient = Object.create(session.client) as PgClient;
      client.query = async (...args) => interceptor(() => session.client.query(...args));
      const interceptedSession: unknown = Object.create(session, { client: { value: client } });
      const Transaction = tx.constructor as TransactionClass;
      return { intercepted: new Transaction(dialect, interceptedSession, schema), direct: tx };
    },
  };
}
