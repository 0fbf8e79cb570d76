import { OPTION_DRAWS } from './workload/option-draws.js';
import { ACTIONS } from './workload/scenario.js';

/** An option with a few named values counts once for each of them. */
function formatOption([path, value]) {
  return typeof value === 'string' && /guarantee|type|kind|Style/i.test(path)
    ? `${path}=${value}`
    : path;
}

function listOptions(options) {
  return Object.entries(options).map(formatOption);
}

const ALL_OPTIONS = [
  ...new Set(OPTION_DRAWS.flatMap(({ choices }) => choices.flatMap(listOptions))),
].sort();
const ALL_ACTIONS = Object.keys(ACTIONS).sort();

function listPairs(lefts, rights) {
  const isSameList = lefts === rights;
  return lefts.flatMap((left) =>
    rights.filter((right) => !isSameList || left < right).map((right) => `${left} + ${right}`),
  );
}

function listPairsByKind(options, actions) {
  return {
    'option and option': listPairs(options, options),
    'option and fault': listPairs(options, actions),
    'fault and fault': listPairs(actions, actions),
  };
}

/** Returns the names of the options and of the faults and operations that one run has had. */
export function listFeatures(scenario, releases) {
  return {
    options: [...new Set(releases.flatMap(listOptions))],
    actions: [...new Set(scenario.actions.map(({ kind }) => kind))],
  };
}

/** Counts how many runs have had each pair of options and faults. */
export class Coverage {
  #runCounts = new Map();

  add({ options, actions }) {
    for (const pair of Object.values(listPairsByKind(options, actions)).flat()) {
      this.#runCounts.set(pair, (this.#runCounts.get(pair) ?? 0) + 1);
    }
  }

  /** The totals include the pairs that cannot occur together. */
  formatSummary() {
    const parts = Object.entries(listPairsByKind(ALL_OPTIONS, ALL_ACTIONS)).map(([kind, pairs]) => {
      const coveredCount = pairs.filter((pair) => this.#runCounts.has(pair)).length;
      return `${kind} ${coveredCount} of ${pairs.length}`;
    });
    return `Pairs covered: ${parts.join(', ')}`;
  }

  /** Returns a line for each pair, with the number of runs that have had it. */
  formatPairs() {
    const pairs = Object.values(listPairsByKind(ALL_OPTIONS, ALL_ACTIONS)).flat();
    return pairs.map((pair) => `${this.#runCounts.get(pair) ?? 0}\t${pair}`).join('\n');
  }
}
