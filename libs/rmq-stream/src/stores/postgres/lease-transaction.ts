import type { RmqStreamError } from '../../core/errors.js';
import type {
  Rejection,
  StoreTransaction,
  TransactionCommit,
  TransactionFailure,
} from '../../core/store.js';
import { CHANGE_ARGUMENTS, decodeRejection, encodeChange } from './change.js';
import { explainRoleError } from './errors.js';
import type { HandlerTransaction } from './handler-transaction.js';
import type { PostgresClient } from './postgres-client.js';

/** Names a lease in SQL. */
export interface LeaseIdentity {
  readonly queue: number;
  readonly lane: number;
  readonly owner: string;
  readonly getLeaseMs: () => number;
}

/** Commits a handler's transaction under a lease. It shares no row with the lease's other transactions. */
export class LeaseTransaction implements StoreTransaction {
  /** Set if COMMIT has failed, which it may have done after it took effect. */
  private commitFailure: TransactionFailure | undefined;

  /** `fence` ends the lease, and returns the error to throw. */
  constructor(
    private readonly transaction: HandlerTransaction,
    private readonly client: PostgresClient,
    private readonly identity: LeaseIdentity,
    private readonly fence: () => RmqStreamError,
  ) {}

  run(work: (client: unknown) => Promise<void>): Promise<TransactionFailure | undefined> {
    return this.transaction.run(work);
  }

  async commit(commit: TransactionCommit): Promise<Rejection | TransactionFailure | undefined> {
    const { transaction } = this;
    if (!this.commitFailure) {
      const rejection = await this.write(commit);
      if (rejection) {
        await transaction.rollBack();
        return rejection;
      }
      await transaction.commit().catch((error: unknown) => {
        this.commitFailure = transaction.toFailure(error);
      });
    }
    if (this.commitFailure && !(await this.hasRecord(commit.recordKey))) {
      return this.commitFailure;
    }
    return undefined;
  }

  rollBack(): Promise<void> {
    return this.transaction.rollBack();
  }

  private async write(
    commit: TransactionCommit,
  ): Promise<Rejection | TransactionFailure | undefined> {
    const { schema } = this.client;
    const { queue, lane, owner, getLeaseMs } = this.identity;
    let written: string | null;
    try {
      const rows = await this.transaction.query<{ written: string | null }>(
        `SELECT ${schema}.write_transaction('${owner}', ${queue}, ${lane}, ${getLeaseMs()}, ${commit.clock}, ${CHANGE_ARGUMENTS}) AS written`,
        ...encodeChange(commit),
      );
      written = rows[0]!.written;
    } catch (error) {
      return this.transaction.toFailure(explainRoleError(error, schema));
    }
    if (written === 'fenced') {
      await this.transaction.rollBack();
      throw this.fence();
    }
    return decodeRejection(commit, written);
  }

  /** An insert of the same key waits for the transaction to end, which a read would not. It is undone at once. */
  private hasRecord(recordKey: string): Promise<boolean> {
    const { schema } = this.client;
    const { queue, lane, owner } = this.identity;
    const key = Buffer.from(recordKey);
    return this.client.pooledTransaction(async (query) => {
      const lanes = await query(
        `SELECT lane FROM ${schema}.lanes WHERE owner = '${owner}' FOR KEY SHARE`,
      );
      if (lanes.length === 0) {
        throw this.fence();
      }
      const inserted = await query(
        `INSERT INTO ${schema}.data VALUES (${queue}, ${lane}, $1::bytea, '') ON CONFLICT DO NOTHING RETURNING lane`,
        key,
      );
      if (inserted.length > 0) {
        await query(
          `DELETE FROM ${schema}.data WHERE queue = ${queue} AND lane = ${lane} AND key = $1::bytea`,
          key,
        );
      }
      return inserted.length === 0;
    });
  }
}
