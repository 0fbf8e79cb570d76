import { EventEmitter, once } from 'node:events';
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { crc32 } from 'node:zlib';
import { CLI, finished } from '../../support/cli.js';
import { Client } from '../../support/client.js';
import { Child } from '../../support/process.js';
import { until } from '../../support/wait.js';

export const STORE_TYPES = ['embedded', 'postgres'];

const APP_PATH = fileURLToPath(new URL('app.js', import.meta.url));
const RMQ_STREAM_ADMIN_SECRET = crypto.randomUUID();
const PRELOAD_ARGS = ['--import', new URL('instrumentation.js', import.meta.url).href];

export async function createVhosts(broker, names) {
  const directory = mkdtempSync(join(tmpdir(), 'rmq-stream-definitions-'));
  const path = join(directory, 'definitions.json');
  const grant = { user: 'guest', configure: '.*', write: '.*', read: '.*' };
  const definitions = {
    vhosts: names.map((name) => ({ name })),
    permissions: names.map((vhost) => ({ vhost, ...grant })),
  };
  writeFileSync(path, JSON.stringify(definitions));
  await broker.node.ctl('import_definitions', path);
  for (const name of names) {
    const client = new Client(`${broker.url}/${name}`);
    await until(() => client.use(() => true), `vhost ${name}`);
    await client.close();
  }
  rmSync(directory, { recursive: true });
}

/** A running app.js. */
class AppProcess {
  #responses = new EventEmitter();
  #requestCount = 0;

  constructor(child) {
    this.child = child;
    child.process.on('error', () => {});
    child.process.on('message', (response) => this.#responses.emit(response.id, response));
  }

  /** Calls one of the `METHODS` of app.js. */
  call(method, ...args) {
    const id = String(this.#requestCount++);
    this.child.process.send({ id, method, args });
    return this.waitForResponse(id);
  }

  async waitForResponse(id) {
    const exited = this.child.exited.then((code) => [
      { error: `The app exited with ${code}:\n${this.child.output}` },
    ]);
    const [{ result, error }] = await Promise.race([once(this.#responses, id), exited]);
    if (error) {
      throw new Error(error);
    }
    return result;
  }

  waitUntil(condition, description, timeoutMs) {
    return until(condition, () => `${description}. App output:\n${this.child.output}`, timeoutMs);
  }

  async stop() {
    const code = await this.child.kill('SIGTERM');
    if (code !== 0) {
      throw new Error(`The app exited with ${code}:\n${this.child.output}`);
    }
  }
}

/** A vhost, a store, and the app and CLI processes that use them. */
export class Deployment {
  /** Added to `Date.now()` in each process. */
  clockOffsetMs = 0;
  #children = [];
  #root = mkdtempSync(join(tmpdir(), 'rmq-stream-compat-'));
  #writeLogPath = join(this.#root, 'writes.jsonl');

  /** Without `postgresUrl` it uses the embedded store. The vhost must exist. */
  constructor({ broker, vhost, postgresUrl }) {
    this.broker = broker;
    this.vhost = vhost;
    this.client = new Client(`${broker.url}/${vhost}`);
    this.postgres = postgresUrl && { connectionString: postgresUrl, schema: 'rmq_stream' };
    this.workingDirectory = join(this.#root, 'app');
    mkdirSync(this.workingDirectory);
  }

  /** Starts the app with the given sources, and does not wait for it. */
  spawnApp(phase, sourceNames, leaseMs = 60_000) {
    const settings = {
      phase,
      sourceNames,
      url: this.client.url,
      streamPort: this.broker.streamPort,
      postgres: this.postgres && { ...this.postgres, lease: leaseMs },
    };
    const options = { failpoints: phase === 'interrupt', ipc: true };
    return new AppProcess(
      this.#spawn([...PRELOAD_ARGS, APP_PATH, JSON.stringify(settings)], options),
    );
  }

  async startApp(phase, sourceNames) {
    const app = this.spawnApp(phase, sourceNames);
    await app.waitForResponse('started');
    return app;
  }

  /** Runs a CLI command, and throws unless it exits with `expectedCode`. */
  async runCli(command, { expectedCode = 0, failpoints = false } = {}) {
    const args = [...command.split(' '), '--url', this.client.url];
    const usesStore = args[0] === 'store';
    if (usesStore && this.postgres) {
      args.push('--postgres', this.postgres.connectionString);
    }
    const nodeArgs = [...(usesStore ? PRELOAD_ARGS : []), CLI, ...args];
    const { code, output } = await finished(this.#spawn(nodeArgs, { failpoints }));
    if (code !== expectedCode) {
      throw new Error(`"${command}" exited with ${code}, expected ${expectedCode}:\n${output}`);
    }
  }

  /** Publishes `{ n, key: 'a' }` for each number, with the correlation ID `id-<n>`. */
  publishNumbers(queue, numbers) {
    const values = numbers.map((n) => ({ n, key: 'a' }));
    return this.publishValues(queue, values);
  }

  publishValues(queue, values) {
    const messages = values.map((value) => [value, { correlationId: `id-${value.n}` }]);
    return this.client.publish(queue, messages);
  }

  /** Publishes each number to the partition of its key. `n` and `n + 10` have the same key. */
  async publishPartitioned(queue, partitionCount, numbers) {
    for (const n of numbers) {
      const key = `key-${n % 10}`;
      await this.publishValues(`${queue}.${crc32(key) % partitionCount}`, [{ n, key }]);
    }
  }

  /** Returns each `[key, value]` that a process has written to the store. */
  readWriteLog() {
    const lines = readFileSync(this.#writeLogPath, 'utf8').trim().split('\n');
    return lines
      .map((line) => JSON.parse(line))
      .map(([key, base64]) => [key, Buffer.from(base64, 'base64')]);
  }

  async close() {
    await Promise.all(this.#children.map((child) => child.kill()));
    await this.client.close();
    rmSync(this.#root, { recursive: true, force: true });
  }

  #spawn(args, { failpoints, ipc }) {
    const INSTRUMENTATION = JSON.stringify({
      clockOffsetMs: this.clockOffsetMs,
      writeLogPath: this.#writeLogPath,
      failpoints,
    });
    const child = new Child(process.execPath, args, {
      cwd: this.workingDirectory,
      env: { PATH: process.env.PATH, INSTRUMENTATION, RMQ_STREAM_ADMIN_SECRET },
      ipc,
    });
    this.#children.push(child);
    return child;
  }
}
