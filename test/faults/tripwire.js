// Kills the process at an exact step of a checkpoint, by wrapping the built library's own methods.
import { Checkpointer } from '../../dist/esm/checkpoint/checkpointer.js';
import { Collector } from '../../dist/esm/checkpoint/collector.js';
import { Journal } from '../../dist/esm/checkpoint/journal.js';
import { Epochs } from '../../dist/esm/output/epochs.js';
import { OutboxRelay } from '../../dist/esm/output/relay.js';
import { Releaser } from '../../dist/esm/output/releaser.js';

export const die = () => process.kill(process.pid, 'SIGKILL');

const hasOutputs = (entries) => entries.some(({ destination }) => destination.sink === 'out');

/** The class, its method, the call before which the process dies, and which calls count. */
const STEPS = {
  collect: [Collector, 'add', 150],
  seal: [Journal, 'commit', 6],
  commit: [OutboxRelay, 'publish', 6, hasOutputs],
  publish: [Checkpointer, 'acknowledge', 6, ({ entries }) => hasOutputs(entries)],
  acknowledge: [Collector, 'complete', 6],
  forget: [Journal, 'forget', 3],
  prepare: [Epochs, 'decide', 6],
  decide: [Releaser, 'decide', 6],
};

export function armTripwire(step) {
  let calls = 0;
  const [type, name, fatalCall, counts = () => true] = STEPS[step];
  const original = type.prototype[name];
  type.prototype[name] = function (...args) {
    if (!counts(...args) || ++calls < fatalCall) return original.apply(this, args);
    // These two steps end with a write that is on its way, to the broker or to the store.
    if (step !== 'acknowledge' && step !== 'forget') die();
    setTimeout(die, 1);
    return original.apply(this, args);
  };
}
