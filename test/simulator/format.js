import { inspect } from 'node:util';

/** Returns `scenario` as JavaScript, in the form that `regressions.js` has. */
export function formatScenario(scenario) {
  return inspect(scenario, { depth: Infinity, maxArrayLength: null, breakLength: 160, compact: 3 });
}

/** `result` is that of `WorkerClient.run`, with a violation. */
export function formatFailure({ scenario, violation }) {
  return [
    `Seed ${scenario.seed} breaks the invariant "${violation.invariant}": ${violation.text}`,
    formatScenario(scenario),
    `To see its history: npm run simulate -- --seed ${scenario.seed} --trace`,
  ].join('\n');
}
