import { hasCode, RmqStreamError } from '../library.js';
import { createUnavailableError } from './postgres-session.js';
import { SimulatedTransaction } from './postgres-transaction.js';

const RELEASE_TIMEOUT_MS = 1000;

/** Models `PostgresLease`. Reads are not fenced, and a commit is. */
export class SimulatedLease {
  #loss = new AbortController();
  lost = this.#loss.signal;
  #session;
  #lane;
  #leaseMs;
  #onRelease;

  constructor({ session, lane, leaseMs, onRelease }) {
    this.#session = session;
    this.#lane = lane;
    this.#leaseMs = leaseMs;
    this.#onRelease = onRelease;
    this.clock = lane.shared.clock;
  }

  /** Call in the database. Returns false if another owner has the lane. */
  renew() {
    if (this.#lane.owner !== this) {
      return false;
    }
    this.#lane.expiresAtMs = this.#session.database.loop.nowMs + this.#leaseMs;
    return true;
  }

  fence() {
    this.#loss.abort(new RmqStreamError('STORE_FENCED', 'This replica has lost its lease'));
    return this.lost.reason;
  }

  read(keys) {
    return this.#session.query('read', () => this.#lane.read(keys));
  }

  readIds(keys) {
    return this.#session.query('read', () => this.#lane.readIds(keys));
  }

  scan(after, before, limit) {
    return this.#session.query('read', () => this.#lane.scan(after, before, limit));
  }

  scanIds(after, limit) {
    return this.#session.query('read', () => this.#lane.scanIds(after, limit));
  }

  prune(clock) {
    return this.#session.query('prune', () => this.#lane.prune(clock));
  }

  begin() {
    const write = (commit, transaction) =>
      this.#commit(() => this.#writeTransaction(commit, transaction));
    return this.#session.query('begin', () => new SimulatedTransaction(this.#session, write));
  }

  commit(commit) {
    return this.#commit(() => this.#write(commit));
  }

  async release(isFinished) {
    const { database, process } = this.#session;
    const lane = this.#lane;
    const released = this.#session.query('release', () => {
      if (lane.owner === this) {
        Object.assign(lane, {
          owner: undefined,
          expiresAtMs: -Infinity,
          isUnfinished: !isFinished,
        });
      }
    });
    await Promise.race([
      released.catch(() => {}),
      database.loop.sleep(RELEASE_TIMEOUT_MS, process),
    ]);
    this.#onRelease();
  }

  /** Runs `write` in the database, if this lease still has the lane. */
  async #commit(write) {
    const lane = this.#lane;
    const execute = () => {
      if (!this.renew()) {
        throw new RmqStreamError('STORE_FENCED', 'Another replica has the lane');
      }
      return { rejection: write(), clock: lane.shared.clock };
    };
    try {
      const { rejection, clock } = await this.#session.query('commit', execute);
      this.clock = Math.max(this.clock, clock);
      return rejection;
    } catch (error) {
      throw hasCode(error, 'STORE_FENCED') ? this.fence() : error;
    }
  }

  #write(commit) {
    const lane = this.#lane;
    if (lane.lastToken === commit.token) {
      return undefined;
    }
    if (lane.read(commit.expectedKeys ?? []).includes(undefined)) {
      throw new Error('A checkpoint takes over a commit record that is not in the store');
    }
    return this.#apply(commit, () => {
      const { database } = this.#session;
      const deletedIds = commit.outboxRows?.ids ?? [];
      database.outboxRows = database.outboxRows.filter(({ id }) => !deletedIds.includes(id));
      lane.lastToken = commit.token;
    });
  }

  /** A transaction that has ended can only be asked whether it has committed. */
  #writeTransaction(commit, transaction) {
    if (!transaction.isOpen) {
      const error = new Error('The transaction was rolled back');
      const [record] = this.#lane.read([commit.recordKey]);
      return record ? undefined : { kind: 'transaction', cause: 'store', error };
    }
    transaction.isOpen = false;
    if (this.#session.database.takeConflict()) {
      const error = new Error('could not serialize access due to concurrent update');
      return { kind: 'transaction', cause: 'conflict', error };
    }
    return this.#apply(commit, () => transaction.applyChanges());
  }

  #apply(commit, applyOwnChanges) {
    const keys = this.#lane.findConflicts(commit.ids);
    if (keys.length > 0) {
      return { kind: 'ids', keys };
    }
    this.#lane.apply(commit);
    applyOwnChanges();
    if (this.#session.database.takeLostReply()) {
      throw createUnavailableError('Connection terminated unexpectedly');
    }
    return undefined;
  }
}
