// `drain()` and `status()` agree with the broker and with the history.
import { getQueueRole } from '../workload/topology.js';
import { getGuarantees } from './guarantees.js';
import { findPendingIds, listResults } from './pending.js';
import { listCommittedResults } from './results.js';

/** `drain()` does not wait for delayed retries, timers or open windows. */
function isExemptFromDrain({ history, scenario: { options } }, id) {
  const { message, calls } = history.inputs.get(id);
  const mayBeDelayed = history.releases.some((release) => release['handler.retry.delayed']);
  const hasFailed = ({ hasSucceeded }) => !hasSucceeded;
  const keyHasFailed = [...history.inputs.values()].some(
    (input) => input.message.key === message.key && input.calls.some(hasFailed),
  );
  return (mayBeDelayed && keyHasFailed) || (options['handler.window.add'] && calls.length > 0);
}

/** Calls `drain()`. When it resolves on the only replica, each message from before the call must have its result. */
export async function checkDrain(simulation, replica) {
  const { loop, history, deployment, trace } = simulation;
  const startMs = loop.nowMs;
  const replicaCount = history.replicas.length;
  const isAlone = () => deployment.slots.length === 1 && history.replicas.length === replicaCount;
  const wasAlone = isAlone();
  let pendingIds = [];
  const { error } = await replica.process.run(async () => {
    await replica.runtime.drain(undefined);
    const tasks = [...replica.runtime.sources.values()].flatMap((source) => source.tasks);
    const isRunning = tasks.every(({ phase }) => phase === 'running');
    const resultIds = listResults(simulation, 'output').map(({ id }) => id);
    const isDue = (id) =>
      history.inputs.get(id).acceptedMs < startMs &&
      !isExemptFromDrain(simulation, id) &&
      !(replica.options['handler.onTimer'] && resultIds.includes(id));
    pendingIds = isRunning && wasAlone && isAlone() ? findPendingIds(simulation).filter(isDue) : [];
  });
  trace.add(replica.name, error ? `drain() fails: ${error.message}` : 'drain() resolves');
  // No count shows the messages of a dead connection that the broker has not dropped yet.
  if (pendingIds.length > 0 && history.getEventCount('replay', 'halfOpenConnection') === 0) {
    simulation.reportViolation(
      'drain',
      `drain() resolved on ${replica.name} before ${pendingIds} had a result`,
    );
  }
}

/** Calls `status()`. Its backlog must be unknown, or what the queues held while it ran. */
export async function checkBacklog(simulation, replica) {
  const { server, loop } = simulation;
  const countReady = () =>
    [...server.queues.values()]
      .filter(
        (queue) =>
          getQueueRole(queue) === 'input' ||
          /^input(\.\d+)?\.rmq-stream\.holding$/.test(queue.name),
      )
      .map(({ name, readyCount }) => [name, readyCount]);
  const before = countReady();
  const startMs = loop.nowMs;
  const { value: status } = await replica.process.run(() =>
    replica.runtime.source('main').status(),
  );
  const isSteady =
    `${before}` === `${countReady()}` &&
    simulation.history.lastProgressMs < startMs &&
    simulation.pauseCount > 0;
  const readyCount = before.reduce((sum, [, count]) => sum + count, 0);
  if (isSteady && status?.backlog !== undefined && status.backlog !== readyCount) {
    simulation.reportViolation(
      'counts',
      `${replica.name} reports a backlog of ${status.backlog}, not ${readyCount}`,
    );
  }
}

/** Call when all work has finished. A process can die between a commit and its count, so totals may then be lower. */
export function checkCounts(simulation) {
  const { history, deployment, scenario } = simulation;
  for (const { name, runtime } of deployment.runningReplicas) {
    for (const [sourceName, { snapshot }] of runtime.sources) {
      if (snapshot.inFlight + snapshot.staged > 0) {
        const text = `${name} is idle, and ${sourceName} reports ${snapshot.inFlight} in flight and ${snapshot.staged} staged`;
        simulation.reportViolation('counts', text);
      }
    }
  }
  const { isExactlyOnce, mayDropOutputs } = getGuarantees(simulation);
  const countsOtherWork = ['handler.window.add', 'handler.onTimer'].some(
    (path) => scenario.options[path],
  );
  if (!isExactlyOnce || mayDropOutputs || countsOtherWork || history.generation > 0) {
    return;
  }
  const processedCount = history.replicas
    .flatMap(({ runtime }) => [...(runtime?.sources ?? [])])
    .filter(([name]) => name === 'main' || name === 'joined')
    .reduce((sum, [, { meter }]) => sum + meter.counts.processed, 0);
  const resultCount = listCommittedResults(simulation, 'result').length;
  const mayBeLower = history.getEventCount('disturbance', 'crash') > 0 || history.maxSlotCount > 1;
  if (processedCount > resultCount || (processedCount < resultCount && !mayBeLower)) {
    simulation.reportViolation(
      'counts',
      `The replicas count ${processedCount} processed messages, not ${resultCount}`,
    );
  }
}
