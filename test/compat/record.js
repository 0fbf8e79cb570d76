// Run once for each release, after `npm run build`: node test/compat/record.js <version>
import { startPostgres } from '../support/postgres.js';
import { startRabbitMq } from '../support/rabbitmq.js';
import { createVhosts, Deployment, STORE_TYPES } from './scenario/deployment.js';
import { runCrashLoop, runScenario } from './scenario/run.js';
import { dumpSchema, readFiles, saveRecording } from './snapshot.js';
import { takeVhostSnapshot } from './vhost-snapshot.js';

async function recordScenario(deployment) {
  const trace = await runScenario(deployment);
  await runCrashLoop(deployment);
  return {
    recordedAtMs: Date.now(),
    trace,
    vhost: await takeVhostSnapshot(deployment),
    files: readFiles(deployment.workingDirectory),
    schema: deployment.postgres && (await dumpSchema(deployment.postgres)),
  };
}

const release = process.argv[2];
if (!release) {
  throw new Error('The version is missing. Run: node test/compat/record.js <version>');
}
const [broker, postgres] = await Promise.all([startRabbitMq({ streams: true }), startPostgres()]);
try {
  await createVhosts(broker, STORE_TYPES);
  const entries = STORE_TYPES.map(async (storeType) => {
    const postgresUrl = storeType === 'postgres' ? postgres.url : undefined;
    const deployment = new Deployment({ broker, vhost: storeType, postgresUrl });
    return [storeType, await recordScenario(deployment).finally(() => deployment.close())];
  });
  saveRecording(release, Object.fromEntries(await Promise.all(entries)));
} finally {
  await Promise.all([broker.stop(), postgres.stop()]);
}
