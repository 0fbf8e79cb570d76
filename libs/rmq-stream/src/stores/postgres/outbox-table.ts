import { misuse } from '../../core/errors.js';
import { MIB } from '../../core/limits.js';
import {
  type OutboxRow,
  type OutboxRowSelection,
  type OutboxTable,
  type OutboxTopic,
  TOPIC_PREFIX,
} from '../../core/store.js';
import { explainRoleError } from './errors.js';
import type { PostgresClient } from './postgres-client.js';
import { bytesFrom, type Query } from './sql.js';

const PAGE = { rows: 1000, bytes: 4 * MIB };

/**
 * A lower bound for the IDs of a topic's rows, below which a read need not scan deleted ones.
 * Rows commit out of the order of their IDs, so the last ID that was read is no such bound.
 */
interface LowerBound {
  readonly id: bigint;
  /** Every row below `id` is deleted, or belongs to a transaction that is older than `transactionId`. */
  readonly candidate: { readonly id: bigint; readonly transactionId: bigint };
}

export async function deleteOutboxRows(
  query: Query,
  schema: string,
  { topic, ids }: OutboxRowSelection,
): Promise<void> {
  // The range bounds the index scan, whatever the planner does with the list.
  await query(
    `WITH selected AS (SELECT min(id) AS first, max(id) AS last, array_agg(id) AS ids FROM unnest($2::text::bigint[]) id)
    DELETE FROM ${schema}.outbox WHERE topic = $1::bytea
    AND id BETWEEN (SELECT first FROM selected) AND (SELECT last FROM selected) AND id = ANY ((SELECT ids FROM selected)::bigint[])`,
    Buffer.from(topic),
    `{${ids.join()}}`,
  );
}

/** The table of `sendOnCommit`. */
export class PostgresOutbox implements OutboxTable {
  private readonly table: string;
  private readonly lowerBounds = new Map<string, LowerBound>();

  constructor(private readonly client: PostgresClient) {
    this.table = `${client.schema}.outbox`;
  }

  async add(transaction: unknown, topic: string, payload: Buffer): Promise<void> {
    const { database, schema } = this.client;
    await this.client.ready();
    if (database.isOpen?.(transaction) === false) {
      throw misuse(
        'The first argument of sendOnCommit() is not an open transaction, so the message would be sent after a rollback too. ' +
          'Pass the client that your transaction callback receives, not the pool, the DataSource or the root client.',
      );
    }
    const sql = `SELECT ${schema}.add_outbox_row($1::bytea, $2::bytea)`;
    await database.query(transaction, sql, [Buffer.from(topic), payload]).catch((error) => {
      throw explainRoleError(error, schema);
    });
  }

  /** One index probe for each topic. */
  async listTopics(): Promise<OutboxTopic[]> {
    const { schema } = this.client;
    const selectOldest = `SELECT topic, id, created_at FROM ${this.table}`;
    const rows = await this.client.query<{ topic: Uint8Array; id: string | null; age: number }>(
      `WITH RECURSIVE oldest AS (
        (${selectOldest} ORDER BY topic, id LIMIT 1)
        UNION ALL
        SELECT next.* FROM oldest, LATERAL (${selectOldest} WHERE topic > oldest.topic ORDER BY topic, id LIMIT 1) next
      ), unfinished AS (
        SELECT name AS topic FROM ${schema}.queues JOIN ${schema}.lanes ON queue = id WHERE unfinished AND position($1::bytea IN name) = 1
      )
      SELECT topic, id::text, (extract(epoch FROM clock_timestamp() - created_at) * 1000)::float8 AS age
      FROM oldest FULL JOIN unfinished USING (topic)`,
      Buffer.from(TOPIC_PREFIX),
    );
    return rows.map(({ topic, id, age }) => ({
      topic: bytesFrom(topic).toString(),
      oldestRow: id === null ? undefined : { id, ageMs: Math.round(age) },
    }));
  }

  async count(topic: string): Promise<number> {
    const rows = await this.client.query<{ count: number }>(
      `SELECT count(*)::float8 AS count FROM ${this.table} WHERE topic = $1::bytea`,
      Buffer.from(topic),
    );
    return rows[0]!.count;
  }

  async read(topic: string): Promise<OutboxRow[]> {
    const bound = this.lowerBounds.get(topic);
    const rows = await this.client.query<{
      id: string;
      payload: Uint8Array;
      xid: string;
      horizon: string;
    }>(
      `SELECT row_id::text AS id, row_payload AS payload,
        (SELECT txid_current()::text) AS xid, (SELECT txid_snapshot_xmin(txid_current_snapshot())::text) AS horizon
      FROM ${this.client.schema}.read_outbox_page($1::bytea, $2::text::bigint, ${PAGE.rows}, ${PAGE.bytes}) ORDER BY row_id`,
      Buffer.from(topic),
      String(bound?.id ?? 0),
    );
    const [first] = rows;
    if (!first) {
      // A restored database may use lower IDs again.
      this.lowerBounds.delete(topic);
      return bound ? this.read(topic) : [];
    }
    const candidate = { id: BigInt(first.id), transactionId: BigInt(first.xid) };
    if (!bound) {
      this.lowerBounds.set(topic, { id: 0n, candidate });
    } else if (bound.candidate.transactionId < BigInt(first.horizon)) {
      const id = candidate.id < bound.candidate.id ? candidate.id : bound.candidate.id;
      this.lowerBounds.set(topic, { id, candidate });
    }
    return rows.map(({ id, payload }) => ({ id, payload: bytesFrom(payload) }));
  }
}
