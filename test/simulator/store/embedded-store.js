import { RmqStreamError } from '../library.js';

/** Models `EmbeddedStore`: one lane for each queue, under a file lock that ends with its process. */
export class SimulatedEmbeddedStore {
  location = 'simulated directory';
  transactional = false;
  #database;
  #process;
  #leases = new Map();

  constructor(database, process) {
    this.#database = database;
    this.#process = process;
  }

  acquire(queue, laneNumber) {
    return this.#access('acquire', () => {
      const lane = laneNumber === 0 && this.#database.getLane(queue, 0);
      return lane && !this.#database.isOwned(lane) ? this.#createLease(queue, lane) : undefined;
    });
  }

  async lanes(queue) {
    return this.#database.findLanes(queue);
  }

  async peek(queue, key) {
    return (await this.peekMany(queue, [key]))[0];
  }

  async peekMany(queue, keys) {
    if (!this.#leases.has(queue)) {
      throw new RmqStreamError('STORE_UNAVAILABLE', `This instance is not consuming "${queue}".`);
    }
    return this.#leases.get(queue).read(keys);
  }

  erase(queue) {
    return this.#access('commit', () => this.#database.erase(queue));
  }

  async close() {}

  #createLease(queue, lane) {
    const unlock = () => {
      if (lane.owner === lease) {
        lane.owner = undefined;
        lane.expiresAtMs = -Infinity;
        this.#leases.delete(queue);
      }
    };
    const access = (operation, execute) =>
      this.#access(operation, () => {
        if (lane.owner !== lease || (operation === 'commit' && this.#database.isFailing)) {
          const cause = lane.owner === lease ? 'no space left on device' : 'it is closed';
          throw new RmqStreamError('STORE_UNAVAILABLE', `The store failed: ${cause}`);
        }
        return execute();
      });
    const lease = {
      get clock() {
        return lane.shared.clock;
      },
      lost: new AbortController().signal,
      read: (keys) => access('read', () => lane.read(keys)),
      readIds: (keys) => access('read', () => lane.readIds(keys)),
      scan: (after, before, limit) => access('read', () => lane.scan(after, before, limit)),
      scanIds: (after, limit) => access('read', () => lane.scanIds(after, limit)),
      commit: (commit) => access('commit', () => lane.apply(commit)),
      prune: (clock) => access('prune', () => lane.prune(clock)),
      release: () => this.#access('release', unlock),
    };
    lane.owner = lease;
    lane.expiresAtMs = Infinity;
    this.#leases.set(queue, lease);
    this.#process.onExit(unlock);
    return lease;
  }

  /** The effect and the reply each take time, and the process can die between them. */
  async #access(operation, execute) {
    const { loop, random, latencyMs } = this.#database;
    const process = this.#process;
    const started = loop.sleep(random.nextLatency(latencyMs), process);
    process.recordOperation(operation);
    await started;
    const result = execute();
    process.recordOperation(`${operation}-done`);
    await loop.sleep(random.nextLatency(latencyMs), process);
    return result;
  }
}
