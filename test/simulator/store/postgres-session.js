import { RmqStreamError } from '../library.js';

const STATEMENT_TIMEOUT_MS = 60_000;

export function createUnavailableError(cause) {
  return new RmqStreamError('STORE_UNAVAILABLE', `PostgreSQL: ${cause}`);
}

/** A process's connection pool. Its statements travel independently, so they can overtake one another. */
export class PostgresSession {
  constructor(database, process) {
    this.database = database;
    this.process = process;
  }

  /** Runs `execute` in the database. A statement that has been sent runs even if the process dies. */
  query(operation, execute) {
    const { database, process } = this;
    const { loop } = database;
    return new Promise((resolve, reject) => {
      if (!process.isAlive) {
        return;
      }
      const onTimeout = () => reject(createUnavailableError('no answer in 60 s'));
      const timeout = loop.schedule(STATEMENT_TIMEOUT_MS, onTimeout, process);
      const reply = (settle, value) =>
        this.#transmit(process, () => {
          loop.cancel(timeout);
          settle(value);
        });
      this.#transmit(undefined, () => {
        try {
          if (database.isFailing) {
            throw createUnavailableError('connect ECONNREFUSED');
          }
          reply(resolve, execute());
        } catch (error) {
          if (!error.code) {
            throw error;
          }
          reply(reject, error);
        }
        process.recordOperation(`${operation}-done`);
      });
      process.recordOperation(operation);
    });
  }

  #transmit(receiver, callback) {
    const { loop, random, latencyMs } = this.database;
    const arrive = () => {
      const stallMs = this.process.stalledUntilMs.store - loop.nowMs;
      if (stallMs > 0) {
        loop.schedule(stallMs + random.nextLatency(latencyMs), arrive, receiver);
      } else {
        callback();
      }
    };
    const frozenMs = Math.max(0, (receiver?.nextReadMs ?? 0) - loop.nowMs);
    loop.schedule(frozenMs + random.nextLatency(latencyMs), arrive, receiver);
  }
}
