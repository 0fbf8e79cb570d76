/* eslint-disable @typescript-eslint/no-explicit-any -- a client's own signatures are wider than these */
import { misuse } from '../../../core/errors.js';
import { ignore } from '../../../core/waiting.js';
import type { Database, Row, TransactionSettings } from '../database.js';
import { createTransactionEndedError, createUnsupportedClientError } from '../errors.js';
import { buildBeginSql } from '../sql.js';
import { isInTransaction, type PgClient } from './pg.js';

const DEFAULT_POOL_SIZE = 10;

type Execute = (text: string, ...rest: any[]) => Promise<unknown>;

interface EntityManager {
  query(text: string, values?: any[]): Promise<any>;
}

interface DataSource extends EntityManager {
  readonly options: object;
  createQueryRunner(): unknown;
}

interface DataSourceOptions {
  readonly type?: string;
  readonly isolationLevel?: string;
  readonly poolSize?: number;
  readonly extra?: { readonly max?: number };
}

/** Each manager, repository and query builder of a transaction sends its statements through `query`. */
interface QueryRunner {
  readonly manager: EntityManager;
  readonly isTransactionActive: boolean;
  readonly databaseConnection?: PgClient;
  transactionDepth: number;
  query: Execute;
  startTransaction(isolationLevel?: string): Promise<void>;
  commitTransaction(): Promise<void>;
  rollbackTransaction(): Promise<void>;
  release(): Promise<void>;
}

function getQueryRunner(manager: EntityManager): QueryRunner | undefined {
  return (manager as { queryRunner?: QueryRunner }).queryRunner;
}

/** Goes through TypeORM's own transaction methods, so that its subscribers see each step. */
class TypeOrmTransaction {
  private readonly execute: Execute;

  constructor(private readonly runner: QueryRunner) {
    this.execute = runner.query.bind(runner);
  }

  async start(isolationLevel: string | undefined, setupSql: string | undefined): Promise<void> {
    const beginSql = setupSql && buildBeginSql(isolationLevel, setupSql);
    this.runner.query = (text, ...rest: unknown[]) =>
      this.execute(beginSql && text === 'START TRANSACTION' ? beginSql : text, ...rest);
    await this.runner.startTransaction(isolationLevel);
  }

  async commit(): Promise<void> {
    if (this.runner.transactionDepth > 1) {
      throw misuse('A nested transaction was still open at the commit. Await each transaction().');
    }
    // Subscribers may query during the commit. After a failure, a statement could run outside the transaction.
    let previous: Promise<unknown> = Promise.resolve();
    this.runner.query = (text, ...rest: unknown[]) =>
      (previous = previous.then(() => this.execute(text, ...rest)));
    await this.runner.commitTransaction();
  }

  async rollBack(): Promise<void> {
    this.runner.query = (text) =>
      text === 'ROLLBACK' ? this.execute(text) : Promise.reject(createTransactionEndedError());
    // With a nested transaction open, TypeORM would only return to its savepoint.
    this.runner.transactionDepth = 1;
    // A subscriber that throws must not leave the connection in the transaction.
    await this.runner
      .rollbackTransaction()
      .catch(() => this.execute('ROLLBACK'))
      .catch(ignore);
  }
}

/**
 * The adapter for a `DataSource` of TypeORM 0.3 or 1. A transaction is an `EntityManager`.
 * @throws `UNSUPPORTED_DEPENDENCY` unless its `type` is 'postgres'.
 * @example new PostgresStore({ database: fromTypeOrm(dataSource) })
 */
export function fromTypeOrm(dataSource: DataSource): Database<EntityManager> {
  const options = dataSource.options as DataSourceOptions;
  // A test's stub has no type.
  if (options.type && options.type !== 'postgres') {
    throw createUnsupportedClientError(
      `fromTypeOrm() needs a DataSource of the type 'postgres', not '${options.type}'`,
    );
  }
  return {
    poolSize: options.extra?.max ?? options.poolSize ?? DEFAULT_POOL_SIZE,
    runsSetupSql: true,
    async transaction(work, { isolationLevel, setupSql }: TransactionSettings = {}) {
      const runner = dataSource.createQueryRunner() as QueryRunner;
      const transaction = new TypeOrmTransaction(runner);
      try {
        await transaction.start(isolationLevel?.toUpperCase() ?? options.isolationLevel, setupSql);
        await work(runner.manager);
        await transaction.commit();
      } catch (error) {
        await transaction.rollBack();
        throw error;
      } finally {
        await runner.release();
      }
    },
    async query(manager, text, values) {
      const result = ((await (manager ?? dataSource).query(text, [...values])) ?? []) as
        Row[] | [Row[], number];
      // For UPDATE and DELETE it returns the rows and their number.
      return (Array.isArray(result[0]) ? result[0] : result) as Row[];
    },
    isOpen(manager) {
      const runner = getQueryRunner(manager) ?? (manager as Partial<QueryRunner>);
      return !!runner.isTransactionActive && isInTransaction(runner.databaseConnection ?? {});
    },
    intercept(manager, interceptor) {
      const runner = getQueryRunner(manager)!;
      const execute = runner.query;
      runner.query = async (text, ...rest: unknown[]) => interceptor(() => execute(text, ...rest));
      return { intercepted: manager, direct: { query: execute } };
    },
  };
}
