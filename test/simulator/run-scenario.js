import { KNOWN_FAULTS } from './known-faults.js';
import { Simulation } from './simulation.js';

/**
 * Runs `scenario`. `violation` is its first violation that no known fault explains, and `knownFaults` names
 * those that explain the others. `exposedFault` names a known fault to treat as new, in place of all other violations.
 */
export async function runScenario(scenario, { isTraced, exposedFault } = {}) {
  const simulation = new Simulation(scenario, { isTraced });
  await simulation.run();
  const { violations, loop, trace, history } = simulation;
  const findKnownFault = (violation) =>
    Object.keys(KNOWN_FAULTS).find((name) => KNOWN_FAULTS[name].explains(violation, simulation));
  return {
    violation: violations.find((violation) => findKnownFault(violation) === exposedFault),
    knownFaults: [...new Set(violations.flatMap((violation) => findKnownFault(violation) ?? []))],
    releases: history.releases,
    virtualMs: loop.nowMs,
    traceLines: trace.lines,
  };
}
