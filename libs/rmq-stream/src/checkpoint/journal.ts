import { randomUUID } from 'node:crypto';
import { hasCode } from '../core/errors.js';
import type { HealthReporter } from '../core/health.js';
import { pagesOf } from '../core/pages.js';
import { Retrier } from '../core/retrier.js';
import { deserialize, serialize } from '../core/serial.js';
import type {
  Commit,
  Entry,
  IdWrite,
  Lease,
  Rejection,
  StoreTransaction,
  TransactionCommit,
  TransactionFailure,
  TransactionOptions,
} from '../core/store.js';
import { describe } from '../core/text.js';
import { abortable, ignore } from '../core/waiting.js';
import { KEYS, type Meta, rangeOf, type Section } from './keys.js';

export type Change = Omit<Commit, 'token' | 'clock'>;

interface PendingWrite {
  change?: Change;
  readonly done: Promise<Rejection | undefined>;
}

const LAZY_WAIT = 200;
/** The clock advances in steps, so an ID can be this much younger than its stamp says. */
const MAX_CLOCK_STEP_MS = 2000;

/**
 * The only writer of a lease. Writes keep their order and share store commits, and a store that
 * fails is tried until it works. Calls reject only once the lease has ended.
 */
export class Journal {
  /** Milliseconds that the source has spent consuming. */
  clock: number;
  /** Whether a checkpoint has been committed under this lease. */
  hasCheckpoints = false;
  private recordCount = 0;
  private notes = new Map<string, Buffer | undefined>();
  /** The write that will take the notes, while it waits for its turn. */
  private next: PendingWrite | undefined;
  private last: Promise<unknown> = Promise.resolve();
  private flushed: Promise<void> | undefined;
  private lazy: NodeJS.Timeout | undefined;
  private notedIds: Map<string, IdWrite> | undefined;

  private constructor(
    private readonly lease: Lease,
    readonly meta: Meta,
    private readonly health: HealthReporter,
    private readonly end: AbortController,
  ) {
    this.clock = lease.clock;
  }

  static async open(lease: Lease, health: HealthReporter, end: AbortController): Promise<Journal> {
    const [stored] = await lease.read([KEYS.meta]);
    const meta = stored ? deserialize<Meta>(stored) : { id: randomUUID(), commits: 0, sequence: 0 };
    return new Journal(lease, meta, health, end);
  }

  readIds(keys: string[]): Promise<(string | undefined)[]> {
    return this.persist('store read', () => this.lease.readIds(keys));
  }

  read(keys: string[]): Promise<(Buffer | undefined)[]> {
    return this.persist('store read', () => this.lease.read(keys));
  }

  async get<T>(key: string): Promise<T | undefined> {
    const [bytes] = await this.read([key]);
    return bytes && deserialize<T>(bytes);
  }

  scan(after: string, before: string, limit: number): Promise<Entry[]> {
    return this.persist('store read', () => this.lease.scan(after, before, limit));
  }

  async *section(section: Section, pageSize: number): AsyncGenerator<Entry> {
    for await (const page of this.pages(section, pageSize)) yield* page;
  }

  pages(section: Section, pageSize: number): AsyncGenerator<Entry[]> {
    const [start, before] = rangeOf(section);
    return pagesOf(start, (after) => this.scan(after, before, pageSize));
  }

  async *entries<T>(section: Section): AsyncGenerator<[key: string, value: T]> {
    for await (const [key, bytes] of this.section(section, 8)) yield [key, deserialize<T>(bytes)];
  }

  /** Unlike the other calls, it is not tried again. */
  beginTransaction(options: TransactionOptions): Promise<StoreTransaction> {
    return this.lease.begin!(options);
  }

  /** Returns the key for the next commit record. Keys sort in the order of the calls. */
  createRecordKey(): string {
    return KEYS.commitRecord(this.recordCount++);
  }

  /** Runs beside the journal's own writes, and shares no key with them. */
  commitTransaction(
    transaction: StoreTransaction,
    change: Omit<TransactionCommit, 'clock'>,
  ): Promise<Rejection | TransactionFailure | undefined> {
    const commit = { ...change, clock: Math.floor(this.clock) };
    return this.persist('store', () => transaction.commit(commit));
  }

  /** Shares a write with the notes that are waiting. */
  commit(change: Change): Promise<Rejection | undefined> {
    if (this.next?.change) this.next = undefined;
    const write = this.schedule();
    write.change = change;
    this.hasCheckpoints = true;
    return write.done;
  }

  /** Resolves once the values are durable, together. */
  async put(values: Record<string, unknown>): Promise<void> {
    for (const [key, value] of Object.entries(values)) this.note(key, value);
    await this.flush();
  }

  /** Writes with the next commit. */
  note(key: string, value: unknown): void {
    this.notes.set(key, serialize(value));
  }

  /** Deletes with the next commit, or shortly. */
  forget(key: string): void {
    this.notes.set(key, undefined);
    this.lazy ??= setTimeout(() => void this.flush().catch(ignore), LAZY_WAIT).unref();
  }

  /** Records an ID that nothing else writes, shortly. Those that are noted together share a commit. */
  noteId(key: string): void {
    if (!this.notedIds) {
      const ids = (this.notedIds = new Map<string, IdWrite>());
      const write = async (): Promise<void> => {
        this.notedIds = undefined;
        // A shared store refuses those that it has already.
        while (ids.size > 0) {
          const rejection = await this.write({
            ids: [...ids.values()],
            writes: new Map(),
          });
          if (!rejection) return;
          for (const known of rejection.keys) ids.delete(known);
        }
      };
      this.inTurn(write).catch(ignore);
    }
    this.notedIds.set(key, { key, value: '1', previous: undefined });
  }

  /** Counts time spent consuming. Replicas that share the IDs count the same time, so theirs is not added. */
  consumed(ms: number): void {
    this.clock = Math.max(this.clock + ms, this.lease.clock);
  }

  /** Makes everything given so far durable, the clock included. Calls return in their order, even if one has to write again. */
  flush(): Promise<void> {
    const write = async (): Promise<void> => {
      while (await this.schedule().done);
    };
    return (this.flushed = Promise.all([this.flushed, write()]).then(ignore));
  }

  /** Deletes the IDs that were recorded more than `retention` of consuming ago. */
  async prune(retention: number): Promise<void> {
    // Another replica may stamp IDs with a clock that is this far behind.
    const lag = Math.min(retention / 20, 30_000);
    if (this.clock - this.lease.clock > lag) await this.flush();
    const before = Math.floor(this.clock - retention - lag - MAX_CLOCK_STEP_MS);
    if (before <= 0) return;
    while (await this.inTurn(() => this.persist('store', () => this.lease.prune(before))));
  }

  private schedule(): PendingWrite {
    if (this.next) return this.next;
    const write: PendingWrite = {
      done: this.inTurn(() => {
        if (this.next === write) this.next = undefined;
        return this.write(write.change);
      }),
    };
    return (this.next = write);
  }

  private inTurn<T>(work: () => Promise<T>): Promise<T> {
    const result = this.last.then(work);
    this.last = result.catch(ignore);
    return result;
  }

  private async write(change: Change | undefined): Promise<Rejection | undefined> {
    const { notes } = this;
    this.notes = new Map();
    clearTimeout(this.lazy);
    this.lazy = undefined;

    const commits = this.meta.commits + 1;
    const writes = (change?.writes ?? new Map()) as Map<string, Buffer | undefined>;
    for (const [key, value] of notes) writes.set(key, value);
    writes.set(KEYS.meta, serialize({ ...this.meta, commits }));
    const commit = {
      ids: [],
      ...change,
      token: randomUUID(),
      clock: Math.floor(this.clock),
      writes,
    };
    const rejection = await this.persist('store', () => this.lease.commit(commit));
    if (rejection) this.notes = new Map([...notes, ...this.notes]);
    else this.meta.commits = commits;
    return rejection;
  }

  private async persist<T>(topic: string, operation: () => Promise<T>): Promise<T> {
    const { signal } = this.end;
    let retrier: Retrier | undefined;
    for (;;) {
      try {
        signal.throwIfAborted();
        const result = await abortable(operation(), signal);
        retrier?.succeeded();
        return result;
      } catch (error) {
        if (hasCode(error, 'STORE_FENCED', 'STORE_MISMATCH')) this.end.abort(error);
        if (signal.aborted) retrier?.giveUp();
        signal.throwIfAborted();
        await (retrier ??= new Retrier(this.health, topic)).failed(describe(error), signal);
      }
    }
  }
}
