// Keyed state, joins, timers and look-ups, against what the committed calls imply.
import { getGuarantees } from './guarantees.js';
import { listCommittedResults } from './results.js';

/** Each result lists the IDs in its key's state. That must be the previous result's list and its own ID. */
function checkStateChains(simulation, results) {
  const { history, scenario } = simulation;
  const ttlMs = scenario.options['handler.state.ttl'] ?? Infinity;
  const hasClockJumped = history.getEventCount('clockJump') > 0;
  const previousByKey = new Map();
  for (const result of results) {
    const { id, key, stateIds, callNumber } = result;
    const previous = previousByKey.get(key);
    const expected = [...(previous?.stateIds ?? []), id];
    const idleMs =
      previous && history.calls[callNumber].startMs - history.calls[previous.callNumber].startMs;
    const mayHaveExpired = ttlMs < Infinity && (idleMs >= ttlMs - 1 || hasClockJumped);
    if (`${stateIds}` !== `${expected}` && !(mayHaveExpired && stateIds.length === 1)) {
      simulation.reportViolation(
        'state',
        `After ${id} the state of ${key} is [${stateIds}], not [${expected}]`,
      );
      return;
    }
    previousByKey.set(key, result);
  }
}

/** A timer fires at most once for each time that it was set, and never early. */
function checkTimers(simulation, results) {
  const hasClockJumped = simulation.history.getEventCount('clockJump') > 0;
  const mayRepeat =
    !getGuarantees(simulation).isExactlyOnce && simulation.history.getEventCount('replay') > 0;
  const timers = listCommittedResults(simulation, 'timer');
  for (const { id, dueMs, firedMs } of timers) {
    const setCount = results.filter((value) => value.id === id).length;
    const firedCount = timers.filter((value) => value.id === id).length;
    if (firedCount > setCount && !mayRepeat) {
      simulation.reportViolation(
        'timer',
        `The timer ${id} was set ${setCount} times, and fired ${firedCount} times`,
      );
    }
    if (firedMs < dueMs && !hasClockJumped) {
      simulation.reportViolation('timer', `The timer ${id} fired ${dueMs - firedMs} ms early`);
    }
  }
}

/** A look-up sees every update that was queued before its process started, and none of another key. */
function checkLookups(simulation, results) {
  const { history } = simulation;
  const deadIds = history.deadLetters.flatMap(({ ids }) => ids);
  const updates = [...history.inputs.values()]
    .filter(({ message }) => message.source === 'table')
    .map(({ message: { id, key }, acceptedMs }) => ({
      id,
      key,
      acceptedMs,
      revision: Number(id.slice(1)) + 1,
    }));
  for (const { id, key, tableRevision = 0, callNumber } of results) {
    const { startMs } = history.calls[callNumber].replica;
    const own = updates.filter((update) => update.key === key);
    const missed = own.find(
      (update) =>
        update.acceptedMs < startMs &&
        update.revision > tableRevision &&
        !deadIds.includes(update.id),
    );
    const isKnown = tableRevision === 0 || own.some(({ revision }) => revision === tableRevision);
    if (!isKnown || (missed && history.getEventCount('clockJump') === 0)) {
      simulation.reportViolation(
        'lookup',
        `${id} read revision ${tableRevision} of ${key}, and missed ${missed?.id}`,
      );
    }
  }
}

export function checkState(simulation) {
  const { options } = simulation.scenario;
  const results = listCommittedResults(simulation, 'result');
  if (options['job.lookup']) {
    checkLookups(simulation, results);
  }
  if (getGuarantees(simulation).mayDropOutputs) {
    return;
  }
  if (options['handler.state.initial']) {
    checkStateChains(simulation, results);
  }
  checkTimers(simulation, results);
}
