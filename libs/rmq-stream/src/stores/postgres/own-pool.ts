import type { Pool } from 'pg';
import { RmqStreamError } from '../../core/errors.js';
import { ignore } from '../../core/waiting.js';
import { fromPg, isInTransaction } from './adapters/pg.js';
import type { Database } from './database.js';
import { DEADLINE } from './sql.js';

/** The pool for a `connectionString`. It loads `pg` when it is first used, and opens again after `close`. */
export function ownPool(connectionString: string): Database & { close(): Promise<void> } {
  let opened: Promise<{ pool: Pool; database: Database }> | undefined;
  const open = async (): Promise<Awaited<NonNullable<typeof opened>>> => {
    const { default: pg } = await import('pg').catch(() => {
      throw new RmqStreamError(
        'UNSUPPORTED_DEPENDENCY',
        'PostgresStore needs the package "pg" for a connectionString. Run: npm install pg',
      );
    });
    const options = {
      connectionString,
      max: POOL_SIZE,
      connectionTimeoutMillis: DEADLINE,
      keepAlive: true,
      allowExitOnIdle: true,
      fallback_application_name: 'nestjs-rmq-stream',
    };
    const pool = new pg.Pool(options).on('error', ignore);
    return { pool, database: fromPg(pool) };
  };
  const current = async (): Promise<Database> => (await (opened ??= open())).database;
  return {
    poolSize: POOL_SIZE,
    transaction: async (...args) => (await current()).transaction(...args),
    query: async (...args) => (await current()).query(...args),
    runsSetupSql: true,
    isOpen: isInTransaction,
    async close() {
      const closing = opened;
      opened = undefined;
      await closing?.then(({ pool }) => pool.end(), ignore);
    },
  };
}

const POOL_SIZE = 12;
