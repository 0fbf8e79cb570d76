import { getLastRole } from '../workload/topology.js';
import { getGuarantees } from './guarantees.js';

/** By history: the last result of `findPendingIds`, which is polled. */
const cache = new WeakMap();

/** Returns the output values of the current generation that have reached the queue with `role`, or are parked. */
export function listResults({ history }, role) {
  const delivered = history.outputs.filter((output) => output.role === role);
  const parked = history.listDeadLetters().filter(({ kind }) => kind === 'output');
  return [...delivered, ...parked]
    .map(({ value }) => value)
    .filter(
      ({ callNumber }) => history.calls[callNumber]?.replica.generation === history.generation,
    );
}

export function getWindowsPerMessage(options) {
  const { 'handler.window.size': size, 'handler.window.slide': slide } = options;
  return slide ? size / slide : 1;
}

/** Returns the inputs that share a correlation ID with another. */
export function findConflictingIds({ messages }) {
  return messages
    .filter(({ correlationId }) => correlationId)
    .flatMap(({ id, correlationId }) => [id, correlationId]);
}

/** Counts the `results` and dead letters of each kind for each ID, under keys such as 'timer m3'. */
function countOutcomes(simulation) {
  const { history, scenario } = simulation;
  const counts = new Map();
  const add = (kind, ids) =>
    ids.forEach((id) => counts.set(`${kind} ${id}`, (counts.get(`${kind} ${id}`) ?? 0) + 1));
  for (const { kind, id, ids = [id] } of listResults(simulation, getLastRole(scenario.options))) {
    add(kind, ids);
  }
  const firingKind = scenario.options['handler.window.add'] ? 'window' : 'timer';
  for (const { kind, ids, role, generation } of history.listDeadLetters()) {
    if (kind !== 'output' && (generation === history.generation || role === 'upstream')) {
      add(kind === 'firing' ? firingKind : 'dead', ids);
    }
  }
  add(
    'dead',
    history.outputs.filter(({ role }) => role === 'late').map(({ value }) => value.id),
  );
  return (kind, id) => counts.get(`${kind} ${id}`) ?? 0;
}

/** Returns the IDs of the accepted inputs that are still due a result or a dead letter. */
export function findPendingIds(simulation) {
  const { history } = simulation;
  const version = `${history.changeCount} ${history.countDeadLetterMessages()}`;
  if (cache.get(history)?.version !== version) {
    cache.set(history, { version, ids: computePendingIds(simulation) });
  }
  return cache.get(history).ids;
}

function computePendingIds(simulation) {
  const { history, scenario } = simulation;
  const { options } = scenario;
  const { mayLoseInputs, mayDropOutputs } = getGuarantees(simulation);
  if (mayLoseInputs || mayDropOutputs) {
    return [];
  }
  const getCount = countOutcomes(simulation);
  const droppableIds =
    options['source.dedup.onConflict'] === 'drop' ? findConflictingIds(scenario) : [];
  const isComplete = ({ id, isFuture }) => {
    if (options['handler.window.add']) {
      return isFuture || getCount('window', id) >= getWindowsPerMessage(options);
    }
    return getCount('result', id) > 0 && (!options['handler.onTimer'] || getCount('timer', id) > 0);
  };
  return [...history.inputs.values()]
    .filter(({ message, acceptedMs }) => acceptedMs !== undefined && message.source !== 'table')
    .map(({ message }) => message)
    .filter((message) => !isComplete(message) && getCount('dead', message.id) === 0)
    .map(({ id }) => id)
    .filter((id) => !droppableIds.includes(id));
}
