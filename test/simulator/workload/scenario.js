import { Random } from '../engine/random.js';
import { FAULTS } from '../faults.js';
import { OPERATIONS } from '../operations.js';
import { drawMessages } from './messages.js';
import { drawOptions } from './options.js';

/**
 * Faults and operations by kind. Each has a `weight`, `drawParameters(random, options)` and
 * `run(simulation, action)`. It may have `isApplicable(options)`.
 */
export const ACTIONS = { ...FAULTS, ...OPERATIONS };

export function isActionApplicable(kind, options) {
  return ACTIONS[kind].isApplicable?.(options) ?? true;
}

const OUTAGE_PER_REPETITION_MS = 500;

/** Most actions start just after a burst of messages, when there is work to disturb. */
function drawActions(random, options, messages) {
  const kinds = Object.keys(ACTIONS)
    .filter((kind) => isActionApplicable(kind, options))
    .flatMap((kind) => Array(ACTIONS[kind].weight).fill(kind));
  const actions = Array.from({ length: random.pickElement([0, 1, 2, 2, 3, 4, 6]) }, () => {
    const kind = random.pickElement(kinds);
    const offsetMs = random.nextInteger(0, random.pickElement([0, 50, 500, 5000]));
    const messageMs = random.pickElement(messages).atMs;
    const action = {
      kind,
      atMs: messageMs + offsetMs,
      ...ACTIONS[kind].drawParameters(random, options),
    };
    // An outage keeps messages unacknowledged, so that each repetition redelivers the same ones.
    const durationMs = offsetMs + action.repeatCount * OUTAGE_PER_REPETITION_MS;
    const outage = { kind: 'handlerOutage', atMs: messageMs, failureKind: 'throw', durationMs };
    if (action.repeatCount > 3 && random.nextBoolean()) {
      return [outage, action];
    }
    return ACTIONS[kind].expandAction?.(action, messageMs) ?? [action];
  });
  return actions.flat().sort((left, right) => left.atMs - right.atMs);
}

/** Returns plain data that describes a whole run. `seed` also decides the run's latencies and random IDs. */
export function createScenario(seed) {
  const random = new Random(seed, 'scenario');
  const options = drawOptions(random);
  const messages = drawMessages(random, options);
  return { seed, options, messages, actions: drawActions(random, options, messages) };
}
