import type { Permits } from '../../core/store.js';
import { digest } from '../../core/text.js';
import type { PostgresClient } from './postgres-client.js';

/** Replicas take turns, so that each counts the permits of all the others. */
export function takePermits(
  client: PostgresClient,
  name: string,
  max: number,
  count: number,
  ms: number,
): Promise<Permits> {
  const table = `${client.schema}.permits`;
  return client.transaction(async (query) => {
    await query(
      'SELECT 1 AS one FROM pg_advisory_xact_lock(hashtext($1::text), 0)',
      `${table} ${digest(name, 22)}`,
    );
    const [row] = await query<{ granted: number; wait: number }>(
      `WITH gone AS (
        DELETE FROM ${table} WHERE name = $1::bytea AND expires_at <= statement_timestamp()
      ), alive AS (
        SELECT least($3::int, greatest(0, $2::int - coalesce(sum(count), 0)))::int AS granted, min(expires_at) AS next
        FROM ${table} WHERE name = $1::bytea AND expires_at > statement_timestamp()
      ), added AS (
        INSERT INTO ${table} SELECT $1::bytea, clock_timestamp() + $4::float8 * interval '1 ms', granted FROM alive WHERE granted > 0
      )
      SELECT granted, coalesce(extract(epoch FROM next - clock_timestamp()) * 1000, 0)::float8 AS wait FROM alive`,
      Buffer.from(name),
      max,
      count,
      ms,
    );
    return { granted: row!.granted, waitMs: row!.wait };
  });
}
