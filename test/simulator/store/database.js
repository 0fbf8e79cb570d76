import { RmqStreamError } from '../library.js';

function scanRange(map, after, before, limit) {
  const keys = [...map.keys()].filter((key) => key > after && key < before);
  return keys
    .sort()
    .slice(0, limit)
    .map((key) => [key, map.get(key)]);
}

/** One lane of a queue's store. */
class Lane {
  owner = undefined;
  expiresAtMs = -Infinity;
  isUnfinished = false;
  lastToken = undefined;
  entries = new Map();

  /** `shared` has the `clock` and the `ids` of all lanes of the queue. */
  constructor(shared) {
    this.shared = shared;
  }

  read(keys) {
    return keys.map((key) => this.entries.get(key));
  }

  scan(after, before, limit) {
    return scanRange(this.entries, after, before, limit);
  }

  /** Whether any key starts with `section` and a slash. */
  hasSection(section) {
    return [...this.entries.keys()].some((key) => key.startsWith(`${section}/`));
  }

  readIds(keys) {
    return keys.map((key) => this.shared.ids.get(key)?.value);
  }

  scanIds(after, limit) {
    return scanRange(this.shared.ids, after, '\uffff', limit).map(([key, id]) => [key, id.value]);
  }

  /** Returns the keys of the `ids` whose stored value is not the one that their writer read. */
  findConflicts(ids) {
    const isStale = ({ key, previous }) =>
      this.shared.ids.has(key) && this.shared.ids.get(key).value !== previous;
    return ids.filter(isStale).map(({ key }) => key);
  }

  apply({ clock, ids, writes }) {
    const { shared } = this;
    shared.clock = Math.max(shared.clock, clock);
    for (const { key, value } of ids) {
      shared.ids.set(key, { value, clock: shared.clock });
    }
    for (const [key, value] of writes) {
      if (value) {
        this.entries.set(key, value);
      } else {
        this.entries.delete(key);
      }
    }
  }

  prune(clock) {
    for (const [key, id] of this.shared.ids) {
      if (id.clock < clock) {
        this.shared.ids.delete(key);
      }
    }
    return false;
  }
}

/** The share of handlers' transactions that a serialization failure rolls back. */
const CONFLICT_RATE = 0.05;

/** The durable data behind a store: a PostgreSQL database, or the directory of the embedded store. */
export class Database {
  /** While set, every write fails. For PostgreSQL, every read does too. */
  isFailing = false;
  /** By queue name: its `clock`, its `ids` and its `lanes`. */
  queues = new Map();
  /** The app's own table. */
  rows = [];
  outboxRows = [];
  lastOutboxRowId = 0;
  permits = [];
  /** By group: when each member's entry expires. */
  groups = new Map();
  #lostReplyCount = 0;

  constructor({ loop, random, latencyMs }) {
    this.loop = loop;
    this.random = random;
    this.latencyMs = latencyMs;
  }

  /** Creates the lane if it does not exist. */
  getLane(queue, laneNumber) {
    if (!this.queues.has(queue)) {
      this.queues.set(queue, { clock: 0, ids: new Map(), lanes: new Map() });
    }
    const shared = this.queues.get(queue);
    if (!shared.lanes.has(laneNumber)) {
      shared.lanes.set(laneNumber, new Lane(shared));
    }
    return shared.lanes.get(laneNumber);
  }

  /** Returns the numbers of the lanes of `queue` for which `predicate` is true. */
  findLanes(queue, predicate = () => true) {
    const lanes = [...(this.queues.get(queue)?.lanes ?? [])];
    return lanes.filter(([, lane]) => predicate(lane)).map(([laneNumber]) => laneNumber);
  }

  listLanes() {
    return [...this.queues.values()].flatMap(({ lanes }) => [...lanes.values()]);
  }

  isOwned(lane) {
    return lane.expiresAtMs >= this.loop.nowMs;
  }

  erase(queue) {
    if (this.findLanes(queue, (lane) => this.isOwned(lane)).length > 0) {
      throw new RmqStreamError('STORE_UNAVAILABLE', `The store of "${queue}" is in use.`);
    }
    this.queues.delete(queue);
  }

  /** Makes the next `count` commits succeed without a reply. */
  loseCommitReplies(count) {
    this.#lostReplyCount += count;
  }

  /** Returns whether the transaction that is about to commit has a serialization failure. */
  takeConflict() {
    return this.random.nextBoolean(CONFLICT_RATE);
  }

  /** Returns whether the reply to the commit that has just succeeded is lost. */
  takeLostReply() {
    return this.#lostReplyCount > 0 && this.#lostReplyCount-- > 0;
  }
}
