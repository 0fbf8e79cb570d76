import { RmqStreamError } from '../core/errors.js';
import type {
  CheckpointStore,
  Commit,
  Lease,
  OutboxTable,
  Rejection,
  Sharing,
  StoreChange,
  StoreTransaction,
  TransactionFailure,
  TransactionOptions,
} from '../core/store.js';
import { childOf, onAbort } from '../core/waiting.js';
import type { AppTransaction, HarnessDatabase } from './harness-database.js';

interface Lane {
  owned: boolean;
  unfinished: boolean;
  /** That of the last commit. */
  token?: string;
  readonly entries: Map<string, Buffer>;
}

interface QueueData {
  clock: number;
  readonly ids: Map<string, { value: string; clock: number }>;
  readonly lanes: Map<number, Lane>;
  /** The live replicas, for a queue with partitions. */
  readonly members: Set<string>;
}

/** What survives the app. */
export type MemoryDisk = Map<string, QueueData>;

function range<T>(
  entries: Map<string, T>,
  after: string,
  before: string | undefined,
  limit: number,
): [string, T][] {
  const compare = (a: string, b: string): number => Buffer.compare(Buffer.from(a), Buffer.from(b));
  return [...entries]
    .filter(
      ([key]) => compare(key, after) > 0 && (before === undefined || compare(key, before) < 0),
    )
    .sort(([a], [b]) => compare(a, b))
    .slice(0, limit);
}

/** One app's view of a `MemoryDisk`. Closing it is as abrupt as the app's death. */
export class MemoryStore implements CheckpointStore {
  readonly location = 'memory';
  readonly transactional: boolean;
  readonly sharing: Sharing | undefined;
  readonly outbox: OutboxTable | undefined;
  private readonly closed = new AbortController();

  constructor(
    private readonly disk: MemoryDisk,
    private readonly database?: HarnessDatabase,
    shared = false,
  ) {
    this.sharing = shared ? this.share() : undefined;
    this.transactional = database !== undefined;
    this.outbox = database?.outbox;
  }

  acquire(queue: string, number: number): Promise<Lease | undefined> {
    const data = this.dataOf(queue);
    const lane: Lane = data.lanes.get(number) ?? {
      owned: false,
      unfinished: false,
      entries: new Map(),
    };
    if (lane.owned) return Promise.resolve(undefined);

    data.lanes.set(number, lane);
    lane.owned = lane.unfinished = true;
    const loss = childOf(this.closed.signal);
    onAbort(loss.signal, () => (lane.owned = false));
    const later = async <T>(work: () => T): Promise<Awaited<T>> => {
      await new Promise(setImmediate);
      loss.signal.throwIfAborted();
      return await work();
    };
    // The reply takes a turn of its own, in which the app may die.
    const commitLater = <T>(commit: () => Promise<T>): Promise<T> =>
      later(commit).then((result) => later(() => result));
    const begin = async (options: TransactionOptions): Promise<StoreTransaction> => {
      const transaction = await this.database!.begin(options);
      return {
        ...transaction,
        commit: (change) =>
          commitLater(() => this.commitTransaction(transaction, change, data, lane)),
      };
    };
    return Promise.resolve({
      get clock() {
        return data.clock;
      },
      lost: loss.signal,
      readIds: (keys) => later(() => keys.map((key) => data.ids.get(key)?.value)),
      scanIds: (after, limit) =>
        later(() =>
          range(data.ids, after, undefined, limit).map(([key, { value }]) => [key, value] as const),
        ),
      read: (keys) => later(() => keys.map((key) => lane.entries.get(key))),
      scan: (after, before, limit) => later(() => range(lane.entries, after, before, limit)),
      begin: this.database && begin,
      commit: (commit) => commitLater(() => this.commit(commit, data, lane)),
      prune: (clock) =>
        later(() => {
          for (const [key, id] of data.ids) if (id.clock < clock) data.ids.delete(key);
          return false;
        }),
      release(finished) {
        if (!loss.signal.aborted) lane.unfinished = !finished;
        return Promise.resolve(
          loss.abort(new RmqStreamError('STORE_FENCED', 'The lease was released')),
        );
      },
    });
  }

  lanes(queue: string): Promise<number[]> {
    return Promise.resolve([...(this.disk.get(queue)?.lanes.keys() ?? [])]);
  }

  peek(queue: string, key: string): Promise<Buffer | undefined> {
    return Promise.resolve(this.disk.get(queue)?.lanes.get(0)?.entries.get(key));
  }

  erase(queue: string): Promise<void> {
    const inUse = [...(this.disk.get(queue)?.lanes.values() ?? [])].some(({ owned }) => owned);
    if (inUse)
      return Promise.reject(new RmqStreamError('STORE_UNAVAILABLE', 'The store is in use.'));
    this.disk.delete(queue);
    return Promise.resolve();
  }

  close(): Promise<void> {
    this.closed.abort(new RmqStreamError('STORE_FENCED', 'The store was closed'));
    return Promise.resolve();
  }

  private dataOf(queue: string): QueueData {
    if (!this.disk.has(queue))
      this.disk.set(queue, { clock: 0, ids: new Map(), lanes: new Map(), members: new Set() });
    return this.disk.get(queue)!;
  }

  private share(): Sharing {
    return {
      orphanedLanes: (queue) => {
        const lanes = [...this.dataOf(queue).lanes];
        return Promise.resolve(
          lanes.flatMap(([number, it]) => (it.unfinished && !it.owned ? number : [])),
        );
      },
      attend: (group, member) => {
        const { members } = this.dataOf(group);
        if (!members.has(member)) onAbort(this.closed.signal, () => members.delete(member));
        if (!this.closed.signal.aborted) members.add(member);
        return Promise.resolve({ rank: [...members].indexOf(member), size: members.size });
      },
      leave: (group, member) => Promise.resolve(void this.dataOf(group).members.delete(member)),
    };
  }

  private async commit(
    commit: Commit,
    data: QueueData,
    lane: Lane,
  ): Promise<Rejection | undefined> {
    if (lane.token === commit.token) return undefined;
    const rejection = this.findRejection(commit, data);
    if (rejection) return rejection;
    lane.token = commit.token;
    applyChange(commit, data, lane);
    if (commit.outboxRows) await this.database!.deleteOutboxRows(commit.outboxRows);
    return undefined;
  }

  private async commitTransaction(
    transaction: AppTransaction,
    change: StoreChange,
    data: QueueData,
    lane: Lane,
  ): Promise<Rejection | TransactionFailure | undefined> {
    const failure = this.findRejection(change, data) ?? (await transaction.commit());
    if (!failure) applyChange(change, data, lane);
    void transaction.rollBack();
    return failure;
  }

  private findRejection({ ids }: StoreChange, data: QueueData): Rejection | undefined {
    const keys = ids.flatMap(({ key, previous }) =>
      this.sharing && data.ids.has(key) && data.ids.get(key)!.value !== previous ? key : [],
    );
    return keys.length > 0 ? { kind: 'ids', keys } : undefined;
  }
}

function applyChange(
  { clock, ids, writes }: StoreChange,
  data: QueueData,
  { entries }: Lane,
): void {
  data.clock = Math.max(data.clock, clock);
  for (const { key, value } of ids) data.ids.set(key, { value, clock: data.clock });
  for (const [key, value] of writes) {
    if (value) entries.set(key, value);
    else entries.delete(key);
  }
}
