import { execFileSync } from 'node:child_process';
import { chownSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import pg from 'pg';
import { Child } from './process.js';
import { freePort, pgbouncerFolder, postgresFolder } from './programs.js';
import { until } from './wait.js';

const NOBODY = 65_534;

/** PostgreSQL and PgBouncer refuse to run as root. */
function sandbox() {
  const cwd = mkdtempSync(join(tmpdir(), 'rmq-stream-postgres-'));
  if (process.getuid() !== 0) return { cwd };
  chownSync(cwd, NOBODY, NOBODY);
  return { cwd, uid: NOBODY, gid: NOBODY };
}

export async function sql(url, text, values) {
  const client = new pg.Client(url).on('error', () => {});
  await client.connect();
  return client
    .query(text, values)
    .then(({ rows }) => rows)
    .finally(() => client.end());
}

/** Makes a database of its own on a server, and gives its URL. */
export async function createDatabase(serverUrl, setup) {
  const name = `d${crypto.randomUUID().slice(0, 8)}`;
  await sql(serverUrl, `CREATE DATABASE ${name}`);
  const url = serverUrl.replace(/postgres$/, name);
  await sql(url, setup);
  return url;
}

/** Starts a private PostgreSQL on a free loopback port, with its default durability. */
export async function startPostgres() {
  const bin = postgresFolder();
  const options = sandbox();
  const data = join(options.cwd, 'data');
  const port = await freePort();
  const url = `postgres://postgres@127.0.0.1:${port}/postgres`;
  execFileSync(
    join(bin, 'initdb'),
    ['-D', data, '-U', 'postgres', '-A', 'trust', '-E', 'UTF8', '--no-locale', '-N'],
    options,
  );

  let child;
  const args = [
    '-D',
    data,
    '-p',
    String(port),
    '-c',
    'listen_addresses=127.0.0.1',
    '-c',
    'unix_socket_directories=',
  ];
  async function start() {
    child = new Child(join(bin, 'postgres'), args, options);
    await until(
      () => sql(url, 'SELECT 1'),
      () => `PostgreSQL to start:\n${child.output}`,
    );
  }
  /** Immediate shutdown: every backend dies at once, and the next start recovers from the log. */
  const crash = () => child.kill('SIGQUIT');
  async function stop() {
    await crash();
    rmSync(options.cwd, { recursive: true, force: true, maxRetries: 5 });
  }
  await start();
  return { url, port, start, crash, stop };
}

/** Starts PgBouncer in transaction mode, with few server connections so that clients swap them. */
export async function startPooler(postgresUrl) {
  const options = sandbox();
  const port = await freePort();
  const url = `postgres://postgres@127.0.0.1:${port}/postgres`;
  writeFileSync(
    join(options.cwd, 'pgbouncer.ini'),
    `[databases]
* = host=127.0.0.1 port=${new URL(postgresUrl).port} user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = ${port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 4
server_round_robin = 1
server_reset_query_always = 1
`,
  );
  const child = new Child(join(pgbouncerFolder(), 'pgbouncer'), ['pgbouncer.ini'], options);
  await until(
    () => sql(url, 'SELECT 1'),
    () => `PgBouncer to start:\n${child.output}`,
  );
  return { url, stop: () => child.kill().then(() => rmSync(options.cwd, { recursive: true })) };
}
