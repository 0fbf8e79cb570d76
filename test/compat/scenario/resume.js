// Runs the built library on a restored recording of the scenario.
import { readStream } from '../vhost-snapshot.js';
import { HOUR_MS } from './pipelines.js';
import { getRepartitionCommand, MAIN_SOURCES } from './run.js';

const OUTPUT_TIMEOUT_MS = 60_000;
const SOURCES_WITH_DEAD_LETTERS = ['dead-letters', 'parked-output', 'timers', 'windows'];

/** Publishes duplicates of recorded inputs, and new inputs whose results depend on recorded state. */
async function publishInputs(deployment) {
  for (const queue of ['staged-undecided', 'staged-decided', 'direct-outbox', 'delayed-keyed']) {
    await deployment.publishNumbers(queue, [1, 2, 3, 4]);
  }
  await deployment.client.publish('dedup', [
    [{ n: 1 }, { correlationId: 'short' }],
    [{ n: 2 }, { correlationId: 'short' }],
    [{ n: 3 }, { correlationId: 'long'.repeat(20) }],
    [{ n: 4 }, { correlationId: 'new' }],
  ]);
  await deployment.publishValues('windows', [
    { n: 3, key: 'a', windowIndex: 1 },
    { n: 4, key: 'a', windowIndex: 2 },
  ]);
  await deployment.publishNumbers('join-left', [1, 3]);
  await deployment.publishNumbers('join-right', [2]);
  await deployment.publishNumbers('stream-amqp', [4]);
  await deployment.publishNumbers('stream-protocol', [3]);
  for (const queue of ['repartition-finished', 'repartition-interrupted']) {
    await deployment.publishPartitioned(queue, 3, [1, 2, 3, 4, 21, 22, 23, 24]);
  }
}

async function readOutputs({ client }, name) {
  const queue = `${name}.out`;
  const messages =
    name === 'stream-protocol' ? await readStream(client, queue) : await client.take(queue);
  return messages.map(({ content }) => JSON.parse(content));
}

async function waitUntilIdle(app) {
  const isIdle = ({ inFlight, staged, backlog = 0 }) => inFlight + staged + backlog === 0;
  await app.waitUntil(
    async () => Object.values(await app.call('getStatus')).every(isIdle),
    'every source to be idle',
    OUTPUT_TIMEOUT_MS,
  );
}

/**
 * Finishes the interrupted work, two hours after `recordedAtMs`. It waits for as many outputs as `expectedOutputs` has.
 * Returns the outputs and the dead letters before their replay, by source, and the report of the key with a pending timer.
 */
export async function resumeScenario(deployment, { recordedAtMs, expectedOutputs }) {
  const { client } = deployment;
  deployment.clockOffsetMs = recordedAtMs + 2 * HOUR_MS - Date.now();
  await client.use(async (channel) => {
    await channel.bindQueue('direct-outbox.out', 'direct-outbox.exchange', '#');
    await channel.bindQueue('parked-output.out', 'parked-output.exchange', '#');
  });
  const [crashLoopApp] = await Promise.all([
    deployment.startApp('resume', ['crash-loop']),
    deployment.runCli(getRepartitionCommand('repartition-interrupted')),
  ]);
  await publishInputs(deployment);
  const app = await deployment.startApp('resume', MAIN_SOURCES);

  const deadLetters = {};
  for (const name of SOURCES_WITH_DEAD_LETTERS) {
    deadLetters[name] = await app.call('listDeadLetters', name);
    await app.call('replayDeadLetters', name);
  }

  const outputs = {};
  async function collectOutputs() {
    for (const name of Object.keys(expectedOutputs)) {
      // Reading a stream does not remove its messages.
      const earlier = name === 'stream-protocol' ? [] : (outputs[name] ?? []);
      outputs[name] = [...earlier, ...(await readOutputs(deployment, name))];
    }
    return Object.entries(expectedOutputs).every(
      ([name, { length }]) => outputs[name].length >= length,
    );
  }
  // After a timeout, the caller's assertions name the missing outputs.
  await app.waitUntil(collectOutputs, 'the outputs', OUTPUT_TIMEOUT_MS).catch(console.error);
  await Promise.all([app, crashLoopApp].map(waitUntilIdle));

  deadLetters['crash-loop'] = await crashLoopApp.call('listDeadLetters', 'crash-loop');
  const timerKey = await app.call('inspectKey', 'timers', 'pending');
  await Promise.all([app.stop(), crashLoopApp.stop()]);
  await collectOutputs();
  return { outputs, deadLetters, timerKey };
}
