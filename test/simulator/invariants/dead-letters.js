// Each dead letter has a cause, and is in its queue once.
import { getGuarantees } from './guarantees.js';
import { findConflictingIds } from './pending.js';
import { listCommittedResults } from './results.js';

const DEFAULT_ATTEMPTS = 3;
/** Three crashes start the isolation of messages, and three more blame one. */
const CRASHES_FOR_DEAD_LETTER = 5;
const OWN_CRASH_COUNT = 3;

function hasUsedAttempts({ history }, { calls }) {
  const attempts = Math.min(
    ...history.releases.map((options) => options['handler.retry.attempts'] ?? DEFAULT_ATTEMPTS),
  );
  const failedCalls = calls.filter(({ hasSucceeded }) => !hasSucceeded);
  const isFinal = ({ failureKind }) =>
    failureKind === 'nonRetryable' || failureKind === 'retryLater';
  return failedCalls.length >= attempts || failedCalls.some(isFinal);
}

/** `checkWindows` judges the reason 'late'. */
function isJustified(simulation, { reason, role, kind }, input) {
  const { history, scenario } = simulation;
  const { message } = input;
  const isDelayed = history.getEventCount('freeze', 'networkStall') > 0;
  switch (reason) {
    case 'handler-failed':
      return hasUsedAttempts(simulation, input);
    case 'timeout':
      return isDelayed || hasUsedAttempts(simulation, input);
    case 'commit-failed':
      return isDelayed;
    case 'crash-loop':
      return (
        history.getEventCount('crash') >= CRASHES_FOR_DEAD_LETTER ||
        input.calls.filter(({ failureKind }) => failureKind === 'crash').length >= OWN_CRASH_COUNT
      );
    case 'undecodable':
    case 'missing-id':
      return message.failure?.kind === 'undecodable';
    case 'invalid':
      return message.isFuture && scenario.options['handler.window.maxAhead'] !== undefined;
    case 'id-conflict':
      // The next stage sees a second result of one input as other content under a known ID.
      return role === 'output'
        ? input.calls.filter(({ hasSucceeded }) => hasSucceeded).length > 1
        : findConflictingIds(scenario).includes(message.id);
    case 'undeliverable':
      return kind === 'output' && history.getEventCount('deletedSink') > 0;
    default:
      return reason === 'late';
  }
}

function checkCauses(simulation) {
  for (const deadLetter of simulation.history.deadLetters) {
    const { ids, reason, error } = deadLetter;
    const inputs = ids.flatMap((id) => simulation.history.inputs.get(id) ?? []);
    if (inputs.length > 0 && !inputs.some((input) => isJustified(simulation, deadLetter, input))) {
      simulation.reportViolation(
        'unjustified-dead-letter',
        `${ids} is a dead letter without a cause (${reason}: ${error})`,
      );
    }
  }
}

function checkCounts(simulation) {
  const { history } = simulation;
  const { isExactlyOnce, isInterrupted, deliversOnce } = getGuarantees(simulation);
  // A crash during a move to the holding queue, a replay or a repartition leaves copies.
  const mayHaveCopies = history.getEventCount('quarantine', 'replay', 'repartition', 'seek') > 0;
  if (!isExactlyOnce || mayHaveCopies) {
    return;
  }
  const isStaged = history.releases.every((options) => {
    const guarantee = options['source.deadLetter.guarantee'];
    return guarantee ? guarantee === 'exactly-once' : options['sink.guarantee'] !== 'at-least-once';
  });
  const mayRepeat =
    !isStaged || !deliversOnce('final') || history.getEventCount('listDeadLetters') > 0;
  const deadLetters = history
    .listDeadLetters()
    .filter(({ kind, role }) => kind === 'message' && (role === 'input' || role === 'joined'));
  const results = listCommittedResults(simulation, 'result');
  const hasShortRetention = simulation.scenario.options['source.dedup.retention'] !== undefined;
  for (const [id, { arrivals }] of history.inputs) {
    const letterIds = deadLetters
      .filter(({ ids }) => ids.includes(id))
      .map(({ letterId }) => letterId);
    const deadLetterCount = mayRepeat ? new Set(letterIds).size : letterIds.length;
    const resultCount = results.filter((value) => value.id === id).length;
    // Once one of several copies has died and is acknowledged, a redelivered one is taken to be new.
    // So is the dead delivery itself, if a broker restart has lost its acknowledgement.
    const mayRunAgain =
      hasShortRetention ||
      (arrivals.length > 1 && isInterrupted) ||
      history.getEventCount('brokerRestart') > 0;
    const hasRepeatedId = new Set(letterIds).size < deadLetterCount && !hasShortRetention;
    const hasTooMany = deadLetterCount > 0 && deadLetterCount + resultCount > arrivals.length;
    if (hasRepeatedId || (hasTooMany && !mayRunAgain)) {
      const text = `${id} arrived ${arrivals.length} times, and has ${resultCount} results and the dead letters ${letterIds}`;
      simulation.reportViolation('duplicate-dead-letter', text);
    }
  }
}

export function checkDeadLetters(simulation) {
  checkCauses(simulation);
  checkCounts(simulation);
}
