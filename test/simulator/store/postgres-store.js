import { TOPIC_PREFIX } from '../library.js';
import { SimulatedLease } from './postgres-lease.js';
import { PostgresSession } from './postgres-session.js';
import { SimulatedTransaction } from './postgres-transaction.js';

const RENEWALS_PER_LEASE = 5;
/** Far fewer than in PostgreSQL, so that a small workload needs several pages. */
const OUTBOX_PAGE_ROWS = 10;

function createSharing(session, leaseMs) {
  const { database } = session;
  const { loop } = database;
  const getMembers = (group) =>
    database.groups.get(group) ?? database.groups.set(group, new Map()).get(group);
  return {
    orphanedLanes: (queue) =>
      session.query('poll', () =>
        database.findLanes(queue, (lane) => lane.isUnfinished && !database.isOwned(lane)),
      ),
    attend: (group, member) =>
      session.query('poll', () => {
        const members = [...getMembers(group).set(member, loop.nowMs + leaseMs)]
          .filter(([, expiresAtMs]) => expiresAtMs > loop.nowMs)
          .map(([name]) => name);
        return { rank: members.sort().indexOf(member), size: members.length };
      }),
    leave: (group, member) => session.query('poll', () => void getMembers(group).delete(member)),
    permit: (name, max, count, durationMs) =>
      session.query('permit', () => {
        database.permits = database.permits.filter(({ expiresAtMs }) => expiresAtMs > loop.nowMs);
        const alive = database.permits.filter((permit) => permit.name === name);
        const usedCount = alive.reduce((sum, permit) => sum + permit.count, 0);
        const granted = Math.min(count, Math.max(0, max - usedCount));
        if (granted > 0) {
          database.permits.push({ name, count: granted, expiresAtMs: loop.nowMs + durationMs });
        }
        const nextMs = Math.min(...alive.map(({ expiresAtMs }) => expiresAtMs));
        return { granted, waitMs: alive.length > 0 ? nextMs - loop.nowMs : 0 };
      }),
  };
}

function createOutboxTable(session) {
  const { database } = session;
  const findRows = (topic) => database.outboxRows.filter((row) => row.topic === topic);
  const describeTopic = (topic) => {
    const [row] = findRows(topic);
    return {
      topic,
      oldestRow: row && { id: row.id, ageMs: database.loop.nowMs - row.createdAtMs },
    };
  };
  const hasUnfinishedLane = (topic) =>
    topic.startsWith(TOPIC_PREFIX) &&
    database.findLanes(topic, (lane) => lane.isUnfinished).length > 0;
  return {
    add: (client, topic, payload) =>
      client.execute(() => {
        const row = {
          id: String(++database.lastOutboxRowId),
          topic,
          payload,
          createdAtMs: database.loop.nowMs,
        };
        return { change: () => database.outboxRows.push(row) };
      }),
    listTopics: () =>
      session.query('poll', () => {
        const topics = database.outboxRows.map(({ topic }) => topic);
        const unfinishedTopics = [...database.queues.keys()].filter(hasUnfinishedLane);
        return [...new Set([...topics, ...unfinishedTopics])].map(describeTopic);
      }),
    count: (topic) => session.query('poll', () => findRows(topic).length),
    read: (topic) => session.query('poll', () => findRows(topic).slice(0, OUTBOX_PAGE_ROWS)),
  };
}

/** Models `PostgresStore`: lanes under leases that expire, shared IDs, transactions, permits and an outbox. */
export class SimulatedPostgresStore {
  location = 'simulated PostgreSQL';
  transactional = true;
  #session;
  #leaseMs;
  #leases = new Set();
  #isRenewing = false;

  constructor(database, process, leaseMs) {
    this.#session = new PostgresSession(database, process);
    this.#leaseMs = leaseMs;
    this.sharing = createSharing(this.#session, leaseMs);
    this.outbox = createOutboxTable(this.#session);
  }

  async acquire(queue, laneNumber) {
    const session = this.#session;
    const lease = await session.query('acquire', () => {
      const lane = session.database.getLane(queue, laneNumber);
      if (session.database.isOwned(lane)) {
        return undefined;
      }
      const onRelease = () => this.#leases.delete(lease);
      lane.owner = new SimulatedLease({ session, lane, leaseMs: this.#leaseMs, onRelease });
      lane.isUnfinished = true;
      lane.owner.renew();
      return lane.owner;
    });
    if (lease) {
      this.#leases.add(lease);
      void this.#renewLeases();
    }
    return lease;
  }

  lanes(queue) {
    return this.#session.query('read', () => this.#session.database.findLanes(queue));
  }

  async peek(queue, key) {
    return (await this.peekMany(queue, [key]))[0];
  }

  peekMany(queue, keys) {
    const { queues } = this.#session.database;
    return this.#session.query('read', () =>
      keys.map((key) => queues.get(queue)?.lanes.get(0)?.entries.get(key)),
    );
  }

  erase(queue) {
    return this.#session.query('commit', () => this.#session.database.erase(queue));
  }

  async close() {
    this.#leases.clear();
  }

  /** Runs `work` in a transaction of the app's own. `onCommit` runs in the database if that commits. */
  async runAppTransaction(work, onCommit) {
    const transaction = new SimulatedTransaction(this.#session);
    await work(transaction.createClient());
    await this.#session.query('commit', () => {
      transaction.applyChanges();
      onCommit();
    });
  }

  /** A replica that cannot renew for a whole lease gives its leases up, since it cannot learn of a takeover. */
  async #renewLeases() {
    if (this.#isRenewing) {
      return;
    }
    this.#isRenewing = true;
    const { database, process } = this.#session;
    const { loop } = database;
    let failingSinceMs;
    while (this.#leases.size > 0) {
      await loop.sleep(this.#leaseMs / RENEWALS_PER_LEASE, process);
      const startMs = loop.nowMs;
      if (await this.#tryRenewal()) {
        failingSinceMs = undefined;
      } else if (failingSinceMs === undefined) {
        failingSinceMs = startMs;
      } else if (loop.nowMs - failingSinceMs > this.#leaseMs) {
        failingSinceMs = undefined;
        this.#leases.forEach((lease) => lease.fence());
      }
    }
    this.#isRenewing = false;
  }

  /** Returns whether the database answered within one lease. */
  #tryRenewal() {
    const { database, process } = this.#session;
    const leases = [...this.#leases];
    return new Promise((resolve) => {
      const timeout = database.loop.schedule(this.#leaseMs, () => resolve(false), process);
      this.#session
        .query('poll', () => leases.filter((lease) => !lease.renew()))
        .then((lostLeases) => {
          lostLeases.filter((lease) => this.#leases.has(lease)).forEach((lease) => lease.fence());
          resolve(true);
        })
        .catch(() => resolve(false))
        .finally(() => database.loop.cancel(timeout));
    });
  }
}
