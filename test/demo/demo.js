// Feeds apps/orders a backlog with repeats, kills it a few times, and counts what comes out.
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Client } from '../support/client.js';
import { Child } from '../support/process.js';
import { freePort, ROOT } from '../support/programs.js';
import { provideRabbitMq } from '../support/rabbitmq.js';
import { until } from '../support/wait.js';

const ORDERS = 30_000;
const REPEAT_EVERY = 10;
const KILLS = 4;

function* backlog() {
  const order = (n) => [{ id: `order-${n}`, cents: 100 + n }, { correlationId: `order-${n}` }];
  for (let n = 0; n < ORDERS; n++) {
    yield order(n);
    if (n % REPEAT_EVERY === REPEAT_EVERY - 1) yield order(n - 5);
  }
}

function progress(done, kills) {
  const bar = '#'.repeat(Math.min(30, Math.round((30 * done) / ORDERS))).padEnd(30, '-');
  const line = `[${bar}] ${done} invoices, ${kills} x kill -9`;
  if (process.stdout.isTTY) process.stdout.write(`\r${line}`);
  else if (kills !== progress.kills) console.log(line);
  progress.kills = kills;
}

console.log(
  process.env.RABBITMQ_URL
    ? 'Using the broker in RABBITMQ_URL'
    : 'Starting a private RabbitMQ node',
);
const broker = await provideRabbitMq();
const client = new Client(broker.url);
const prefix = `demo-${crypto.randomUUID().slice(0, 8)}`;
const [orders, invoices] = [`${prefix}.orders`, `${prefix}.invoices`];
const cwd = mkdtempSync(join(tmpdir(), 'rmq-stream-demo-'));
const env = {
  ...process.env,
  RABBITMQ_URL: broker.url,
  QUEUE_PREFIX: prefix,
  PORT: await freePort(),
};
let app;

try {
  const messages = [...backlog()];
  console.log(`Publishing ${messages.length} orders, ${messages.length - ORDERS} of them repeats`);
  for (const queue of [orders, invoices]) await client.declare(queue, 'quorum');
  await client.publish(orders, messages);

  for (let kills = 0; kills <= KILLS; kills++) {
    app = new Child(process.execPath, [join(ROOT, 'build/orders/main.js')], { cwd, env });
    const goal = (ORDERS * (kills + 1)) / (KILLS + 1);
    const reached = async () => {
      const done = await client.depth(invoices);
      progress(done, kills);
      return done >= goal;
    };
    await until(reached, () => `the app, which said:\n${app.output}`, 120_000);
    if (kills < KILLS) await app.kill();
  }
  await until(async () => {
    const status = await (await fetch(`http://127.0.0.1:${env.PORT}/status`)).json();
    return status.orders.backlog === 0 && status.orders.inFlight === 0;
  });
  await app.kill('SIGTERM');

  const out = await client.values(invoices);
  const right = new Set(
    out
      .filter(({ orderId, cents }) => orderId === `order-${cents - 100}`)
      .map(({ orderId }) => orderId),
  );
  const left = (await client.depth(orders)) + (await client.depth(`${orders}.dead-letter`));
  const counts = {
    in: messages.length,
    'repeats dropped': messages.length - left - out.length,
    out: out.length,
    lost: ORDERS - right.size,
    duplicated: out.length - new Set(out.map(({ orderId }) => orderId)).size,
  };
  console.log('\n');
  for (const [name, count] of Object.entries(counts))
    console.log(name.padEnd(16), String(count).padStart(6));
  const wrong =
    counts.lost > 0 ||
    counts.duplicated > 0 ||
    counts['repeats dropped'] !== messages.length - ORDERS;
  console.log(wrong ? '\nThe counts are wrong.' : '\nEach order was invoiced once.');
  process.exitCode = wrong ? 1 : 0;
} finally {
  await app?.kill();
  const staging = [`staging.0.q.${invoices}`, `staging.0.d.${orders}.dead-letter`];
  const own = ['marker.0', ...staging, ...staging.map((it) => `${it}.rmq-stream.canaries`)].map(
    (it) => `${orders}.rmq-stream.${it}`,
  );
  await client.remove(orders, invoices, `${prefix}.reviews`, `${orders}.dead-letter`, ...own);
  await client.close();
  await broker.stop();
  rmSync(cwd, { recursive: true, force: true });
}
