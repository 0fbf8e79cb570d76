import { newerFormat, RmqStreamError } from '../../core/errors.js';
import { listFunctionStatements } from './functions.js';
import { type Query, quoteLiteral } from './sql.js';

/** Migration n takes the schema from version n - 1 to n. Released ones never change. */
const MIGRATIONS: readonly ((schema: string) => string[])[] = [
  (s) => [
    `CREATE TABLE ${s}.version (version integer NOT NULL)`,
    `INSERT INTO ${s}.version VALUES (0)`,
    `CREATE TABLE ${s}.queues (
  id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  name bytea NOT NULL UNIQUE
)`,
    `CREATE TABLE ${s}.lanes (
  queue integer NOT NULL,
  lane integer NOT NULL,
  owner uuid,
  expires_at timestamptz NOT NULL DEFAULT '-infinity',
  unfinished boolean NOT NULL DEFAULT false,
  clock bigint NOT NULL DEFAULT 0,
  last_commit text,
  PRIMARY KEY (queue, lane)
) WITH (fillfactor = 20)`,
    `CREATE TABLE ${s}.ids (
  queue integer NOT NULL,
  clock bigint NOT NULL,
  key bytea NOT NULL,
  value text NOT NULL,
  PRIMARY KEY (queue, key)
) WITH (autovacuum_vacuum_scale_factor = 0.05)`,
    `-- Partial, so that the planner cannot choose it for a look-up by key.
CREATE INDEX ON ${s}.ids (queue, clock) WHERE clock >= 0`,
    `CREATE TABLE ${s}.data (
  queue integer NOT NULL,
  lane integer NOT NULL,
  key bytea NOT NULL,
  value bytea NOT NULL,
  PRIMARY KEY (queue, lane, key)
) WITH (fillfactor = 70, autovacuum_vacuum_scale_factor = 0.05)`,
    `-- Most values are outbox entries that live for a moment, and are not worth compressing.
ALTER TABLE ${s}.data ALTER COLUMN value SET STORAGE EXTERNAL`,
    `CREATE TABLE ${s}.members (
  "group" bytea NOT NULL,
  member text NOT NULL,
  expires_at timestamptz NOT NULL,
  PRIMARY KEY ("group", member)
)`,
  ],
  (s) => [
    `CREATE TABLE ${s}.outbox (
  topic bytea NOT NULL,
  id bigint GENERATED ALWAYS AS IDENTITY,
  created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  payload bytea NOT NULL,
  PRIMARY KEY (topic, id)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000)`,
    `CREATE TABLE ${s}.permits (
  name bytea NOT NULL,
  expires_at timestamptz NOT NULL,
  count integer NOT NULL,
  PRIMARY KEY (name, expires_at)
)`,
  ],
  (s) => [
    // A publication FOR ALL TABLES forbids updates of a table without one.
    `ALTER TABLE ${s}.version ADD PRIMARY KEY (version)`,
    // It makes a change of the owner conflict with FOR KEY SHARE, at every isolation level.
    `CREATE UNIQUE INDEX ON ${s}.lanes (owner)`,
    buildUsageGrant(s),
    ...listFunctionStatements(s),
  ],
];

/**
 * Lets a transaction that has set another role call the store's functions. It gives no access to a
 * table. A schema that also holds the app's own objects is left as it is, since it would expose those.
 */
function buildUsageGrant(schema: string): string {
  const schemaId = `${quoteLiteral(schema)}::regnamespace`;
  const block = `BEGIN
  IF NOT EXISTS (SELECT FROM pg_proc WHERE pronamespace = ${schemaId})
    AND NOT EXISTS (SELECT FROM pg_class WHERE relnamespace = ${schemaId} AND relkind NOT IN ('i', 'S')
      AND relname NOT IN ('version', 'queues', 'lanes', 'ids', 'data', 'members', 'outbox', 'permits'))
  THEN
    GRANT USAGE ON SCHEMA ${schema} TO PUBLIC;
  END IF;
END`;
  return `DO ${quoteLiteral(block)}`;
}

function listStatements(schema: string, fromVersion: number): string[] {
  const statements = MIGRATIONS.slice(fromVersion).flatMap((migration) => migration(schema));
  return [...statements, `UPDATE ${schema}.version SET version = ${MIGRATIONS.length}`];
}

export function migrationSql(schema: string, from: number): string {
  return `${listStatements(schema, from).join(';\n')};\n`;
}

async function versionOf(query: Query, schema: string): Promise<number> {
  // From the catalogue by a plain query, which sees what another replica has just committed.
  const found = await query(
    `SELECT 1 AS one FROM pg_tables WHERE tablename = 'version' AND '"' || replace(schemaname, '"', '""') || '"' = $1::text`,
    schema,
  );
  return found.length > 0
    ? (await query<{ version: number }>(`SELECT version FROM ${schema}.version`))[0]!.version
    : 0;
}

/** Brings the schema up to date, in a transaction. Replicas that start together take turns. */
export async function migrate(query: Query, schema: string, allowed: boolean): Promise<void> {
  await query(
    'SELECT 1 AS one FROM pg_advisory_xact_lock(hashtext($1::text))',
    `nestjs-rmq-stream ${schema}`,
  );
  const version = await versionOf(query, schema);
  if (version > MIGRATIONS.length)
    throw newerFormat(`The PostgreSQL schema ${schema}`, version, MIGRATIONS.length);
  if (version === MIGRATIONS.length) return;
  if (!allowed) {
    throw new RmqStreamError(
      'STORE_MISMATCH',
      `The PostgreSQL schema ${schema} is at version ${version}, not ${MIGRATIONS.length}, and "migrate" is false. ` +
        `Run the SQL of PostgresStore.migrationSql({ from: ${version} }).`,
    );
  }
  // CREATE SCHEMA IF NOT EXISTS needs a privilege on the database even when the schema exists.
  const [found] = await query<{ name: string | null }>(
    'SELECT to_regnamespace($1::text)::text AS name',
    schema,
  );
  if (!found!.name) await query(`CREATE SCHEMA ${schema}`);
  // Some clients take only one statement at a time.
  for (const statement of listStatements(schema, version)) {
    await query(statement);
  }
}
