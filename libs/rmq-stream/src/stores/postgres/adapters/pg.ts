/* eslint-disable @typescript-eslint/no-explicit-any -- a client's own signatures are wider than these */
import { atMost, ignore } from '../../../core/waiting.js';
import type { Database, Row } from '../database.js';
import { buildBeginSql } from '../sql.js';

const ROLLBACK_TIMEOUT_MS = 1000;

/** The part of a `pg.PoolClient` that the store uses. */
export interface PgClient {
  query(text: string, values?: any[]): Promise<{ rows: any[] }>;
  on(event: 'error', listener: () => void): unknown;
  getTransactionStatus?(): string | null;
}

/** The part of a `pg.Pool` that the store uses. */
export interface PgPool extends Pick<PgClient, 'query'> {
  readonly options?: { readonly max?: number };
  connect(): Promise<PgClient & { release(destroy?: boolean): void }>;
  on(event: 'acquire', listener: (client: any) => void): unknown;
}

const emittersWithListener = new WeakSet<object>();

export function isPgPool(value: unknown): value is PgPool {
  return 'totalCount' in Object(value);
}

/** Returns false for a pool, and for a client that reports that it is in no transaction. */
export function isInTransaction(client: Pick<PgClient, 'getTransactionStatus'> | PgPool): boolean {
  return !isPgPool(client) && client.getTransactionStatus?.() !== 'I';
}

/** A client that is in use has no error listener, so a lost connection would end the process. */
export function ignoreClientErrors(pool: PgPool): void {
  if (emittersWithListener.has(pool)) {
    return;
  }
  emittersWithListener.add(pool);
  pool.on('acquire', (client: PgClient) => {
    if (!emittersWithListener.has(client)) {
      emittersWithListener.add(client);
      client.on('error', ignore);
    }
  });
}

/**
 * The adapter for a `pg.Pool`. A transaction is a `PoolClient`.
 * @example new PostgresStore({ database: fromPg(pool) })
 */
export function fromPg(pool: PgPool): Database<PgClient> {
  ignoreClientErrors(pool);
  return {
    poolSize: pool.options?.max,
    runsSetupSql: true,
    isOpen: isInTransaction,
    query: async (client, text, values) =>
      (await (client ?? pool).query(text, [...values])).rows as Row[],
    async transaction(work, settings) {
      const client = await pool.connect();
      try {
        await client.query(buildBeginSql(settings?.isolationLevel, settings?.setupSql));
        await work(
          Object.create(client, {
            release: { value: ignore },
            query: { value: client.query.bind(client) },
          }) as PgClient,
        );
        await client.query('COMMIT');
        client.release();
      } catch (error) {
        // Closing a connection that does not answer rolls it back too.
        client.release(!(await atMost(ROLLBACK_TIMEOUT_MS, client.query('ROLLBACK'))));
        throw error;
      }
    },
  };
}
