// The app that the fault suite kills. Its settings come as JSON in the first argument.
import 'reflect-metadata';
import { randomUUID } from 'node:crypto';
import { Module, UseInterceptors } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { CheckpointService, getSinkToken, RmqStreamModule, StreamHandler } from 'nestjs-rmq-stream';
import { systemClock } from '../../dist/esm/core/clock.js';
import { peakBytes } from '../support/peak-memory.js';
import { armTripwire, die } from './tripwire.js';
import { GRACE, WINDOW } from './workload.js';

const settings = JSON.parse(process.argv[2]);
const { job = 'relay', poison, poisonMs, slowMs, killer, postgres, table, block, dieIn } = settings;
let startedAt = Infinity;

/** Each output has a fresh nonce, so two runs of a handler never give the same bytes. */
function relay(value, ctx, more) {
  if (value.n === block?.n) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, block.ms);
  if (dieIn && dieIn.how !== 'from outside' && performance.now() - startedAt > dieIn.ms) die();
  if (value.n === poison && !settings.poisonIn)
    return poisonMs ? new Promise(() => setTimeout(die, poisonMs)) : die();
  if (value.bad) throw new Error('bad');
  if (settings.delayed && value.n % 20 === 1 && ctx.attempt < 3) throw new Error('not yet');
  if (table) ctx.onCommit((tx) => tx.query(`INSERT INTO ${table} VALUES ($1)`, [value.n]));
  const output = {
    ...value,
    ...more,
    nonce: randomUUID(),
    ...(settings.delayed && { ranAt: Date.now() }),
  };
  return slowMs ? new Promise((resolve) => setTimeout(resolve, slowMs, output)) : output;
}

function total(value, ctx) {
  ctx.state.set(ctx.state.get() + value.n);
  return relay(value, ctx, { total: ctx.state.get() });
}

const key = (value) => value.key;
const state = { initial: 0 };
const each = (handle) => (values, contexts) =>
  values.map((value, index) => handle(value, contexts[index]));
async function bill(value, { tx }) {
  const { rows } = await tx.query(`INSERT INTO ${settings.invoices} (n) VALUES ($1) RETURNING id`, [
    value.n,
  ]);
  return relay(value, undefined, { row: rows[0].id });
}

/** Each of two sources brings a half, and the second to come gives the output. */
function pair(value, ctx) {
  const other = ctx.state.get();
  if (other === ctx.source) throw new Error('the same half came twice');
  if (!other) return ctx.state.set(ctx.source);
  ctx.state.clear();
  return { ...value, bad: undefined, nonce: randomUUID() };
}

const JOBS = {
  join: [{ key: ({ n }) => n, state: { name: `${settings.source.queue}.pairs` } }, pair],
  invoices: [{ transaction: true, concurrency: 4 }, bill],
  relay: [{}, relay],
  totals: [{ key, state, concurrency: 8 }, total],
  totalsAndTimers: [
    { key, state, onTimer: 'ring' },
    (value, ctx) => (ctx.timers.set(`${value.n}`, ctx.now() + 3_600_000), total(value, ctx)),
  ],
  batchedTotals: [{ key, state, batch: { size: 20, maxWait: 5 } }, each(total)],
  timers: [
    { key: (value) => `${value.n}`, state, onTimer: 'fire' },
    (value, ctx) => {
      ctx.state.set({
        ...value,
        ballast: settings.stateBytes && Buffer.alloc(settings.stateBytes),
      });
      ctx.timers.set('soon', ctx.now() + (settings.timerMs ?? 50));
    },
  ],
  windows: [
    {
      key,
      window: {
        size: WINDOW,
        grace: GRACE,
        time: (value) => value.at,
        initial: 0,
        add: (sum, value) => sum + value.n,
      },
    },
    ({ key, start, value }) => ({ key, start, sum: value, nonce: randomUUID() }),
  ],
  generator: [
    {},
    async function* (value, ctx) {
      yield relay(value, ctx);
    },
  ],
};

const [options, handle] = JOBS[job];
class Stage {}
Stage.prototype.handle = handle;
Stage.prototype.fire = (_, ctx) => {
  const value = { ...ctx.state.get(), ballast: undefined };
  ctx.state.clear();
  return relay(value, ctx);
};
Stage.prototype.ring = ({ name }, ctx) => ctx.emit('timers', { n: Number(name) });
const descriptor = Object.getOwnPropertyDescriptor(Stage.prototype, 'handle');
if (job === 'generator') {
  UseInterceptors({ intercept: (_, next) => next.handle() })(Stage.prototype, 'handle', descriptor);
}
StreamHandler({
  source: 'in',
  sink: 'out',
  retry: { attempts: 2, delay: 1, delayed: settings.delayed },
  timeout: settings.timeout,
  concurrency: settings.concurrency,
  ...options,
})(Stage.prototype, 'handle', descriptor);

if (job === 'join')
  StreamHandler({ source: 'other', sink: 'out', ...options })(
    Stage.prototype,
    'handle',
    descriptor,
  );

/** The handler of a second source, each of whose messages kills the process. */
class Killer {
  handle() {
    return poisonMs ? new Promise(() => setTimeout(die, poisonMs)) : die();
  }
}
const killing = Object.getOwnPropertyDescriptor(Killer.prototype, 'handle');
StreamHandler({ source: 'killer' })(Killer.prototype, 'handle', killing);

const codec = settings.poisonIn && {
  decode: (body) => (JSON.parse(body).n === poison ? die() : JSON.parse(body)),
};
const setupChannel = (channel) =>
  settings.dieOnDelivery && channel.prependListener('delivery', die);
// The waits of a crash loop add up to minutes, and some tests are not about them.
if (settings.hurry)
  systemClock.delay = (ms, callback) => systemClock.after(Math.min(ms, 100), callback);

if (settings.clockShift) systemClock.now = () => Date.now() + settings.clockShift;

/** Sends from transactions of its own, of which some are slow and some are rolled back. */
async function placeOrders(app, database) {
  for (let count = 1; process.connected; count++) {
    const place = async (tx) => {
      const { rows } = await tx.query(`INSERT INTO ${settings.orders} DEFAULT VALUES RETURNING id`);
      await app.get(getSinkToken('placed')).sendOnCommit(tx, rows[0]);
      await tx.query('SELECT pg_sleep($1)', [count % 10 === 0 ? 0.2 : 0.01]);
      if (count % 7 === 0) throw new Error('rolled back');
    };
    await database
      .transaction(place)
      .catch(() => new Promise((resolve) => setTimeout(resolve, 20)));
  }
}

/** Resolves once the app has started. */
export async function startWorker() {
  const { fromPg, PostgresStore } = postgres ? await import('nestjs-rmq-stream/postgres') : {};
  const store = postgres && new PostgresStore(postgres);
  class AppModule {}
  Module({
    imports: [
      RmqStreamModule.forRoot({
        connection: {
          url: settings.url,
          heartbeat: settings.heartbeat,
          streamPort: settings.streamPort,
          channelMax: settings.channelMax,
        },
        sources: {
          in: { guarantee: 'exactly-once', codec, setupChannel, ...settings.source },
          ...(killer && { killer: { queue: killer } }),
          ...(job === 'join' && {
            other: {
              guarantee: 'exactly-once',
              ...settings.source,
              queue: `${settings.source.queue}-other`,
            },
          }),
        },
        sinks: {
          out: settings.sink,
          ...(job === 'totalsAndTimers' && { timers: { queue: `${settings.sink.queue}-timers` } }),
          ...(settings.placed && { placed: { queue: settings.placed } }),
        },
        checkpoint: { store },
        startup: { background: settings.background ?? false },
      }),
    ],
    providers: killer ? [Stage, Killer] : [Stage],
  })(AppModule);

  if (settings.tripwire) armTripwire(settings.tripwire);
  const app = await NestFactory.createApplicationContext(AppModule, {
    logger: ['log', 'warn', 'error'],
  });
  const checkpoints = app.get(CheckpointService);

  // The process must end by itself after this, which shows that no handle is left open.
  process.once('SIGTERM', () => app.close().then(() => process.disconnect()));
  process.on('message', async ({ id }) => {
    const status = (await checkpoints.status()).in;
    if (process.connected) process.send({ id, status: { ...status, peakBytes: peakBytes() } });
  });
  checkpoints.completed$.subscribe(() => process.connected && process.send({ checkpoint: true }));
  process.send({ started: true });
  startedAt = performance.now();

  if (settings.orders) {
    const { Pool } = (await import('pg')).default;
    const pool = new Pool({ connectionString: postgres.connectionString, allowExitOnIdle: true });
    const database = fromPg(pool.on('error', () => {}));
    for (let senders = 0; senders < 2; senders++) void placeOrders(app, database);
  }
  if (settings.dieAfter) setTimeout(die, settings.dieAfter);
}
