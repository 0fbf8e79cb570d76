// The simulator can fail: it notices each missing protection, and each fault that is known.
import { KNOWN_FAULTS } from './known-faults.js';
import { MUTATIONS } from './mutations.js';
import { WorkerClient } from './worker-client.js';
import { createScenario } from './workload/scenario.js';

/** A change to the library shifts a run's latencies, so the scenario is also tried with those of other seeds. */
const MAX_TIMING_COUNT = 100;

const worker = new WorkerClient();
afterAll(() => worker.close());

async function findFailingScenario(client, failingSeed, exposedFault = undefined) {
  for (let seed = failingSeed; seed < failingSeed + MAX_TIMING_COUNT; seed++) {
    const scenario = { ...createScenario(failingSeed), seed };
    if ((await client.run({ scenario, exposedFault })).violation) {
      return scenario;
    }
  }
  return undefined;
}

test.each(Object.entries(MUTATIONS))(
  'a run fails with the mutation %s, and passes without it',
  async (name, { failingSeed }) => {
    const mutatedWorker = new WorkerClient(name);
    const scenario = await findFailingScenario(mutatedWorker, failingSeed).finally(() =>
      mutatedWorker.close(),
    );
    expect(scenario).toBeDefined();
    expect((await worker.run({ scenario })).violation).toBeUndefined();
  },
);

test.each(Object.entries(KNOWN_FAULTS))(
  'a run still meets the known fault %s',
  async (name, { failingSeed }) => {
    expect(await findFailingScenario(worker, failingSeed, name)).toBeDefined();
  },
);
