import { AsyncResource } from 'node:async_hooks';
import { atMost, ignore } from '../../core/waiting.js';
import type { Database, TransactionSettings } from './database.js';
import { inTime, type Query } from './sql.js';

export const ROLLBACK_WAIT_MS = 1500;

const ROLLED_BACK = new Error('The transaction was rolled back');

/** A transaction of the app's client that stays open until `commit` or `rollBack`. */
export class OpenTransaction {
  /** The async context of the client's callback, by which some ORMs find their transaction. */
  readonly asyncContext = new AsyncResource('OpenTransaction');
  /** The handle that `query` uses. */
  directClient: unknown;
  private hasEnded = false;

  private constructor(
    private readonly database: Database,
    readonly client: unknown,
    private readonly end: (error?: Error) => Promise<unknown>,
  ) {
    this.directClient = client;
  }

  static begin(database: Database, settings: TransactionSettings): Promise<OpenTransaction> {
    const opening = new Promise<OpenTransaction>((resolve, reject) => {
      const stayOpen = (client: unknown): Promise<void> =>
        new Promise((commit, rollBack) => {
          const end = (error?: Error): Promise<unknown> => {
            if (error) {
              rollBack(error);
            } else {
              commit();
            }
            return ended;
          };
          resolve(new OpenTransaction(database, client, end));
        });
      const ended: Promise<unknown> = Promise.resolve().then(() =>
        database.transaction(stayOpen, settings),
      );
      ended.catch(reject);
    });
    return inTime(opening).catch((error: unknown) => {
      opening.then((late) => late.rollBack(), ignore);
      throw error;
    });
  }

  /** Its errors are the client's own. */
  readonly query = ((text, ...values) =>
    this.hasEnded
      ? Promise.reject(ROLLED_BACK)
      : inTime(this.database.query(this.directClient, text, values))) as Query;

  async commit(): Promise<void> {
    if (this.hasEnded) {
      throw ROLLED_BACK;
    }
    this.hasEnded = true;
    await inTime(this.end());
  }

  /** Does nothing once the transaction has ended. Never rejects. */
  async rollBack(): Promise<void> {
    if (!this.hasEnded) {
      this.hasEnded = true;
      await atMost(ROLLBACK_WAIT_MS, this.end(ROLLED_BACK));
    }
  }
}
