// The SQL functions of schema version 3. PostgreSQL caches their plans, also behind a pooler that
// allows no prepared statement. They run with the caller's privileges. Released ones never change.

/** The cursor that `begin_transaction` opens fails at COMMIT, on this undefined setting. So only the store, which closes it first, can commit. */
export const GUARD_SETTING = 'rmq_stream.the_checkpoint_commits_this_transaction';
export const GUARD_CURSOR = 'rmq_stream_guard';
/** A replica that can recover commit records sets this while it acquires a lane. */
export const RECOVERY_SETTING = 'rmq_stream.recovers_commit_records';

const LOCK_TIMEOUT_MS = 5000;

/** Returns the statements that create the functions in the quoted `schema`. */
export function listFunctionStatements(schema: string): string[] {
  const inSchema = `LANGUAGE plpgsql SET search_path = ${schema}, pg_temp`;
  // A cached plan must still be right when a table has grown.
  const withIndexPlans = `${inSchema} SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off`;
  return [
    `CREATE OR REPLACE FUNCTION ${schema}.slice(blob bytea, offsets integer[], n integer) RETURNS bytea LANGUAGE sql IMMUTABLE AS $$
  SELECT substring(blob FROM offsets[n] FOR offsets[n + 1] - offsets[n])
$$`,

    `CREATE OR REPLACE FUNCTION ${schema}.begin_transaction(statement_timeout_ms integer, idle_timeout_ms integer, isolation_level text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  ignored text;
BEGIN
  IF current_setting('transaction_read_only')::boolean THEN
    RAISE read_only_sql_transaction USING MESSAGE = 'the database is read-only';
  END IF;
  IF isolation_level NOT IN ('', current_setting('transaction_isolation')) THEN
    RAISE 'the adapter began a transaction at %, not at %. Its transaction() must apply settings.isolationLevel',
      current_setting('transaction_isolation'), isolation_level;
  END IF;
  ignored := set_config('idle_in_transaction_session_timeout', idle_timeout_ms::text, true);
  IF current_setting('statement_timeout') = '0' THEN
    ignored := set_config('statement_timeout', statement_timeout_ms::text, true);
  END IF;
  IF current_setting('lock_timeout') = '0' THEN
    ignored := set_config('lock_timeout', '${LOCK_TIMEOUT_MS}', true);
  END IF;
  EXECUTE 'DECLARE ${GUARD_CURSOR} CURSOR WITH HOLD FOR SELECT current_setting(''${GUARD_SETTING}'')';
  RETURN true;
END $$`,

    // The slices are `put_count` keys and values, `delete_count` keys, and `id_count` keys and values.
    // It returns NULL, or the hex keys of the IDs that it has written if others had changed.
    `CREATE OR REPLACE FUNCTION ${schema}.write_change(
  queue_id integer, lane_number integer, lease_ms integer, id_clock bigint,
  blob bytea, offsets integer[], put_count integer, delete_count integer, id_count integer, previous_ids jsonb
) RETURNS text ${withIndexPlans} SET lock_timeout = 0 AS $$
DECLARE
  ignored text;
  written_keys bytea[];
  delete_start integer := 2 * put_count + 1;
  id_start integer := delete_start + delete_count;
BEGIN
  ignored := set_config('idle_in_transaction_session_timeout', lease_ms::text, true);
  IF current_setting('synchronous_commit') NOT IN ('on', 'remote_apply') THEN
    ignored := set_config('synchronous_commit', 'on', true);
  END IF;
  INSERT INTO data SELECT queue_id, lane_number, slice(blob, offsets, n), slice(blob, offsets, n + 1)
  FROM generate_series(1, delete_start - 1, 2) n
  ON CONFLICT (queue, lane, key) DO UPDATE SET value = excluded.value;
  IF delete_count > 0 THEN
    DELETE FROM data WHERE queue = queue_id AND lane = lane_number
    AND key = ANY (ARRAY(SELECT slice(blob, offsets, n) FROM generate_series(delete_start, id_start - 1) n));
  END IF;
  IF id_count = 0 THEN
    RETURN NULL;
  END IF;
  -- In key order, so that two writers of the same IDs wait instead of deadlocking.
  WITH written AS (
    INSERT INTO ids AS stored SELECT queue_id, id_clock, slice(blob, offsets, n), convert_from(slice(blob, offsets, n + 1), 'UTF8')
    FROM generate_series(id_start, id_start + 2 * id_count - 1, 2) n ORDER BY 3
    ON CONFLICT (queue, key) DO UPDATE SET value = excluded.value, clock = excluded.clock
    WHERE stored.value = previous_ids ->> encode(stored.key, 'hex')
    RETURNING key
  )
  SELECT array_agg(key) INTO written_keys FROM written;
  IF cardinality(written_keys) = id_count THEN
    RETURN NULL;
  END IF;
  RETURN (SELECT coalesce(string_agg(encode(key, 'hex'), ' '), '') FROM unnest(written_keys) key);
END $$`,

    // If the current role lacks `privilege`, it switches to the connection's default role and returns the other.
    `CREATE OR REPLACE FUNCTION ${schema}.suspend_role(table_id regclass, privilege text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  suspended_role text := current_setting('role');
BEGIN
  IF has_table_privilege(table_id, privilege) THEN
    RETURN NULL;
  END IF;
  SET LOCAL role TO DEFAULT;
  RETURN suspended_role;
END $$`,

    // The key-share lock conflicts only with a change of the lane's owner. It returns 'fenced' after one, and otherwise as `write_change`.
    `CREATE OR REPLACE FUNCTION ${schema}.write_transaction(
  lease_owner uuid, queue_id integer, lane_number integer, lease_ms integer, id_clock bigint,
  blob bytea, offsets integer[], put_count integer, delete_count integer, id_count integer, previous_ids jsonb
) RETURNS text ${withIndexPlans} AS $$
DECLARE
  guard refcursor := '${GUARD_CURSOR}';
  suspended_role text := suspend_role('lanes', 'UPDATE');
  result text := 'fenced';
BEGIN
  CLOSE guard;
  SELECT greatest(id_clock, (SELECT max(clock) FROM lanes WHERE queue = queue_id)) INTO id_clock
  FROM lanes WHERE owner = lease_owner FOR KEY SHARE;
  IF FOUND THEN
    result := write_change(queue_id, lane_number, lease_ms, id_clock, blob, offsets, put_count, delete_count, id_count, previous_ids);
  END IF;
  IF suspended_role IS NOT NULL THEN
    PERFORM set_config('role', suspended_role, true);
  END IF;
  RETURN result;
END $$`,

    // The transaction gets its ID before the row does, on which the reader's lower bound relies.
    `CREATE OR REPLACE FUNCTION ${schema}.add_outbox_row(row_topic bytea, row_payload bytea) RETURNS boolean ${inSchema} AS $$
DECLARE
  suspended_role text := suspend_role('outbox', 'INSERT');
  transaction_id bigint := txid_current();
BEGIN
  INSERT INTO outbox (topic, payload) VALUES (row_topic, row_payload);
  IF suspended_role IS NOT NULL THEN
    PERFORM set_config('role', suspended_role, true);
  END IF;
  RETURN true;
END $$`,

    // Without current statistics, the planner would sort a topic's whole backlog for each page.
    `CREATE OR REPLACE FUNCTION ${schema}.read_outbox_page(row_topic bytea, min_id bigint, max_rows integer, max_bytes integer)
RETURNS TABLE (row_id bigint, row_payload bytea) ${withIndexPlans} SET enable_bitmapscan = off SET enable_sort = off AS $$
BEGIN
  RETURN QUERY SELECT id, payload FROM (
    SELECT id, payload, sum(octet_length(payload)) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) - octet_length(payload) AS start
    FROM (SELECT id, payload FROM outbox WHERE topic = row_topic AND id >= min_id ORDER BY id LIMIT max_rows) oldest
  ) page WHERE start < max_bytes;
END $$`,

    // A replica of version 2 that is still running would ignore a lane's commit records, and so its outputs and offsets.
    `CREATE OR REPLACE FUNCTION ${schema}.skip_lane_with_commit_records() RETURNS trigger ${inSchema} AS $$
BEGIN
  IF EXISTS (SELECT FROM data WHERE queue = NEW.queue AND lane = NEW.lane AND key > 'commit/' AND key < 'commit0') THEN
    RETURN NULL;
  END IF;
  RETURN NEW;
END $$`,
    `CREATE TRIGGER skip_lane_with_commit_records BEFORE UPDATE OF owner ON ${schema}.lanes FOR EACH ROW
WHEN (NEW.owner IS NOT NULL AND current_setting('${RECOVERY_SETTING}', true) IS DISTINCT FROM 'on')
EXECUTE FUNCTION ${schema}.skip_lane_with_commit_records()`,

    // For a database whose default privileges have taken this away.
    `GRANT EXECUTE ON FUNCTION ${['slice', 'begin_transaction', 'write_change', 'suspend_role', 'write_transaction', 'add_outbox_row', 'read_outbox_page'].map((name) => `${schema}.${name}`).join(', ')} TO PUBLIC`,
  ];
}
