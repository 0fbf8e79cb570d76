import { hasCode, RmqStreamError } from '../library.js';

/** An open transaction, as the library's interface `StoreTransaction` describes it. */
export class SimulatedTransaction {
  /** The functions that apply its changes to the database. */
  changes = [];
  isOpen = true;

  /** `write` sends the commit. A transaction of the app's own has none. */
  constructor(session, write) {
    this.session = session;
    this.write = write;
  }

  /** Returns what user code gets as its transaction. It works while `isUsable` returns true. */
  createClient(isUsable = () => true) {
    const { session } = this;
    const execute = async (statement) => {
      if (!isUsable()) {
        throw new RmqStreamError('INVALID_USE', 'The transaction is over for this message.');
      }
      const { result, change } = await session.query('statement', statement);
      if (isUsable()) {
        this.changes.push(change);
      }
      return result;
    };
    return {
      execute,
      insertRow: (row) => execute(() => ({ change: () => session.database.rows.push(row) })),
    };
  }

  async run(work) {
    let isUsable = true;
    try {
      await work(this.createClient(() => isUsable && this.isOpen));
      return undefined;
    } catch (error) {
      const cause = hasCode(error, 'STORE_UNAVAILABLE') ? 'store' : 'handler';
      return { kind: 'transaction', cause, error };
    } finally {
      isUsable = false;
    }
  }

  commit(commit) {
    return this.write(commit, this).finally(() => this.rollBack());
  }

  /** Call in the database. */
  applyChanges() {
    this.changes.splice(0).forEach((change) => change());
  }

  async rollBack() {
    this.isOpen = false;
  }
}
