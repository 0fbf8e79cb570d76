/* eslint-disable @typescript-eslint/no-explicit-any -- a client's own signatures are wider than these */
import type { Database, Row } from '../database.js';

interface PgliteSession {
  query(text: string, values?: any[]): Promise<{ rows: any[] }>;
}

interface Pglite extends PgliteSession {
  transaction(work: (tx: any) => Promise<any>): Promise<any>;
}

/**
 * The adapter for PGlite, in the test harness.
 * @example StreamHarness.start(build, { database: fromPglite(new PGlite()) })
 */
export function fromPglite(db: Pglite): Database<PgliteSession> {
  return {
    transaction: (work, { isolationLevel } = {}) =>
      db.transaction(async (tx: PgliteSession) => {
        if (isolationLevel) {
          await tx.query(`SET TRANSACTION ISOLATION LEVEL ${isolationLevel}`);
        }
        await work(tx);
      }),
    query: async (tx, text, values) => (await (tx ?? db).query(text, [...values])).rows as Row[],
    isOpen: (tx) => 'rollback' in tx,
  };
}
