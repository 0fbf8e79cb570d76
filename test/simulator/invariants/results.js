// Each result comes from a successful call, and counts once as far as the guarantee promises.
import { usesOnCommit } from '../workload/handler-code.js';
import { getRoutingKey } from '../workload/producer.js';
import { getGuarantees } from './guarantees.js';
import { listResults } from './pending.js';

/** Returns one value for each call that gave a result of `kind`, in the order of the calls. */
export function listCommittedResults(simulation, kind) {
  const values = listResults(simulation, 'output').filter((value) => value.kind === kind);
  const distinct = new Map(
    values.map((value) => [`${value.callNumber} ${value.batchIndex}`, value]),
  );
  return [...distinct.values()].sort(
    (left, right) => left.callNumber - right.callNumber || left.batchIndex - right.batchIndex,
  );
}

function getExpectedHandler(message, options) {
  if (message.source === 'joined') {
    return 'joined';
  }
  return options['handler.match'] && getRoutingKey(message) === 'event.odd' ? 'odd' : 'main';
}

function checkCalls(simulation) {
  const { history, scenario } = simulation;
  for (const { value } of history.outputs.filter(({ role }) => role === 'output')) {
    const { kind, id, callNumber } = value;
    const call = history.calls[callNumber];
    if (!call.hasSucceeded) {
      simulation.reportViolation(
        'failed-attempt-visible',
        `The output of the failed call ${callNumber} was published`,
      );
    }
    const expected =
      kind === 'result' && getExpectedHandler(history.inputs.get(id).message, scenario.options);
    if (expected && call.handlerName !== expected) {
      simulation.reportViolation(
        'wrong-handler',
        `${id} ran in ${call.handlerName}, not in ${expected}`,
      );
    }
  }
}

/** An output may reach a queue twice only if the guarantee allows it, and then with one message ID. */
function checkDeliveries(simulation) {
  const { deliversOnce, isExactlyOnce } = getGuarantees(simulation);
  const { history } = simulation;
  const firstCopies = new Map();
  for (const output of history.outputs.filter(({ role }) => role !== 'late')) {
    const { role, value, messageId } = output;
    const key = `${value.kind} ${value.id ?? value.ids} of call ${value.callNumber}.${value.batchIndex} in ${role}`;
    const first = firstCopies.get(key);
    firstCopies.set(key, first ?? output);
    if (first && deliversOnce(role)) {
      simulation.reportViolation('duplicate-output', `The ${key} arrived twice`);
    } else if (first && isExactlyOnce && first.messageId !== messageId) {
      simulation.reportViolation('duplicate-output', `The ${key} arrived under two message IDs`);
    }
  }
}

/** Whether the ID of the `earlier` result may have been pruned before another copy of the input met it. */
function mayHaveMissedId({ scenario, history }, input, earlier, later) {
  const retentionMs = scenario.options['source.dedup.retention'] ?? Infinity;
  const [earlierCall, laterCall] = [earlier, later].map(
    ({ callNumber }) => history.calls[callNumber],
  );
  const prunedMs = earlierCall.endMs + retentionMs;
  // A copy that another replica is already running meets the ID only in its commit.
  if (laterCall.replica !== earlierCall.replica && laterCall.endMs >= prunedMs) {
    return true;
  }
  return input.calls.some(
    ({ attempt, startMs, number }) =>
      attempt === 1 && startMs >= prunedMs && number <= laterCall.number,
  );
}

function checkResultCounts(simulation) {
  const { history } = simulation;
  const { isExactlyOnce, dropsDuplicates, isInterrupted } = getGuarantees(simulation);
  const results = listCommittedResults(simulation, 'result');
  for (const [id, input] of history.inputs) {
    const own = results.filter((value) => value.id === id);
    const unexplained = own.filter(
      (value, index) => index === 0 || !mayHaveMissedId(simulation, input, own[index - 1], value),
    );
    const originalCount = input.arrivals.filter(({ isReplay }) => !isReplay).length;
    const maxCount = dropsDuplicates ? 1 : isExactlyOnce ? originalCount : input.arrivals.length;
    if (unexplained.length > maxCount && (isExactlyOnce || !isInterrupted)) {
      const callNumbers = own.map(({ callNumber }) => callNumber);
      simulation.reportViolation(
        'duplicate-result',
        `${id} has results from the calls ${callNumbers.join(', ')}`,
        { id },
      );
    }
  }
}

/** A handler's rows and its output commit together or not at all. */
function checkRows(simulation) {
  const { history, database } = simulation;
  const results = listCommittedResults(simulation, 'result');
  const tables = { tx: 'handler.transaction', onCommit: 'job.onCommit' };
  const formatKeys = (values) =>
    values
      .map(({ id, callNumber }) => `${id}@${callNumber}`)
      .sort()
      .join(' ');
  for (const [table, path] of Object.entries(tables)) {
    const rows = database.rows.filter(
      (row) =>
        row.table === table &&
        history.calls[row.callNumber].replica.generation === history.generation,
    );
    const writers = results.filter(({ id }) => table === 'tx' || usesOnCommit(id));
    const expected = simulation.scenario.options[path] ? formatKeys(writers) : '';
    if (formatKeys(rows) !== expected && !getGuarantees(simulation).mayDropOutputs) {
      simulation.reportViolation(
        'rows',
        `The table ${table} has [${formatKeys(rows)}], and the outputs are [${expected}]`,
      );
    }
  }
}

/** What `sendOnCommit()` sends arrives if its transaction has committed, and once for each that has. */
function checkOutbox(simulation) {
  if (simulation.scenario.options['producer.kind'] !== 'outbox') {
    return;
  }
  const mayRepeat = simulation.history.getEventCount('brokerRestart') > 0;
  for (const [id, { arrivals, sendCount, acceptedMs }] of simulation.history.inputs) {
    const count = arrivals.filter(({ isReplay }) => !isReplay).length;
    if (count > (acceptedMs === undefined ? 0 : sendCount) && !mayRepeat) {
      simulation.reportViolation(
        'duplicate-output',
        `${id} was sent ${sendCount} times, and arrived ${count} times`,
      );
    }
  }
}

export function checkResults(simulation) {
  checkCalls(simulation);
  checkDeliveries(simulation);
  checkResultCounts(simulation);
  checkRows(simulation);
  checkOutbox(simulation);
}
