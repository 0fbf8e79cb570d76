import { runScenario } from './run-scenario.js';
import { areOptionsValid } from './workload/options.js';
import { isActionApplicable } from './workload/scenario.js';

const MAX_RUN_COUNT = 400;
const OPTIONAL_MESSAGE_FIELDS = ['failure', 'duplicateDelayMs', 'durationMs', 'isFuture'];
const OPTIONAL_ACTION_FIELDS = ['repeatCount', 'failpoint', 'connectionIndex'];

function omitKeys(object, keys) {
  return Object.fromEntries(Object.entries(object).filter(([key]) => !keys.includes(key)));
}

/** Returns functions that each remove one run of the `list`'s elements from a scenario: halves first, and single ones last. */
function listRemovals(scenario, list) {
  const removals = [];
  const elements = scenario[list];
  for (let size = Math.ceil(elements.length / 2); size >= 1; size = Math.floor(size / 2)) {
    for (let start = 0; start < elements.length; start += size) {
      const removed = elements.slice(start, start + size);
      removals.push((current) => ({
        ...current,
        [list]: current[list].filter((element) => !removed.includes(element)),
      }));
    }
  }
  return removals;
}

/** Options that need each other share the first two segments of their paths. */
function listOptionRemovals({ options }) {
  const paths = Object.keys(options);
  const prefixes = [...new Set([...paths.map((path) => path.split('.', 2).join('.')), ...paths])];
  return prefixes.map((prefix) => (current) => ({
    ...current,
    options: omitKeys(
      current.options,
      paths.filter((path) => `${path}.`.startsWith(`${prefix}.`)),
    ),
  }));
}

function listFieldRemovals(list, fields) {
  return fields.map((field) => (current) => ({
    ...current,
    [list]: current[list].map((element) =>
      field in element ? omitKeys(element, [field]) : element,
    ),
  }));
}

function isValid({ options, actions, messages }) {
  const ids = messages.map(({ id }) => id);
  const hasSource = ({ source }) =>
    ({ main: true, joined: options['job.join'], table: options['job.lookup'] })[source];
  return (
    messages.every(
      (message) => hasSource(message) && ids.includes(message.correlationId ?? message.id),
    ) &&
    areOptionsValid(options) &&
    actions.every(({ kind }) => isActionApplicable(kind, options))
  );
}

/** Returns a smaller `scenario` that still breaks `invariant`. `settings` are those of `runScenario`. */
export async function shrinkScenario(original, invariant, settings) {
  let smallest = original;
  let runCount = 0;
  const tryEach = async (simplifications) => {
    for (const simplify of simplifications) {
      const candidate = simplify(smallest);
      const isChanged = JSON.stringify(candidate) !== JSON.stringify(smallest);
      if (isChanged && isValid(candidate) && runCount++ < MAX_RUN_COUNT) {
        const { violation } = await runScenario(candidate, settings);
        smallest = violation?.invariant === invariant ? candidate : smallest;
      }
    }
  };
  for (let previous; previous !== smallest;) {
    previous = smallest;
    await tryEach(listRemovals(smallest, 'actions'));
    await tryEach(listRemovals(smallest, 'messages'));
    await tryEach(listOptionRemovals(smallest));
    await tryEach(listFieldRemovals('messages', OPTIONAL_MESSAGE_FIELDS));
    await tryEach(listFieldRemovals('actions', OPTIONAL_ACTION_FIELDS));
  }
  return smallest;
}
