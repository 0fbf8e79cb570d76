import { execFileSync } from 'node:child_process';
import { cpSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { EmbeddedStore } from 'nestjs-rmq-stream';
import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { handler, numbered, range, useBroker } from '../support/app.js';
import { runAdvice, runCli } from '../support/cli.js';
import { sql } from '../support/postgres.js';
import { postgresFolder } from '../support/programs.js';

const t = useBroker();
const url = process.env.TEST_POSTGRES_URL;
const source = { guarantee: 'exactly-once' };
const counter = handler((_, ctx) => (ctx.state.set(ctx.state.get() + 1), { n: ctx.state.get() }), {
  key: () => 'key',
  state: { initial: 0 },
});
const refusal = (options) =>
  t.start(counter, options).then(
    () => 'it started',
    ({ message }) => message,
  );

async function run(options, messages) {
  await t.feed(messages);
  const app = await t.start(counter, options);
  await app.drain();
  await app.close();
}

test('the embedded store is backed up, restored and accepted as the manual says', async () => {
  const [folder, backup] = [join(t.directory, t.in), join(t.directory, 'backup')];
  await run({ source }, numbered(2));
  cpSync(folder, backup, { recursive: true });
  await run({ source }, numbered(1, 2));
  rmSync(folder, { recursive: true });
  cpSync(backup, folder, { recursive: true });

  const error = await refusal({ source });
  expect(error).toMatch(/has been rolled back.*store accept/);
  expect(await runAdvice(error)).toMatchObject({ code: 0 });
  await run({ source }, [...numbered(1), ...numbered(1, 9)]);
  expect(await t.numbers(4)).toEqual([1, 2, 3, 3]);
});

describe('PostgreSQL', () => {
  let schema;
  beforeEach(() => (schema = `s${crypto.randomUUID().slice(0, 8)}`));
  const options = () => ({
    source,
    checkpoint: { store: new PostgresStore({ connectionString: url, schema }) },
  });
  const tool = (name, ...args) =>
    execFileSync(join(postgresFolder(), name), ['--dbname', url, ...args]);

  test('that is restored under a running app is noticed at the next commit, and can be accepted', async () => {
    const file = join(t.directory, 'store.dump');
    const app = await t.start(counter, options());
    await t.feed(numbered(2));
    await app.drain();
    tool('pg_dump', '--format=custom', `--schema=${schema}`, `--file=${file}`);
    await t.feed(numbered(100, 2));
    await app.drain();
    await t.numbers(102);
    tool('pg_restore', '--clean', '--single-transaction', file);
    await t.feed(numbered(1, 200));
    await app.down(/has been rolled back/);
    expect(await t.client.depth(t.out)).toBe(0);

    await app.close();
    expect(await runAdvice(await refusal(options()))).toMatchObject({ code: 0 });
    await run(options(), []);
    expect(await t.numbers(1)).toEqual([3]);
  });

  test('that is empty is reset by the advice as printed, and not by a command that names another store', async () => {
    await run(options(), numbered(1));
    await sql(url, `DROP SCHEMA ${schema} CASCADE`);
    expect(
      await runCli('store', 'reset', t.in, '--yes', '--url', t.url, '--directory', t.directory),
    ).toEqual({ code: 1, output: expect.stringContaining('--postgres') });
    expect(await runAdvice(await refusal(options()))).toMatchObject({ code: 0 });
    await run(options(), numbered(1));
    expect(await t.numbers(2)).toEqual([1, 1]);
  });

  test.each(['off', 'local', 'remote_write'])(
    'commits wait for the standby under synchronous_commit = %s',
    async (level) => {
      const connectionString = `${url}?options=-c%20synchronous_commit%3D${level}`;
      // A deferred trigger runs as the checkpoint commits.
      await sql(
        url,
        `CREATE SCHEMA ${schema}; CREATE TABLE ${schema}.seen (level text);
  CREATE FUNCTION ${schema}.note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN UPDATE ${schema}.seen SET level = current_setting('synchronous_commit'); RETURN NULL; END $$;
  CREATE CONSTRAINT TRIGGER note AFTER INSERT ON ${schema}.seen INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION ${schema}.note()`,
      );
      const stage = handler((_, ctx) =>
        ctx.onCommit((tx) => tx.query(`INSERT INTO ${schema}.seen VALUES ('')`)),
      );
      await t.feed(numbered(1));
      await (
        await t.start(stage, {
          source,
          checkpoint: { store: new PostgresStore({ connectionString }) },
        })
      ).drain();
      expect(await sql(url, `SELECT level FROM ${schema}.seen`)).toEqual([{ level: 'on' }]);
    },
  );
});

describe('a flipped bit in the embedded store', () => {
  const store = () => new EmbeddedStore({ directory: t.directory });
  const fileOf = (suffix) =>
    join(
      t.directory,
      'queue',
      readdirSync(join(t.directory, 'queue')).findLast((it) => it.endsWith(suffix)),
    );
  const flip = (file, find) => {
    const bytes = readFileSync(file);
    bytes[find(bytes)] ^= 8;
    writeFileSync(file, bytes, { flag: 'r+' });
  };
  const reopen = async () => (await store().acquire('queue', 0)).release(true);

  beforeEach(async () => {
    const lease = await store().acquire('queue', 0);
    for (const n of range(300)) {
      const writes = new Map([[`key-${n}`, Buffer.from(`value-${n}`.padEnd(500))]]);
      await lease.commit({
        token: `${n}`,
        clock: n,
        ids: [{ key: `id-${n}`, value: 'seen' }],
        writes,
      });
    }
    await lease.release(true);
  });

  test('is reported if it is in the log, at every start', async () => {
    flip(fileOf('.log'), (bytes) => bytes.indexOf('value-100'));
    for (const start of [reopen, reopen])
      await expect(start()).rejects.toThrow(/is corrupt: a commit is missing/);
  });

  test.each([0.01, 0.3, 0.93, 0.97, 0.999])(
    'is reported if it is %d of the way into a table',
    async (share) => {
      await reopen();
      flip(fileOf('.ldb'), (bytes) => Math.floor(bytes.length * share));
      await expect(reopen()).rejects.toThrow(/is corrupt: in \d+\.ldb/);
    },
  );

  test('is reported if it is in a value that a running app reads', async () => {
    await reopen();
    const lease = await store().acquire('queue', 0);
    t.defer(() => lease.release(true));
    flip(fileOf('.ldb'), (bytes) => bytes.indexOf('value-100'));
    await expect(lease.read(['key-100'])).rejects.toThrow(/"key-100" does not match its checksum/);
  });
});
