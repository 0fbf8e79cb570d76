/* eslint-disable @typescript-eslint/no-explicit-any -- a client's own signatures are wider than these */
import type { Database, Row } from '../database.js';
import { createUnsupportedClientError } from '../errors.js';

interface Knex {
  readonly client: { readonly dialect: string; readonly pool?: { readonly max: number } };
  raw(text: string, values: readonly unknown[]): PromiseLike<{ rows: Row[] }>;
  isCompleted?(): boolean;
}

interface EntityManager {
  fork(options: any): EntityManager;
  transactional(work: (em: any) => Promise<any>, options: any): Promise<any>;
  getTransactionContext(): any;
  flush(): Promise<void>;
}

interface MikroOrm {
  readonly em: EntityManager;
}

function getTransactionKnex(em: Partial<EntityManager>): Knex | undefined {
  return em.getTransactionContext?.() as Knex | undefined;
}

/**
 * The adapter for MikroORM 6 with `@mikro-orm/postgresql`. A transaction is a fork of the `EntityManager`.
 * @throws `UNSUPPORTED_DEPENDENCY` for another driver or major version.
 * @example new PostgresStore({ database: fromMikroOrm(orm) })
 */
export function fromMikroOrm({ em: rootManager }: MikroOrm): Database<EntityManager> {
  const knex = (rootManager as { getKnex?(): Knex }).getKnex?.();
  if (knex?.client.dialect !== 'postgresql') {
    throw createUnsupportedClientError(
      'fromMikroOrm() needs MikroORM 6 with @mikro-orm/postgresql. For another version, implement Database',
    );
  }
  return {
    poolSize: knex.client.pool?.max,
    transaction: (work, { isolationLevel } = {}) =>
      rootManager
        .fork({ disableContextResolution: true, disableTransactions: false })
        .transactional(work, { isolationLevel }),
    async query(em, text, values) {
      const bindings: unknown[] = [];
      const sql = text.replaceAll('?', '\\?').replace(/\$(\d+)/g, (match, position: string) => {
        const value = values[Number(position) - 1];
        return value !== undefined && bindings.push(value) ? '?' : match;
      });
      return (await (em ? getTransactionKnex(em)! : knex).raw(sql, bindings)).rows;
    },
    isOpen: (em) => getTransactionKnex(em)?.isCompleted?.() === false,
    flush: (em) => em.flush(),
  };
}
