// Reads and writes the recordings in `releases`, and the stores that they contain.
import { mkdirSync, readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { deserialize, serialize } from 'node:v8';
import { brotliCompressSync, brotliDecompressSync } from 'node:zlib';
import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { sql } from '../support/postgres.js';

const getRecordingUrl = (release) => new URL(`releases/${release}.v8.br`, import.meta.url);

export function listReleases() {
  const fileNames = readdirSync(new URL('releases', import.meta.url));
  return fileNames.map((fileName) => fileName.replace('.v8.br', ''));
}

export function loadRecording(release) {
  return deserialize(brotliDecompressSync(readFileSync(getRecordingUrl(release))));
}

export function saveRecording(release, recording) {
  writeFileSync(getRecordingUrl(release), brotliCompressSync(serialize(recording)));
}

/** Returns `[relative path, content]` for each file, except LevelDB's diagnostic logs. */
export function readFiles(directory) {
  return readdirSync(directory, { recursive: true })
    .filter((path) => statSync(join(directory, path)).isFile() && !/LOG(\.old)?$/.test(path))
    .map((path) => [path, readFileSync(join(directory, path))]);
}

export function restoreFiles(directory, files) {
  for (const [path, content] of files) {
    mkdirSync(dirname(join(directory, path)), { recursive: true });
    writeFileSync(join(directory, path), content);
  }
}

export async function dumpSchema({ connectionString: url, schema }) {
  const tables = await sql(url, 'SELECT tablename FROM pg_tables WHERE schemaname = $1', [schema]);
  const rows = {};
  for (const { tablename } of tables) {
    const query = `SELECT coalesce(json_agg(t), '[]')::text AS json FROM ${schema}.${tablename} t`;
    rows[tablename] = (await sql(url, query))[0].json;
  }
  return { definition: PostgresStore.migrationSql({ schema }), rows };
}

export async function restoreSchema({ connectionString: url, schema }, { definition, rows }) {
  await sql(url, `${definition} DELETE FROM ${schema}.version`);
  for (const [name, json] of Object.entries(rows)) {
    const table = `${schema}.${name}`;
    const select = `SELECT * FROM json_populate_recordset(NULL::${table}, $1)`;
    await sql(url, `INSERT INTO ${table} OVERRIDING SYSTEM VALUE ${select}`, [json]);
    if (name === 'queues' || name === 'outbox') {
      await sql(
        url,
        `SELECT setval(pg_get_serial_sequence('${table}', 'id'), max(id)) FROM ${table}`,
      );
    }
    // The leases of the killed process have expired, even if this machine's clock is behind the recording's.
    if (name === 'lanes' || name === 'members') {
      await sql(
        url,
        `UPDATE ${table} SET expires_at = least(expires_at, now() - interval '1 hour')`,
      );
    }
  }
}
