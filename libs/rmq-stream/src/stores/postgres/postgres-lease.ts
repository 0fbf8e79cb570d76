import { RmqStreamError } from '../../core/errors.js';
import type {
  Commit,
  Entry,
  Lease,
  Rejection,
  StoreTransaction,
  TransactionOptions,
} from '../../core/store.js';
import { atMost } from '../../core/waiting.js';
import { CHANGE_ARGUMENTS, decodeRejection, encodeChange } from './change.js';
import { type LeaseIdentity, LeaseTransaction } from './lease-transaction.js';
import { deleteOutboxRows } from './outbox-table.js';
import { type PostgresClient, Refused } from './postgres-client.js';
import { bytesFrom, encodeSlices, type Query, selectSlices } from './sql.js';

type Stored = { key: Uint8Array; value: Uint8Array };

const PRUNE_ROWS = 5000;

export class PostgresLease implements Lease {
  private readonly loss = new AbortController();
  readonly lost: AbortSignal = this.loss.signal;
  private readonly s: string;

  constructor(
    private readonly client: PostgresClient,
    private readonly identity: LeaseIdentity,
    public clock: number,
    /** The token of the lane's last commit. A database that has another has gone back in time. */
    private lastCommit: string,
    private readonly onRelease: () => Promise<void>,
  ) {
    this.s = client.schema;
  }

  fence(outcome = 'another replica took over'): RmqStreamError {
    const text = `This replica did not reach PostgreSQL for ${this.identity.getLeaseMs()} ms, so ${outcome}`;
    this.loss.abort(new RmqStreamError('STORE_FENCED', text));
    return this.lost.reason as RmqStreamError;
  }

  readIds(keys: string[]): Promise<(string | undefined)[]> {
    return this.lookUp(`${this.s}.ids t WHERE t.queue = ${this.identity.queue}`, keys);
  }

  async read(keys: string[]): Promise<(Buffer | undefined)[]> {
    const values = await this.lookUp<Uint8Array>(`${this.s}.data t WHERE ${this.ownRows}`, keys);
    return values.map((it) => it && bytesFrom(it));
  }

  async scanIds(after: string, limit: number): Promise<[string, string][]> {
    const rows = await this.client.query<{ key: Uint8Array; value: string }>(
      `SELECT key, value FROM ${this.s}.ids WHERE queue = ${this.identity.queue} AND key > $1::bytea ORDER BY key LIMIT $2::int`,
      Buffer.from(after),
      limit,
    );
    return rows.map(({ key, value }) => [bytesFrom(key).toString(), value]);
  }

  async scan(after: string, before: string, limit: number): Promise<Entry[]> {
    const rows = await this.client.query<Stored>(
      `SELECT key, value FROM ${this.s}.data WHERE ${this.ownRows} AND key > $1::bytea AND key < $2::bytea ORDER BY key LIMIT $3::int`,
      Buffer.from(after),
      Buffer.from(before),
      limit,
    );
    return rows.map(({ key, value }) => [bytesFrom(key).toString(), bytesFrom(value)]);
  }

  async begin(options: TransactionOptions): Promise<StoreTransaction> {
    const transaction = await this.client.beginHandlerTransaction(options);
    return new LeaseTransaction(transaction, this.client, this.identity, () => this.fence());
  }

  async commit(commit: Commit): Promise<Rejection | undefined> {
    try {
      await this.client.transaction((query) => this.write(query, commit));
    } catch (error) {
      if (!(error instanceof Refused)) throw error;
      if (error.rejection) return error.rejection;
    }
    this.lastCommit = commit.token;
    return undefined;
  }

  async prune(clock: number): Promise<boolean> {
    const rows = await this.client.urgentQuery<{ count: number }>(
      `WITH gone AS (
        DELETE FROM ${this.s}.ids WHERE ctid = ANY (ARRAY(
          SELECT ctid FROM ${this.s}.ids WHERE queue = ${this.identity.queue} AND clock >= 0 AND clock < $1::text::bigint
          ORDER BY clock LIMIT ${PRUNE_ROWS} FOR UPDATE SKIP LOCKED))
        RETURNING 1)
      SELECT count(*)::int FROM gone`,
      String(clock),
    );
    return rows[0]!.count === PRUNE_ROWS;
  }

  async release(finished: boolean): Promise<void> {
    const sql = `UPDATE ${this.s}.lanes SET owner = NULL, expires_at = '-infinity', unfinished = ${!finished} WHERE ${this.ownLane}`;
    // If this fails, the lease runs out.
    await atMost(1000, this.client.urgentQuery(sql));
    await this.onRelease();
  }

  private get ownRows(): string {
    return `queue = ${this.identity.queue} AND lane = ${this.identity.lane}`;
  }

  private get ownLane(): string {
    return `${this.ownRows} AND owner = '${this.identity.owner}'`;
  }

  private async lookUp<Value>(from: string, keys: string[]): Promise<(Value | undefined)[]> {
    const values = new Array<Value | undefined>(keys.length).fill(undefined);
    // LIMIT keeps it one index probe for each key, whatever the statistics say.
    const rows = await this.client.query<{ n: number; value: Value }>(
      `SELECT n, value FROM ${selectSlices(this.s, 1)} k, LATERAL (SELECT value FROM ${from} AND t.key = k.key LIMIT 1) found`,
      ...encodeSlices(keys),
    );
    for (const { n, value } of rows) values[n - 1] = value;
    return values;
  }

  /** Waits for a commit that is still under way. */
  private async isCommitted(query: Query, token: string): Promise<boolean> {
    const [own] = await query<{ token: string }>(
      `SELECT coalesce(last_commit, '') AS token FROM ${this.s}.lanes WHERE ${this.ownLane} FOR NO KEY UPDATE`,
    );
    if (!own) throw this.fence();
    if (own.token === token || own.token === this.lastCommit) return own.token === token;
    throw createLostCommitError();
  }

  /** It first locks the lane's row, which is the fence, and writes nothing unless it gets that. */
  private async write(query: Query, commit: Commit): Promise<void> {
    const { token, clock, expectedKeys = [], outboxRows } = commit;
    const { s, ownRows } = this;
    const { queue, lane, getLeaseMs } = this.identity;
    const leaseMs = getLeaseMs();
    // The statement's snapshot is older than the deletions of the function that it calls.
    const countExpected = `SELECT count(*)::int FROM ${selectSlices(s, 9)} k, LATERAL (SELECT FROM ${s}.data WHERE ${ownRows} AND key = k.key LIMIT 1) found`;
    const hasExpectedKeys = expectedKeys.length > 0;
    const [row] = await query<{ clock: string; written: string | null; found: number }>(
      `WITH fence AS (
        UPDATE ${s}.lanes SET last_commit = $7::text, expires_at = clock_timestamp() + interval '${leaseMs} ms',
          clock = greatest(${clock}, (SELECT max(clock) FROM ${s}.lanes WHERE queue = ${queue}))
        WHERE ${this.ownLane} AND coalesce(last_commit, '') = $8::text AND $7::text <> $8::text RETURNING clock
      )
      SELECT clock::text, (${hasExpectedKeys ? countExpected : '0'}) AS found,
        ${s}.write_change(${queue}, ${lane}, ${leaseMs}, clock, ${CHANGE_ARGUMENTS}) AS written FROM fence`,
      ...encodeChange(commit),
      token,
      this.lastCommit,
      ...(hasExpectedKeys ? encodeSlices(expectedKeys) : []),
    );
    if (!row) {
      if (await this.isCommitted(query, token)) throw new Refused(undefined);
      throw new RmqStreamError('STORE_UNAVAILABLE', 'PostgreSQL changed the lane during a commit');
    }
    if (row.found < expectedKeys.length) {
      throw createLostCommitError();
    }
    this.clock = Math.max(this.clock, Number(row.clock));
    const rejection = decodeRejection(commit, row.written);
    if (rejection) {
      throw new Refused(rejection);
    }
    if (outboxRows) {
      await deleteOutboxRows(query, s, outboxRows);
    }
  }
}

function createLostCommitError(): RmqStreamError {
  return new RmqStreamError(
    'STORE_MISMATCH',
    'PostgreSQL has lost commits that it had confirmed. It was restored, or failed over to a standby that was behind',
  );
}
