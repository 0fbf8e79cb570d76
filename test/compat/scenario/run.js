// Makes the built library write each of its formats, and kills it with work in flight.
import { sql } from '../../support/postgres.js';
import { until } from '../../support/wait.js';
import { definePipelines, HOUR_MS } from './pipelines.js';

const TRACE_QUEUE = 'trace';
const ALL_SOURCES = Object.keys(definePipelines('resume'));
/** A crash loop blocks every other handler of its process, so that source has an app of its own. */
export const MAIN_SOURCES = ALL_SOURCES.filter((name) => name !== 'crash-loop');
export const getRepartitionCommand = (queue) =>
  `store repartition ${queue} --to 3 --key-field key --yes`;

async function declareTopology({ client }) {
  const declarations = ALL_SOURCES.flatMap((name) => {
    if (name.startsWith('repartition-')) {
      return [[`${name}.0`], [`${name}.1`], [`${name}.out`]];
    }
    const sourceType = { held: 'quorum', 'stream-amqp': 'stream', 'stream-protocol': 'stream' };
    const sinkType = { 'stream-protocol': 'stream' };
    return [
      [name, sourceType[name]],
      [`${name}.out`, sinkType[name]],
    ];
  });
  for (const [queue, type] of [...declarations, ['send-on-commit.out']]) {
    await client.declare(queue, type);
  }
  await client.use(async (channel) => {
    for (const name of ['staged-decided', 'direct-outbox', 'parked-output']) {
      await channel.assertExchange(`${name}.exchange`, 'topic');
    }
    await channel.bindQueue('staged-decided.out', 'staged-decided.exchange', 'total');
    await channel.assertExchange('input', 'direct');
    for (const name of ['delayed-keyless', 'held', 'dead-letters']) {
      await channel.bindQueue(name, 'input', `to-${name}`);
    }
  });
}

/** Publishes through the exchange `input`, with an expiration and a header of each given length. */
function publishPadded({ client }, queue, paddingLengths) {
  const messages = paddingLengths.map((length, index) => [
    { n: index + 1 },
    {
      correlationId: `id-${index + 1}`,
      expiration: String(HOUR_MS),
      headers: { padding: 'x'.repeat(length) },
    },
  ]);
  return client.publish(`to-${queue}`, messages, 'input');
}

async function waitForDepths(app, { client }, expectedDepths) {
  for (const [queue, depth] of Object.entries(expectedDepths)) {
    await app.waitUntil(
      async () => (await client.depth(queue)) >= depth,
      `${depth} messages in ${queue}`,
    );
  }
}

/** Runs an app that stops cleanly, and then the CLI commands that need a stopped app. */
async function runPreparePhase(deployment) {
  const { client } = deployment;
  await client.publish('dedup', [
    [{ n: 1 }, { correlationId: 'short' }],
    [{ n: 2 }, { correlationId: 'short' }],
    [{ n: 3 }, { correlationId: 'long'.repeat(20) }],
  ]);
  await publishPadded(deployment, 'dead-letters', [1, 58_500, 3]);
  await deployment.publishValues('timers', [
    { n: 1, key: 'failed', delayMs: 1 },
    { n: 2, key: 'pending', delayMs: HOUR_MS },
  ]);
  await deployment.publishValues('windows', [
    { n: 1, key: 'a', windowIndex: 0 },
    { n: 2, key: 'a', windowIndex: 1 },
  ]);
  for (const queue of ['pack-1-writer', 'pack-2-writer', 'parked-output', 'join-left']) {
    await deployment.publishNumbers(queue, [1]);
  }
  await deployment.publishNumbers('stream-amqp', [0]);
  await deployment.publishNumbers('stream-protocol', [1, 2]);
  const partitioned = ['repartition-finished', 'repartition-interrupted'];
  for (const queue of partitioned) {
    await deployment.publishPartitioned(queue, 2, [1, 2, 3, 4]);
  }

  const app = await deployment.startApp('prepare', [
    ...['dedup', 'dead-letters', 'timers', 'windows', 'pack-1-writer', 'pack-2-writer'],
    ...['parked-output', 'join-left', 'stream-amqp', 'stream-protocol', ...partitioned],
  ]);
  await waitForDepths(app, deployment, {
    'dedup.out': 3,
    // The dead letter with the large header has two parts.
    'dead-letters.dead-letter': 4,
    'timers.dead-letter': 1,
    'windows.dead-letter': 1,
    'pack-1': 1,
    'pack-2': 1,
    'parked-output.dead-letter': 1,
    'join-left.out': 1,
    'stream-amqp.out': 1,
    'repartition-finished.out': 4,
    'repartition-interrupted.out': 4,
  });
  await app.waitUntil(
    async () => (await app.call('getStatus'))['stream-protocol'].published === 2,
    '2 outputs of stream-protocol',
  );
  await app.stop();

  await deployment.publishNumbers('stream-amqp', [100, 1, 2, 3]);
  for (const queue of partitioned) {
    await deployment.publishPartitioned(queue, 2, [11, 12, 13, 14]);
  }
  await Promise.all([
    deployment.runCli('store seek stream-amqp --reader reader --to 2 --yes'),
    deployment.runCli(getRepartitionCommand('repartition-finished')),
    deployment.runCli(getRepartitionCommand('repartition-interrupted'), {
      failpoints: true,
      expectedCode: 'SIGKILL',
    }),
  ]);
}

/** Sends each kind of admin request, to sources whose responses have the optional fields. */
async function sendAdminRequests(deployment) {
  // A command fails if the app does not acknowledge it within a second, so it is retried.
  const runCommand = (command, options) =>
    until(() => deployment.runCli(command, options).then(() => true), command);
  await Promise.all([
    runCommand('key timers pending'),
    runCommand('key windows a'),
    runCommand('key repartition-finished key-1'),
    runCommand('key join.rmq-stream.state a', { expectedCode: 1 }),
    runCommand('resume dedup'),
    runCommand('store inspect dedup'),
  ]);
  // Last, because `history` is empty in the app's first seconds.
  await runCommand('status delayed-keyed held windows stream-amqp.reader repartition-finished');
}

/** Runs an app until each source is blocked at its failpoint or in its handler, and kills it. */
async function runInterruptPhase(deployment) {
  for (const queue of ['staged-undecided', 'staged-decided', 'direct-outbox', 'delayed-keyed']) {
    await deployment.publishNumbers(queue, [1, 2, 3]);
  }
  await deployment.publishNumbers('join-right', [2]);
  await publishPadded(deployment, 'delayed-keyless', [1]);
  // Properties above 4 KiB are stored in the body of a held message, and smaller ones in a header.
  await publishPadded(deployment, 'held', [1, 5000]);
  await deployment.client.giveBack('held', 3);

  const sourceNames = MAIN_SOURCES.filter((name) => name !== 'repartition-interrupted');
  const app = await deployment.startApp('interrupt', sourceNames);
  await app.call('replayDeadLetters', 'dead-letters', { id: 'id-3' });
  if (deployment.postgres) {
    await app.call('sendOnCommit', { n: 1 });
  }
  await waitForDepths(app, deployment, {
    [`delayed-keyless.rmq-stream.delay.${HOUR_MS}`]: 1,
    'delayed-keyed.out': 1,
    'pack-1.out': 2,
    'pack-2.out': 2,
    'join-right.out': 1,
    'stream-amqp.out': 3,
    'repartition-finished.out': 8,
  });
  for (const name of ['staged-undecided', 'staged-decided']) {
    await app.waitUntil(() => app.child.output.includes(`reached failpoint ${name}`), name);
  }
  await app.waitUntil(async () => {
    const status = await app.call('getStatus');
    return (
      status['direct-outbox'].state === 'stalled' &&
      status['delayed-keyed'].deferred === 2 &&
      status['delayed-keyed'].inFlight === 0 &&
      status.held.inFlight === 2 &&
      status['dead-letters'].inFlight === 1
    );
  }, 'the blocked sources');

  await sendAdminRequests(deployment);
  await app.child.kill();
}

async function startTracing({ broker, vhost, client }) {
  await client.declare(TRACE_QUEUE);
  await broker.node.ctl('trace_on', '-p', vhost);
  await client.use((channel) => channel.bindQueue(TRACE_QUEUE, 'amq.rabbitmq.trace', 'publish.#'));
}

async function stopTracing({ client }) {
  const traced = await client.take(TRACE_QUEUE);
  await client.remove(TRACE_QUEUE);
  return traced.map(({ content, properties: { headers } }) => ({
    exchange: headers.exchange_name,
    routingKey: headers.routing_keys[0],
    headers: headers.properties.headers ?? {},
    body: content,
  }));
}

async function readOutboxPayloads({ postgres }) {
  if (!postgres) {
    return [];
  }
  const query = `SELECT payload FROM ${postgres.schema}.outbox`;
  return (await sql(postgres.connectionString, query)).map(({ payload }) => payload);
}

/**
 * Runs the scenario, and returns its trace: each published message, store write and outbox row,
 * including those that were deleted again.
 */
export async function runScenario(deployment) {
  await Promise.all([startTracing(deployment), declareTopology(deployment)]);
  await runPreparePhase(deployment);
  await runInterruptPhase(deployment);
  return {
    messages: await stopTracing(deployment),
    storeWrites: deployment.readWriteLog(),
    outboxPayloads: await readOutboxPayloads(deployment),
  };
}

/** Returns how often message 1 was running in a crash, not counting the last crash. */
function readMessageCrashCount({ client }) {
  return client.use(async (channel) => {
    const token = await until(() => channel.get('crash-loop.rmq-stream.crashes'));
    const { crashes } = JSON.parse(token.content);
    return crashes.find(([activity]) => /^crash-loop \S{22}$/.test(activity))?.[1] ?? 0;
  });
}

/** Restarts a crashing app until its next start would dead-letter message 1, which is in the holding queue. */
export async function runCrashLoop(deployment) {
  await deployment.publishNumbers('crash-loop', [1, 2, 3]);
  do {
    await deployment.spawnApp('interrupt', ['crash-loop'], 3000).child.exited;
  } while ((await readMessageCrashCount(deployment)) < 2);
}
