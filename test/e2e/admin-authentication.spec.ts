// Admin requests need the admin secret. Access to the broker is not enough.
import { randomBytes } from 'node:crypto';
import { existsSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { connect } from 'amqplib';
import { EmbeddedStore } from 'nestjs-rmq-stream';
import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { MemoryStore } from '../../libs/rmq-stream/src/testing/memory-store.js';
import { handler, numbered, useBroker } from '../support/app.js';
import { runCliWith } from '../support/cli.js';
import { startDashboard } from '../support/dashboard.js';
import { until } from '../support/wait.js';

const t = useBroker();
const KEY = 'confidential-key';
const STATE = 'confidential-state';
const SECRET = randomBytes(32).toString('hex');
const REMEDY = /--directory or --postgres.*RMQ_STREAM_ADMIN_SECRET/;
const STATEFUL_SOURCE = { guarantee: 'at-least-once' };
const statefulHandler = handler((_, ctx) => void ctx.state.set(STATE), {
  key: () => KEY,
  state: {},
});
const statelessHandler = handler(() => {});

const getExchange = () => `${t.in}.rmq-stream.admin`;
const getSecretPath = () => join(t.directory, '.rmq-stream', '.admin-secret');
const getState = async (app) => (await app.status()).state;

/** The default name is where the CLI looks when it runs in `t.directory`. */
const createEmbeddedStore = (name = '.rmq-stream') =>
  new EmbeddedStore({ directory: join(t.directory, name) });

const runCli = (args, env = {}) =>
  runCliWith({ cwd: t.directory, env: { RABBITMQ_URL: t.url, ...env } }, ...args);

/** Resolves once the app has handled one message and has bound its admin queue. */
async function startApp(provider, store, options = {}) {
  await t.feed(numbered(1));
  const source = provider === statefulHandler ? STATEFUL_SOURCE : {};
  const app = await t.start(provider, { source, checkpoint: { store }, ...options });
  await app.drain();
  await until(() => t.client.use((channel) => channel.checkExchange(getExchange())));
  return app;
}

/** A plain AMQP client that has an admin queue, bound to the admin exchange. */
async function connectPeer(onMessage: (message) => void = () => {}) {
  const connection = await connect(t.url);
  t.defer(() => connection.close());
  const channel = await connection.createConfirmChannel();
  const queue = `${getExchange()}.${randomBytes(6).toString('hex')}`;
  const messages = [];
  await channel.assertQueue(queue, { exclusive: true, arguments: { 'x-queue-type': 'classic' } });
  await channel.bindQueue(queue, getExchange(), '');
  const recordMessage = ({ content }) => {
    const message = JSON.parse(content);
    if (message.from !== queue) {
      messages.push(message);
      onMessage(message);
    }
  };
  await channel.consume(queue, recordMessage, { noAck: true });
  /** Without `recipient`, publishes to the admin exchange. */
  const publish = (fields, recipient = '') => {
    const content = Buffer.from(JSON.stringify({ from: queue, ...fields }));
    channel.publish(recipient ? '' : getExchange(), recipient, content);
    return channel.waitForConfirms();
  };
  const waitForMessage = (kind, number) =>
    until(
      () => messages.find((message) => message.kind === kind && message.number === number),
      kind,
      20_000,
    );
  return { messages, publish, waitForMessage };
}

describe('the CLI', () => {
  test("without the app's store reads nothing, changes nothing, and names the remedy", async () => {
    const app = await startApp(statefulHandler, createEmbeddedStore('private'));
    const commands = [
      ['key', t.in, KEY],
      ['status', t.in],
      ['pause', t.in],
      ['store', 'inspect', t.in],
    ];
    const results = await Promise.all(commands.map((args) => runCli(args)));
    expect(results).toEqual(Array(4).fill({ code: 1, output: expect.stringMatching(REMEDY) }));
    expect(await getState(app)).toBe('running');
    expect(existsSync(join(t.directory, '.rmq-stream'))).toBe(false);
  });

  test("in the app's directory needs no flag, and the secret's file has mode 600", async () => {
    await startApp(statefulHandler, createEmbeddedStore());
    const result = await runCli(['key', t.in, KEY]);
    expect(result).toEqual({ code: 0, output: expect.stringContaining(STATE) });
    expect(statSync(getSecretPath()).mode & 0o777).toBe(0o600);
  });

  test('with a secret whose file was deleted is refused, and no secret is printed or logged', async () => {
    const app = await startApp(statefulHandler, createEmbeddedStore());
    const { secret } = JSON.parse(readFileSync(getSecretPath(), 'utf8'));
    rmSync(getSecretPath());
    await until(async () => (await runCli(['status', t.in])).code === 0);
    const env = { RMQ_STREAM_ADMIN_SECRET: secret };
    const result = await runCli(['pause', t.in, '--directory', 'other'], env);
    expect(result).toEqual({ code: 1, output: expect.stringMatching(REMEDY) });
    expect([result.output, ...t.logs].join()).not.toContain(secret);
    expect(await getState(app)).toBe('running');
  });

  test('with --postgres pauses all replicas of that store, and without it none', async () => {
    const connectionString = process.env.TEST_POSTGRES_URL;
    const schema = `admin_${randomBytes(4).toString('hex')}`;
    const startReplica = () =>
      startApp(statelessHandler, new PostgresStore({ connectionString, schema }));
    const apps = [await startReplica(), await startReplica()];
    expect((await runCli(['pause', t.in])).output).toMatch(/0 of 2 replicas/);
    expect(await Promise.all(apps.map(getState))).toEqual(['running', 'running']);
    await runCli(['pause', t.in, '--postgres', connectionString, '--schema', schema]);
    expect(await Promise.all(apps.map(getState))).toEqual(['paused', 'paused']);
  });

  test('exits with 1 if status or pause reaches only one of two replicas', async () => {
    await startApp(statelessHandler, createEmbeddedStore());
    const other = await startApp(statelessHandler, createEmbeddedStore('other'));
    expect(await Promise.all([runCli(['status', t.in]), runCli(['pause', t.in])])).toEqual([
      { code: 1, output: expect.stringContaining('omits at least one replica') },
      { code: 1, output: expect.stringContaining('1 of 2 replicas') },
    ]);
    expect(await getState(other)).toBe('running');
  });
});

describe('an app that needs no store', () => {
  test('writes nothing before the first request, and is then paused from its directory', async () => {
    const app = await startApp(statelessHandler, createEmbeddedStore());
    expect(existsSync(join(t.directory, '.rmq-stream'))).toBe(false);
    expect((await runCli(['pause', t.in])).code).toBe(0);
    expect([await getState(app), existsSync(getSecretPath())]).toEqual(['paused', true]);
  });

  test('with an unwritable directory stays healthy, and is paused only with a configured secret', async () => {
    // No user, root included, can create a directory under a regular file.
    writeFileSync(join(t.directory, 'file'), '');
    const app = await startApp(statelessHandler, createEmbeddedStore('file/store'));
    expect((await runCli(['pause', t.in])).output).toMatch(/no admin secret.*RMQ_STREAM_ADMIN/);
    expect([await getState(app), app.health().status]).toEqual(['running', 'up']);
    await app.close();

    const configured = await startApp(statelessHandler, createEmbeddedStore('file/store'), {
      remoteAdmin: { secret: SECRET },
    });
    await runCli(['pause', t.in], { RMQ_STREAM_ADMIN_SECRET: SECRET });
    expect(await getState(configured)).toBe('paused');
  });
});

describe('a replica with consume: false', () => {
  const startWebReplica = (store, options = {}) =>
    startDashboard(t, statefulHandler, {
      source: STATEFUL_SOURCE,
      consume: false,
      checkpoint: { store },
      ...options,
    });
  const waitForReport = (app, predicate) =>
    until(async () => predicate(await app.source().inFlight()), String(predicate), 20_000);

  test('with a store of its own is refused, and its dashboard says why', async () => {
    const worker = await startApp(statefulHandler, createEmbeddedStore());
    const web = await startWebReplica(createEmbeddedStore('web'));
    await waitForReport(web, ({ reasons }) => REMEDY.test(reasons.join()));
    expect((await web.call({ do: 'key', source: 'in', key: KEY })).error).toMatch(REMEDY);
    expect((await web.call({ do: 'pause', source: 'in', isPaused: true })).error).toMatch(REMEDY);
    expect(await getState(worker)).toBe('running');
    expect(existsSync(join(t.directory, 'web'))).toBe(false);
  });

  test('with remoteAdmin.secret reaches an active and a standby replica with separate stores', async () => {
    const options = { remoteAdmin: { secret: SECRET } };
    await startApp(statefulHandler, createEmbeddedStore(), options);
    const checkpoint = { store: createEmbeddedStore('standby') };
    await t.start(statefulHandler, { source: STATEFUL_SOURCE, checkpoint, ...options });
    const web = await startWebReplica(createEmbeddedStore('web'), options);
    await waitForReport(web, ({ instances }) => instances.length === 2);
    expect((await web.source().inspectKey(KEY)).state).toBe(STATE);
  });

  test('with a shared custom store authenticates through it, also while it fails', async () => {
    const disk = new Map();
    const stores = [0, 1].map(() => new MemoryStore(disk, undefined, true));
    await startApp(statefulHandler, stores[0]);
    const web = await startWebReplica(stores[1]);
    let failedReadCount = 0;
    for (const store of stores) {
      store.peek = () => Promise.reject(new Error(`outage ${++failedReadCount}`));
    }
    await waitForReport(web, ({ state }) => failedReadCount >= 2 && state === 'running');
  });
});

describe('a broker user without the secret', () => {
  test('gets no state and no pause for messages of format version 1, and is told to upgrade', async () => {
    const app = await startApp(statefulHandler, createEmbeddedStore());
    const peer = await connectPeer();
    const questions = [
      { about: 'key', scope: t.in, key: KEY },
      { about: 'pause', scope: t.in, isPaused: true },
    ];
    for (const [number, question] of questions.entries()) {
      await peer.publish({ format: 1, number, kind: 'question', question });
      expect((await peer.waitForMessage('answer', number)).error).toMatch(/version 1.*Upgrade/);
    }
    expect(JSON.stringify(peer.messages)).not.toContain(STATE);
    expect(await getState(app)).toBe('running');
  });

  test('sees no key or state in the traffic, and a replayed pause has no effect', async () => {
    const proxy = await t.proxy();
    const chunks = [];
    proxy.onSend = (chunk) => void chunks.push(chunk);
    const app = await startApp(statefulHandler, createEmbeddedStore(), { connection: proxy.url });
    const env = { RABBITMQ_URL: proxy.url };
    expect((await runCli(['key', t.in, KEY], env)).output).toContain(STATE);
    expect(Buffer.concat(chunks.splice(0)).toString()).not.toContain('confidential');

    await runCli(['pause', t.in], env);
    expect(await getState(app)).toBe('paused');
    const traffic = Buffer.concat(chunks).toString();
    const recorded = traffic.match(/\{"format":2,[^}]*\}/g).map((json) => JSON.parse(json));
    expect(recorded.map(({ kind }) => kind)).toEqual(['hello', 'challenge', 'request', 'response']);
    app.source().resume();
    const peer = await connectPeer();
    for (const message of recorded) {
      await peer.publish(message);
    }
    // The replica handles its queue in order, so this reply comes after the replay.
    await peer.publish({ format: 2, number: 1, kind: 'hello', nonce: 'last' });
    await peer.waitForMessage('challenge', 1);
    await until(async () => (await getState(app)) === 'running', 'state running', 20_000);
  });

  test("cannot forge a response, or displace a replica's", async () => {
    await startApp(statefulHandler, createEmbeddedStore());
    const identities = [];
    const value = { key: KEY, state: 'forged', timers: [], windows: [], delayed: 0 };
    const payload = Buffer.from(JSON.stringify({ value })).toString('base64');
    const peer = await connectPeer(({ from: client, number, kind }) => {
      for (const from of kind === 'challenge' ? [] : identities) {
        const envelope = { format: 2, from, number };
        void peer.publish({ ...envelope, format: 1, kind: 'answer', value }, client);
        void peer.publish({ ...envelope, kind: 'challenge', nonce: '', proofs: [payload] }, client);
        void peer.publish({ ...envelope, kind: 'response', payload }, client);
      }
    });
    await peer.publish({ format: 2, number: 1, kind: 'hello', nonce: '' });
    identities.push(`${getExchange()}.forged`, (await peer.waitForMessage('challenge', 1)).from);
    expect(JSON.parse((await runCli(['key', t.in, KEY, '--json'])).output).state).toBe(STATE);
  });
});

describe('a peer of another release', () => {
  test.each([
    [1, 'question', /1 of 2 replicas.*format version 1.*Upgrade/],
    [3, 'hello', /1 of 2 replicas.*format version 3, and this release reads up to 2/],
  ])('with format version %i makes pause fail, naming it', async (format, trigger, expected) => {
    await startApp(statelessHandler, createEmbeddedStore());
    const peer = await connectPeer(({ from, number, kind }) => {
      if (kind === trigger) {
        void peer.publish({ format, number, kind: 'heard' }, from);
      }
    });
    const result = await runCli(['pause', t.in]);
    expect(result).toEqual({ code: 1, output: expect.stringMatching(expected) });
    expect(JSON.stringify(peer.messages)).not.toContain('isPaused');
  });

  test('that sends a newer format is refused, and the replica logs the version', async () => {
    await startApp(statelessHandler, createEmbeddedStore());
    const peer = await connectPeer();
    await peer.publish({ format: 3, number: 7, kind: 'hello' });
    expect(await peer.waitForMessage('unsupported-format', 7)).toMatchObject({ format: 2 });
    expect(t.logged(/format version 3.*Upgrade/)).toHaveLength(1);
  });
});

test.each([[{ secret: 'hunter2' }], [{ secert: 'hunter2' }], ['hunter2']])(
  'remoteAdmin: %j fails the start, and the error omits the value',
  async (remoteAdmin) => {
    const error = await t.start(statelessHandler, { remoteAdmin }).catch((reason) => reason);
    expect(error.message).toMatch(/remoteAdmin/);
    expect(error.message).not.toContain('hunter2');
  },
);

test('a short RMQ_STREAM_ADMIN_SECRET is refused, and the error omits the value', async () => {
  const { output } = await runCli(['status', t.in], { RMQ_STREAM_ADMIN_SECRET: 'hunter2' });
  expect(output).toMatch(/RMQ_STREAM_ADMIN_SECRET: expected at least 32 characters/);
  expect(output).not.toContain('hunter2');
});
