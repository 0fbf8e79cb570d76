// Today's code carries on from what each release stored, even when it was killed in mid-flow.
import { EXACT, useTrials } from '../faults/trial.js';
import { createDatabase } from '../support/postgres.js';
import { usePrivateBroker } from '../support/private-broker.js';
import { optionsOf, restoreTrial } from './cases.js';
import { findMissingFields } from './fields.js';
import { createVhosts, Deployment, STORE_TYPES } from './scenario/deployment.js';
import { getExpectedOutputs } from './scenario/expected-outputs.js';
import { resumeScenario } from './scenario/resume.js';
import { runScenario } from './scenario/run.js';
import { listReleases, loadRecording, restoreFiles, restoreSchema } from './snapshot.js';
import { restoreVhostSnapshot } from './vhost-snapshot.js';

/**
 * Recorded fields and queues that today's code no longer writes, as the failing test prints them.
 * Add one only together with the code that migrates it.
 */
const MIGRATED_NAMES = new Set<string>([]);
const SCENARIO_TIMEOUT_MS = 400_000;

const scenarioReleases = listReleases().filter((release) => release !== '0.1.0');
const broker: any = usePrivateBroker({ streams: true });

async function withDeployment(vhost, storeType, run) {
  await createVhosts(broker, [vhost]);
  const postgresUrl =
    storeType === 'postgres'
      ? await createDatabase(process.env.TEST_POSTGRES_URL, 'SELECT 1')
      : undefined;
  const deployment = new Deployment({ broker, vhost, postgresUrl });
  return run(deployment).finally(() => deployment.close());
}

const sortByJson = (values) =>
  values.toSorted((left, right) => JSON.stringify(left).localeCompare(JSON.stringify(right)));

describe('from 0.1.0', () => {
  const newTrial = useTrials(() => broker.url);

  test.each(Object.entries(loadRecording('0.1.0')))('%s', async (name, snapshot: any) => {
    const trial = await newTrial(optionsOf(name, process.env.TEST_POSTGRES_URL));
    await restoreTrial(trial, snapshot);
    // The release that follows has mended the handler which killed the process.
    trial.settings.poison = undefined;
    await trial.send(100);
    trial.spawn();
    const verdict = await trial.finish();
    // A direct sink repeats what was published before the kill.
    expect(verdict).toMatchObject(
      name.includes('direct') ? { ...EXACT, repeated: expect.any(Number) } : EXACT,
    );
  });
});

describe.each(scenarioReleases)('resumed from %s', (release) => {
  describe.each(STORE_TYPES)('on the %s store', (storeType) => {
    const expectedOutputs = getExpectedOutputs(storeType);
    let result;

    beforeAll(async () => {
      const { recordedAtMs, vhost, files, schema } = loadRecording(release)[storeType];
      result = await withDeployment(`${release}-${storeType}`, storeType, async (deployment) => {
        await restoreVhostSnapshot(deployment, vhost);
        restoreFiles(deployment.workingDirectory, files);
        if (schema) {
          await restoreSchema(deployment.postgres, schema);
        }
        return resumeScenario(deployment, { recordedAtMs, expectedOutputs });
      });
    }, SCENARIO_TIMEOUT_MS);

    test.each(Object.entries(expectedOutputs))(
      'the sink of %s gets each expected output once',
      (name, expected) => {
        expect(sortByJson(result.outputs[name])).toEqual(sortByJson(expected));
      },
    );

    test('listDeadLetters returns each recorded dead letter with its kind and reason', () => {
      const failed = { reason: 'handler-failed', attempts: 1, deaths: 1 };
      const message = { ...failed, kind: 'message', routingKey: 'to-dead-letters' };
      expect(result.deadLetters).toMatchObject({
        'dead-letters': [message, message],
        'parked-output': [{ kind: 'output', reason: 'undeliverable' }],
        timers: [{ ...failed, kind: 'firing' }],
        windows: [{ ...failed, kind: 'firing' }],
      });
    });

    test('the message with three recorded crashes becomes a crash-loop dead letter', () => {
      expect(result.deadLetters['crash-loop']).toMatchObject([
        { reason: 'crash-loop', properties: { correlationId: 'id-1' } },
      ]);
    });

    test('inspectKey returns a recorded state value that holds a Map and a Date', () => {
      expect(result.timerKey.state).toEqual([[2, '1970-01-01T00:00:00.000Z']]);
    });
  });
});

// A reader ignores a renamed field that is optional or only informative, so resuming does not detect each rename.
describe("the scenario on today's code", () => {
  const recordings = scenarioReleases.map((release) => [release, loadRecording(release).postgres]);
  const isNotMigrated = (name) => !MIGRATED_NAMES.has(name);
  const existingQueues = new Set();
  let trace;

  // Both stores hold the same values, and only PostgreSQL has outbox rows.
  beforeAll(async () => {
    await withDeployment('today', 'postgres', async (deployment) => {
      trace = await runScenario(deployment);
      for (const { name } of recordings.flatMap(([, { vhost }]) => vhost.queues)) {
        if (await deployment.client.inspect(name)) {
          existingQueues.add(name);
        }
      }
    });
  }, SCENARIO_TIMEOUT_MS);

  test.each(recordings)('writes each field that %s wrote', (_, recording) => {
    expect(findMissingFields(recording.trace, trace).filter(isNotMigrated)).toEqual([]);
  });

  test.each(recordings)('declares each queue that %s declared', (_, recording) => {
    const missingQueues = recording.vhost.queues
      .map(({ name }) => name)
      // `runScenario` does not include the crash loop, and an expiry queue holds no data.
      .filter((name) => !/^crash-loop\.|\.expiry$/.test(name) && !existingQueues.has(name));
    expect(missingQueues.filter(isNotMigrated)).toEqual([]);
  });
});
