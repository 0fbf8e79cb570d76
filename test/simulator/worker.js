// A child process that runs the scenarios that `worker-client.js` sends it, one at a time.
import { register } from 'node:module';
import { MUTATIONS } from './mutations.js';

const [mutationName] = process.argv.slice(2);
if (mutationName) {
  register('./mutation-hooks.js', import.meta.url, {
    data: { edits: MUTATIONS[mutationName].edits },
  });
}
// The hook applies only to modules that are loaded after it.
const { listFeatures } = await import('./coverage.js');
const { runScenario } = await import('./run-scenario.js');
const { shrinkScenario } = await import('./shrink.js');
const { createScenario } = await import('./workload/scenario.js');

async function handleRequest({ seed, scenario: given, isTraced, shrinks, exposedFault }) {
  const startUsage = process.cpuUsage();
  let scenario = given ?? createScenario(seed);
  // The library creates many errors, and their stacks would take a tenth of the time.
  Error.stackTraceLimit = isTraced ? 10 : 0;
  let result = await runScenario(scenario, { isTraced, exposedFault });
  const { user, system } = process.cpuUsage(startUsage);
  const measurement = {
    virtualMs: result.virtualMs,
    cpuMs: (user + system) / 1000,
    features: listFeatures(scenario, result.releases),
  };
  if (result.violation && shrinks) {
    scenario = await shrinkScenario(scenario, result.violation.invariant, { exposedFault });
    Error.stackTraceLimit = 10;
    result = await runScenario(scenario, { isTraced, exposedFault });
  }
  return { ...result, ...measurement, scenario };
}

process.on('message', async (request) => process.send(await handleRequest(request)));
process.send('ready');
