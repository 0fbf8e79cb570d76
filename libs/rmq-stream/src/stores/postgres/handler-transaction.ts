import { LONGEST_TIMEOUT } from '../../core/clock.js';
import { hasCode, misuse } from '../../core/errors.js';
import type { TransactionFailure, TransactionOptions } from '../../core/store.js';
import { describe } from '../../core/text.js';
import { atMost, ignore } from '../../core/waiting.js';
import { CallGuard } from './call-guard.js';
import type { Database } from './database.js';
import {
  createTransactionEndedError,
  getSqlState,
  hasMessage,
  IN_FAILED_TRANSACTION,
  isConflict,
  isConnectionError,
  isServerFailure,
} from './errors.js';
import { GUARD_SETTING } from './functions.js';
import { OpenTransaction, ROLLBACK_WAIT_MS } from './open-transaction.js';
import { DEADLINE, type Query } from './sql.js';

/** A statement found no transaction, no guard cursor or no savepoint. */
const NO_TRANSACTION_PATTERN = /^(25P01|34000|3B001)/;
const GUARD_PATTERN = new RegExp(GUARD_SETTING);
/** The database's timeouts are this much longer than the handler's, which is the one to report. */
const TIMEOUT_MARGIN_MS = 1000;

function createManualEndError(): Error {
  return misuse(
    'This already runs in a transaction, which its checkpoint ends. Use a savepoint in place of COMMIT or ROLLBACK.',
  );
}

/** The transaction of one handler call: the handler's statements, then the store's, then the commit. */
export class HandlerTransaction {
  /** Guards the methods of `ctx.tx`. One call may send several statements. */
  private readonly methodGuard: CallGuard;
  /** Guards the statements of `ctx.tx` and of all handles derived from it. */
  private readonly statementGuard: CallGuard;
  /** The last error of a statement, which the handler may have ignored. */
  private statementError: unknown;
  private ending: Promise<void> | undefined;

  private constructor(
    private readonly database: Database,
    private readonly transaction: OpenTransaction,
    private readonly onEnd: () => void,
  ) {
    const assertOpen = (): void => this.assertOpen();
    const recordError = (error: unknown): void => {
      if (getSqlState(error) !== IN_FAILED_TRANSACTION) {
        this.statementError = error;
      }
    };
    this.methodGuard = new CallGuard(assertOpen, recordError);
    this.statementGuard = new CallGuard(assertOpen, recordError);
  }

  /** `schema` is quoted. `onEnd` is called when the transaction has given its connection back. */
  static async begin(
    database: Database,
    schema: string,
    { timeout, isolationLevel }: TransactionOptions,
    onEnd: () => void = ignore,
  ): Promise<HandlerTransaction> {
    // The timeouts release the locks of a replica that freezes in the transaction.
    const statementTimeoutMs = timeout < LONGEST_TIMEOUT / 2 ? timeout + TIMEOUT_MARGIN_MS : 0;
    const idleTimeoutMs = statementTimeoutMs && statementTimeoutMs + DEADLINE;
    const setupSql = `SELECT ${schema}.begin_transaction(${statementTimeoutMs}, ${idleTimeoutMs}, '${isolationLevel ?? ''}')`;
    const transaction = await OpenTransaction.begin(database, {
      isolationLevel,
      setupSql: database.runsSetupSql ? setupSql : undefined,
    });
    if (!database.runsSetupSql) {
      await transaction.query(setupSql).catch(async (error: unknown) => {
        await transaction.rollBack();
        throw error;
      });
    }
    return new HandlerTransaction(database, transaction, onEnd);
  }

  /** Runs the store's own statements. */
  get query(): Query {
    return this.transaction.query;
  }

  /** Calls `work` with a client that is usable until `work` settles. */
  async run(work: (client: unknown) => Promise<void>): Promise<TransactionFailure | undefined> {
    const { database, transaction } = this;
    try {
      const handles = database.intercept?.(transaction.client, this.statementGuard.intercept);
      const client = handles?.intercepted ?? transaction.client;
      transaction.directClient = handles?.direct ?? transaction.client;
      await transaction.asyncContext.runInAsyncScope(async () => {
        await work(this.methodGuard.wrapMethods(client as object));
        await this.methodGuard.close();
        await database.flush?.(client);
      });
      await this.statementGuard.close();
      this.assertOpen();
      return undefined;
    } catch (error) {
      void this.methodGuard.close();
      void this.statementGuard.close();
      const cause = await this.findCause(error);
      return { kind: 'transaction', cause, error: this.explain(error) };
    }
  }

  /** Its errors are the client's own. The caller must have closed the guard cursor. */
  commit(): Promise<void> {
    if (this.ending) {
      return Promise.reject(createTransactionEndedError());
    }
    return (this.ending = this.transaction.commit().finally(this.onEnd));
  }

  /** Converts an error of `query` or `commit`, after which the transaction is known to be rolled back. */
  toFailure(error: unknown): TransactionFailure {
    const isStoreFailure = isServerFailure(error) || isConnectionError(error);
    const otherCause = this.hasConflict(error) ? 'conflict' : 'handler';
    const cause = isStoreFailure ? 'store' : otherCause;
    return { kind: 'transaction', cause, error: this.explain(error) };
  }

  /** Does nothing once the transaction has ended. Never rejects. */
  async rollBack(): Promise<void> {
    if (!this.ending) {
      this.ending = this.rollBackWhenIdle().finally(this.onEnd);
      await atMost(ROLLBACK_WAIT_MS, this.ending);
    }
  }

  /** An operation that has passed the guard may have more to send, which must not follow the ROLLBACK. */
  private async rollBackWhenIdle(): Promise<void> {
    const pendingStatements = this.statementGuard.close();
    if (pendingStatements) {
      await atMost(DEADLINE, pendingStatements);
    }
    await this.transaction.rollBack();
  }

  private assertOpen(): void {
    if (this.database.isOpen?.(this.transaction.client) === false) {
      throw createManualEndError();
    }
  }

  private hasConflict(error: unknown): boolean {
    const isConsequence = getSqlState(error) === IN_FAILED_TRANSACTION;
    return isConflict(isConsequence ? this.statementError : error);
  }

  /** A handler may wrap or replace a statement's error, so a probe asks the connection what has happened. */
  private async findCause(error: unknown): Promise<TransactionFailure['cause']> {
    // A probe would wait for a statement that is still running.
    if (hasCode(error, 'HANDLER_TIMEOUT', 'STOPPED')) {
      return 'handler';
    }
    const probeError = await this.query('SELECT 1').then(ignore, (failure: unknown) => failure);
    const isConnected = !probeError || getSqlState(probeError) === IN_FAILED_TRANSACTION;
    if (!isConnected || isServerFailure(error) || isServerFailure(this.statementError)) {
      return 'store';
    }
    return isConflict(error) || this.hasConflict(probeError) ? 'conflict' : 'handler';
  }

  /** Returns the error in the terms of the handler's author. */
  private explain(error: unknown): unknown {
    const state = getSqlState(error);
    const hasTriedCommit = [error, this.statementError].some((cause) =>
      hasMessage(cause, GUARD_PATTERN),
    );
    if (hasTriedCommit || NO_TRANSACTION_PATTERN.test(state)) {
      return createManualEndError();
    }
    if (state !== IN_FAILED_TRANSACTION) {
      return error;
    }
    const detail = this.statementError === undefined ? '' : `: ${describe(this.statementError)}`;
    return new Error(`A statement failed, and its error was caught or not awaited${detail}`);
  }
}
