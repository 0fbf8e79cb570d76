import { getGuarantees } from './guarantees.js';
import { listResults } from './pending.js';
import { listCommittedResults } from './results.js';

/** Reports the first result in `values` that follows the result of a later input of its key and source. */
function checkSequence(simulation, invariant, values) {
  const { history } = simulation;
  const { mayLoseInputs, mayDropOutputs } = getGuarantees(simulation);
  const deadIds = new Set(history.deadLetters.flatMap(({ ids }) => ids));
  const seenIds = new Set();
  const latestByKey = new Map();
  for (const { id } of values) {
    const { message, arrivals } = history.inputs.get(id);
    const mayComeFromLaterCopy = arrivals.length > 1 && (mayLoseInputs || mayDropOutputs);
    if (seenIds.has(id) || deadIds.has(id) || mayComeFromLaterCopy) {
      continue;
    }
    seenIds.add(id);
    const key = `${message.source} ${message.key}`;
    const latest = latestByKey.get(key);
    if (latest?.sequence > arrivals[0].sequence) {
      simulation.reportViolation(
        invariant,
        `${latest.id} passed ${id}, which has the same key and arrived first`,
      );
      return;
    }
    latestByKey.set(key, { id, sequence: arrivals[0].sequence });
  }
}

/** The messages of a key run, and their outputs arrive, in the order of their queue. */
export function checkOrder(simulation) {
  const { handlesKeyInOrder, mayReorderOutputs, isExactlyOnce } = getGuarantees(simulation);
  // Without a key, a batch that fails is halved, and the second half runs before the retry of the first.
  const isSplit = (options) => options['handler.batch.size'] && !options['handler.key'];
  if (handlesKeyInOrder && isExactlyOnce && !simulation.history.releases.some(isSplit)) {
    checkSequence(simulation, 'processing-order', listCommittedResults(simulation, 'result'));
  }
  if (handlesKeyInOrder && !mayReorderOutputs) {
    const results = listResults(simulation, 'output').filter(({ kind }) => kind === 'result');
    checkSequence(simulation, 'output-order', results);
  }
}
