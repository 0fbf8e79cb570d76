import { randomUUID } from 'node:crypto';
import { RmqStreamError } from '../../core/errors.js';
import { StallMeter } from '../../core/stall-meter.js';
import type {
  CheckpointStore,
  Lease,
  OutboxTable,
  Sharing,
  TransactionHost,
} from '../../core/store.js';
import { quote, shellWord } from '../../core/text.js';
import { atMost, ignore } from '../../core/waiting.js';
import { invalidOptions, validate } from '../../options/validate.js';
import { fromPg } from './adapters/pg.js';
import { RECOVERY_SETTING } from './functions.js';
import { migrationSql } from './migrations.js';
import { PostgresOutbox } from './outbox-table.js';
import { ownPool } from './own-pool.js';
import { takePermits } from './permits.js';
import { PostgresClient } from './postgres-client.js';
import { PostgresLease } from './postgres-lease.js';
import { bytesFrom, encodeSlices, quoteIdentifier, selectSlices } from './sql.js';
import { DEFAULT_SCHEMA, optionsSchema, type PostgresStoreOptions } from './store-options.js';

/** How long leases allow for a blocked event loop, and the most that they grow by. */
const STALL_MEMORY = 600_000;

/** A store that replicas share, and in whose transactions the app's own writes run. */
export class PostgresStore implements CheckpointStore {
  readonly transactional = true;
  readonly location: string;
  readonly cliFlags: string;
  readonly outbox: OutboxTable;
  readonly sharing: Sharing = {
    orphanedLanes: (queue) => this.findLanes(queue, 'unfinished AND expires_at < now()'),
    permit: (...args) => takePermits(this.client, ...args),
    attend: (group, member) => this.attend(group, member),
    leave: async (group, member) => {
      await this.client.query(
        `DELETE FROM ${this.s}.members WHERE "group" = $1::bytea AND member = $2::text`,
        Buffer.from(group),
        member,
      );
    },
  };

  private readonly client: PostgresClient;
  private readonly own: ReturnType<typeof ownPool> | undefined;
  private readonly s: string;
  private readonly configuredLease: number;
  /** Whether the app's ORM is behind it, whose `TransactionHost` its transactions can then go through. */
  private readonly joinsHost: boolean;
  private meter: StallMeter | undefined;
  private readonly leases = new Map<string, PostgresLease>();
  private renewal: NodeJS.Timeout | undefined;
  private failingSince: number | undefined;

  constructor(options: PostgresStoreOptions) {
    const { connectionString, pool, database, schema, lease, migrate } = validate(
      optionsSchema,
      options,
      'PostgresStore',
    );
    this.s = quoteIdentifier(schema);
    this.own = connectionString ? ownPool(connectionString) : undefined;
    this.client = new PostgresClient(this.own ?? database ?? fromPg(pool!), this.s, migrate);
    this.outbox = new PostgresOutbox(this.client);
    this.location = `PostgreSQL schema ${this.s}`;
    const isPublic =
      connectionString &&
      URL.canParse(connectionString) &&
      !new URL(connectionString).password &&
      !/password/i.test(connectionString);
    this.cliFlags = `--postgres ${isPublic ? shellWord(connectionString) : '"$RMQ_STREAM_POSTGRES_URL"'} --schema ${shellWord(schema)}`;
    this.configuredLease = lease;
    this.joinsHost = database !== undefined;
  }

  /** The SQL that takes a schema from version `from` (default 0, none) to this release's. */
  static migrationSql({
    schema = DEFAULT_SCHEMA,
    from = 0,
  }: { schema?: string; from?: number } = {}): string {
    const quoted = quoteIdentifier(schema);
    return `${from === 0 ? `CREATE SCHEMA IF NOT EXISTS ${quoted};\n` : ''}${migrationSql(quoted, from)}`;
  }

  async acquire(queue: string, lane: number): Promise<Lease | undefined> {
    this.meter ??= new StallMeter(STALL_MEMORY);
    const { s, leaseMs, client } = this;
    const id = await this.idOf(queue);
    const owner = randomUUID();
    const which = `queue = ${id} AND lane = ${Math.trunc(lane)}`;
    await client.query(
      `INSERT INTO ${s}.lanes (queue, lane) SELECT ${id}, $1::int WHERE NOT EXISTS (SELECT FROM ${s}.lanes WHERE ${which}) ON CONFLICT DO NOTHING`,
      lane,
    );
    const [row] = await client.query<{ clock: string; token: string }>(
      `UPDATE ${s}.lanes SET owner = '${owner}', unfinished = true, expires_at = now() + interval '${leaseMs} ms'
      WHERE (queue, lane) IN (SELECT queue, lane FROM ${s}.lanes WHERE ${which} AND expires_at < now() FOR UPDATE SKIP LOCKED)
        AND set_config('${RECOVERY_SETTING}', 'on', true) = 'on'
      RETURNING coalesce(last_commit, '') AS token, (SELECT max(clock) FROM ${s}.lanes WHERE queue = ${id})::text AS clock`,
    );
    if (!row) return undefined;
    const onRelease = async (): Promise<void> => {
      if (this.leases.delete(owner) && this.leases.size === 0) await client.unreserve();
    };
    const lease = new PostgresLease(
      client,
      { queue: id, lane, owner, getLeaseMs: () => this.leaseMs },
      Number(row.clock),
      row.token,
      onRelease,
    );
    this.leases.set(owner, lease);
    this.keepConnection();
    this.scheduleRenewal();
    return lease;
  }

  /** Throws unless the host's transactions are this store's client's, in its database. */
  async checkHost(host: TransactionHost): Promise<void> {
    const { database } = this.client;
    await this.client.ready();
    const look = async (): Promise<void> =>
      void (await database.query(host.tx, `SELECT version FROM ${this.s}.version`, []))[0]!.version;
    if (
      this.joinsHost &&
      (await host.withTransaction('REQUIRES_NEW', {}, look).then(() => true, ignore))
    )
      return;
    throw invalidOptions([
      'checkpoint.store: services that use @nestjs-cls/transactional would write outside the checkpoint. Give the PostgresStore their client, as in database: fromTypeOrm(dataSource)',
    ]);
  }

  getStallReason(): string | undefined {
    return this.client.transactionSlots.getStallReason();
  }

  lanes(queue: string): Promise<number[]> {
    return this.findLanes(queue, 'true');
  }

  async peek(queue: string, key: string): Promise<Buffer | undefined> {
    return (await this.peekMany(queue, [key]))[0];
  }

  async peekMany(queue: string, keys: string[]): Promise<(Buffer | undefined)[]> {
    const values = new Array<Buffer | undefined>(keys.length).fill(undefined);
    // Handlers that look state up may be holding all of the pool's connections.
    const rows = await this.client.urgentQuery<{ n: number; value: Uint8Array }>(
      `SELECT n, value FROM ${selectSlices(this.s, 2)} k, LATERAL (
        SELECT value FROM ${this.s}.data WHERE queue = (SELECT id FROM ${this.s}.queues WHERE name = $1::bytea) AND lane = 0 AND key = k.key LIMIT 1) found`,
      Buffer.from(queue),
      ...encodeSlices(keys),
    );
    for (const { n, value } of rows) values[n - 1] = bytesFrom(value);
    return values;
  }

  async erase(queue: string): Promise<void> {
    const id = await this.idOf(queue);
    await this.client.transaction(async (query) => {
      const rows = await query<{ live: boolean }>(
        `DELETE FROM ${this.s}.lanes WHERE queue = ${id} RETURNING expires_at > now() AS live`,
      );
      if (rows.some(({ live }) => live))
        throw new RmqStreamError('STORE_UNAVAILABLE', `The store of ${quote(queue)} is in use.`);
      for (const table of ['ids', 'data'])
        await query(`DELETE FROM ${this.s}.${table} WHERE queue = ${id}`);
    });
  }

  async close(): Promise<void> {
    clearTimeout(this.renewal);
    this.meter?.stop();
    this.renewal = this.meter = undefined;
    this.leases.clear();
    this.client.transactionSlots.close();
    await this.client.unreserve();
    await this.own?.close();
  }

  /**
   * A handler that blocks the event loop past the lease would lose it on every replica in turn. So
   * after such a stall this replica asks for longer, and the work commits when it comes back.
   */
  private get leaseMs(): number {
    const stall = this.meter?.stall ?? 0;
    const extra = 4 * stall > this.configuredLease ? Math.min(2 * stall + 2000, STALL_MEMORY) : 0;
    return this.configuredLease + Math.round(extra);
  }

  /** A pool of unknown size gives one up only once the user's work runs in transactions. */
  private keepConnection(): void {
    if ((this.client.database.poolSize ?? 0) > 2) this.client.reserve().catch(ignore);
  }

  private async idOf(queue: string): Promise<number> {
    const name = Buffer.from(queue);
    for (;;) {
      const [row] = await this.client.query<{ id: number }>(
        `SELECT id FROM ${this.s}.queues WHERE name = $1::bytea`,
        name,
      );
      if (row) return Number(row.id);
      await this.client.query(
        `INSERT INTO ${this.s}.queues (name) VALUES ($1::bytea) ON CONFLICT DO NOTHING`,
        name,
      );
    }
  }

  private async findLanes(queue: string, condition: string): Promise<number[]> {
    const rows = await this.client.query<{ lane: number }>(
      `SELECT lane FROM ${this.s}.lanes JOIN ${this.s}.queues ON id = queue WHERE name = $1::bytea AND ${condition} ORDER BY lane`,
      Buffer.from(queue),
    );
    return rows.map(({ lane }) => lane);
  }

  private async attend(group: string, member: string): Promise<{ rank: number; size: number }> {
    const others = await this.client.urgentQuery<{ member: string }>(
      `WITH present AS (
        INSERT INTO ${this.s}.members VALUES ($1::bytea, $2::text, now() + interval '${this.leaseMs} ms')
        ON CONFLICT ("group", member) DO UPDATE SET expires_at = excluded.expires_at
      ), gone AS (
        DELETE FROM ${this.s}.members WHERE "group" = $1::bytea AND member <> $2::text AND expires_at < now() - interval '1 hour'
      )
      SELECT member FROM ${this.s}.members WHERE "group" = $1::bytea AND member <> $2::text AND expires_at > now()`,
      Buffer.from(group),
      member,
    );
    return { rank: others.filter((it) => it.member < member).length, size: others.length + 1 };
  }

  private scheduleRenewal(): void {
    this.renewal ??= setTimeout(() => {
      void this.keepLeases().finally(() => {
        this.renewal = undefined;
        if (this.leases.size > 0) this.scheduleRenewal();
      });
    }, this.configuredLease / 5).unref();
  }

  /** A replica that is cut off cannot hear of a takeover, and its successor waits for it to let go. */
  private async keepLeases(): Promise<void> {
    const startedAt = performance.now();
    const renewal = this.renew().then(() => true);
    if (await atMost(this.leaseMs, renewal)) this.failingSince = undefined;
    // One failure may only mean that this process was busy.
    else if (this.failingSince === undefined) this.failingSince = startedAt;
    else if (performance.now() - this.failingSince > this.leaseMs) {
      this.failingSince = undefined;
      for (const lease of this.leases.values()) lease.fence('it gave its messages back');
    }
  }

  /** A lane that is locked is committing, which renews it too. */
  private async renew(): Promise<void> {
    const leases = [...this.leases];
    if (leases.length === 0) return;
    this.keepConnection();
    const rows = await this.client.urgentQuery<{ owner: string }>(
      `WITH renewed AS (
        UPDATE ${this.s}.lanes SET expires_at = now() + interval '${this.leaseMs} ms'
        WHERE (queue, lane) IN (SELECT queue, lane FROM ${this.s}.lanes WHERE owner = ANY ($1::text::uuid[]) FOR NO KEY UPDATE SKIP LOCKED)
      )
      SELECT owner::text FROM ${this.s}.lanes WHERE owner = ANY ($1::text::uuid[])`,
      `{${leases.map(([owner]) => owner).join()}}`,
    );
    const held = new Set(rows.map(({ owner }) => owner));
    for (const [owner, lease] of leases)
      if (!held.has(owner) && this.leases.has(owner)) lease.fence();
  }
}
