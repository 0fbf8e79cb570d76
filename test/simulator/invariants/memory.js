// An idle replica keeps nothing for the messages that it has finished.
import { FastAbortSignal } from '../engine/abort-controller.js';

/** The library's classes of which each message has an instance. */
const PER_MESSAGE_CLASSES = new Set([
  'WorkItem',
  'ItemOutcome',
  'Context',
  'DeliveryReceipt',
  'IdClaim',
  'PackClaim',
]);
/** The simulator's classes through which the whole simulation could be reached, and data that needs no search. */
const OPAQUE_CLASSES = /^(Simulated|Virtual|BrokerServer|Connection$|Zod|Buffer|Uint8Array|Meter)/;
/** A few may stay in caches of one element. */
const MAX_INSTANCES = 8;
/** Each task waits on a signal a few times. A leak adds a listener for each message or each poll. */
const MAX_LISTENERS = 60;

function listReferences(object) {
  if (OPAQUE_CLASSES.test(getClassName(object))) {
    return [];
  }
  if (object instanceof Map) {
    return [...object.keys(), ...object.values()];
  }
  return object instanceof Set ? [...object] : Object.values(object);
}

function getClassName(object) {
  return object.constructor?.name ?? '';
}

/** Returns a map from each object that `root` reaches through properties and collections to its referrer. It cannot see into closures. */
function findReachable(root) {
  const referrers = new Map([[root, undefined]]);
  for (const object of referrers.keys()) {
    for (const reference of listReferences(object)) {
      if (typeof reference === 'object' && reference !== null && !referrers.has(reference)) {
        referrers.set(reference, object);
      }
    }
  }
  return referrers;
}

function formatPath(referrers, object) {
  const referrer = referrers.get(object);
  return (referrer ? `${formatPath(referrers, referrer)} > ` : '') + getClassName(object);
}

export function checkMemory(simulation, { name, runtime }) {
  const referrers = findReachable(runtime);
  const objects = [...referrers.keys()];
  const instances = objects.filter((object) => PER_MESSAGE_CLASSES.has(getClassName(object)));
  if (instances.length > MAX_INSTANCES) {
    const path = formatPath(referrers, instances.at(-1));
    simulation.reportViolation(
      'memory-leak',
      `${name} is idle, and keeps ${instances.length} objects such as ${path}`,
    );
  }
  const signal = objects.find(
    (object) => object instanceof FastAbortSignal && object.listenerCount > MAX_LISTENERS,
  );
  if (signal) {
    const text = `${name} is idle, and has over ${MAX_LISTENERS} listeners on ${formatPath(referrers, signal)}`;
    simulation.reportViolation('memory-leak', text);
  }
}
