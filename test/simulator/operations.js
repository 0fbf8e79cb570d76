// What an operator does during a run, in the way that the manual describes.
import { SimulatedBroker } from './broker/client.js';
import { VirtualProcess } from './engine/virtual-process.js';
import { drawDurationMs, drawRepetition } from './faults.js';
import { checkBacklog, checkDrain } from './invariants/reports.js';
import { connectionSchema, hasCode, repartition, seek } from './library.js';
import { createStore, getLeaseMs } from './replica.js';
import { areOptionsValid, drawOptionChanges } from './workload/options.js';
import { findBusyQueues } from './workload/topology.js';

const MAX_REPLICA_COUNT = 4;
const COMMAND_RETRY_MS = 1000;
/** With these changes, a release puts each message that fails into queues that earlier releases do not declare. */
const RETRY_QUEUE_CHANGES = { 'handler.retry.attempts': 1, 'handler.retry.delayed': [8000] };
/** A release that has changed what is stored under one of these options cannot be withdrawn. */
const IRREVERSIBLE_OPTION = /version|migrate|state\.name/i;

const isStream = (options) => options['source.declare.type'] === 'stream';
/** With the embedded store, one replica must read both a table and the source that looks it up. */
const allowsSeveralReplicas = (options) =>
  areOptionsValid({ ...options, 'deployment.replicaCount': 2 });

function findRunningReplica({ deployment }, slotIndex) {
  const replicas = deployment.runningReplicas;
  return replicas[slotIndex % replicas.length];
}

function drawSlotIndex(random) {
  return { slotIndex: random.nextInteger(0, 3) };
}

/** Returns the deployment's options with `changes`, or without them if they no longer fit. */
function applyChanges({ options }, changes) {
  return areOptionsValid({ ...options, ...changes }) ? { ...options, ...changes } : options;
}

function waitUntilStarted(simulation, slot) {
  return simulation.waitUntil(() => slot.replica.state === 'running');
}

/**
 * Runs `command` in a process of its own, and again until it succeeds. `failpoint` kills its first run.
 * Returns false if it refuses before it has changed anything.
 */
async function runCommand(simulation, command, failpoint) {
  const { loop, server, trace } = simulation;
  let hasAgreed = false;
  const agree = async () => void (hasAgreed = true);
  for (let isFirstRun = true; ; isFirstRun = false) {
    const process = new VirtualProcess(loop, 'command');
    const broker = new SimulatedBroker(
      server,
      process,
      connectionSchema.parse({ host: 'simulated' }),
    );
    if (isFirstRun && failpoint) {
      process.addFailpoint(failpoint, () => process.kill());
    }
    const { error } = await process.run(() =>
      command(createStore(simulation, process), broker, agree),
    );
    process.kill();
    trace.add('command', error ? `fails: ${error.message}` : 'succeeds');
    if (!error || (!hasAgreed && hasCode(error, 'INVALID_USE', 'NOT_FOUND'))) {
      return !error;
    }
    await loop.sleep(COMMAND_RETRY_MS);
  }
}

/** Stops the producer and every replica, runs `work`, and starts them again. */
function runOffline(simulation, work) {
  const { deployment, producer, loop, scenario, server } = simulation;
  return deployment.applyChange(async () => {
    producer.isPaused = true;
    await simulation.waitUntil(() => !producer.isSending);
    const slotCount = await deployment.removeAllSlots();
    if (scenario.options['producer.kind'] === 'send' && server.alarm) {
      // A send that has timed out is still in its blocked connection, so the producer has not stopped yet.
      await simulation.waitUntil(() => !server.alarm);
    }
    await loop.sleep(scenario.options['store.kind'] ? getLeaseMs(scenario.options) : 0);
    await work();
    deployment.addSlots(slotCount);
    producer.isPaused = false;
  });
}

/** Whether outputs wait in the outbox table, in a store, in a staging queue or with the dead-letter worker. */
function hasUndeliveredOutputs({ server, database, scenario }) {
  return (
    database.outboxRows.length > 0 ||
    database.listLanes().some((lane) => lane.hasSection('outbox') || lane.hasSection('commit')) ||
    findBusyQueues(server, scenario.options).some(({ name }) => name.includes('.staging.'))
  );
}

function drawCommandFailpoint(random) {
  return (
    random.nextBoolean(0.4) && {
      failpoint: { operation: 'any', count: random.nextInteger(1, 300) },
    }
  );
}

export const OPERATIONS = {
  pause: {
    weight: 3,
    drawParameters(random) {
      const repetition = drawRepetition(random);
      return { ...repetition, durationMs: repetition.repeatCount ? 100 : drawDurationMs(random) };
    },
    async run(simulation, { durationMs }) {
      const replicas = simulation.deployment.runningReplicas;
      const setPaused = (isPaused) =>
        Promise.all(
          replicas.map(({ process, runtime }) =>
            process.run(() => runtime.source('main').setPaused(isPaused)),
          ),
        );
      simulation.pauseCount++;
      await setPaused(true);
      await simulation.loop.sleep(durationMs);
      await setPaused(false);
      simulation.pauseCount--;
    },
  },

  /** The cause of the failures is repaired, and the dead letters are replayed. */
  replay: {
    weight: 3,
    drawParameters: (random) => ({
      ...drawSlotIndex(random),
      delayMs: random.nextInteger(0, 8000),
    }),
    async run(simulation, { slotIndex, delayMs }) {
      await simulation.loop.sleep(delayMs);
      const replica = findRunningReplica(simulation, slotIndex);
      simulation.areMessagesRepaired = true;
      await replica?.process.run(() => replica.runtime.source('main').replay());
    },
  },

  listDeadLetters: {
    weight: 1,
    drawParameters: (random) => ({ ...drawSlotIndex(random), ...drawRepetition(random) }),
    async run(simulation, { slotIndex }) {
      const replica = findRunningReplica(simulation, slotIndex);
      await replica?.process.run(() => replica.runtime.source('main').deadLetters.list());
    },
  },

  drain: {
    weight: 3,
    isDisturbance: false,
    drawParameters: drawSlotIndex,
    async run(simulation, { slotIndex }) {
      const replica = findRunningReplica(simulation, slotIndex);
      // The run ends only after a drain of its own, so this one is not awaited.
      void (replica && checkDrain(simulation, replica));
    },
  },

  status: {
    weight: 1,
    isDisturbance: false,
    drawParameters: (random) => ({ ...drawSlotIndex(random), ...drawRepetition(random) }),
    async run(simulation, { slotIndex }) {
      const replica = findRunningReplica(simulation, slotIndex);
      await (replica && checkBacklog(simulation, replica));
    },
  },

  restart: {
    weight: 3,
    drawParameters: (random) => ({ ...drawSlotIndex(random), ...drawRepetition(random) }),
    run: (simulation, { slotIndex }) =>
      simulation.deployment.applyChange(async () => {
        const { deployment } = simulation;
        await deployment.removeSlot(deployment.getSlot(slotIndex));
        await waitUntilStarted(simulation, deployment.addSlot());
      }),
  },

  scale: {
    weight: 3,
    isApplicable: allowsSeveralReplicas,
    drawParameters: (random) => ({ replicaCount: random.nextInteger(1, MAX_REPLICA_COUNT) }),
    run: ({ deployment }, { replicaCount }) =>
      deployment.applyChange(async () => {
        const removed = deployment.slots.slice(0, -replicaCount);
        deployment.addSlots(replicaCount - deployment.slots.length);
        await Promise.all(removed.map((slot) => deployment.removeSlot(slot)));
      }),
  },

  /** Replaces the replicas one by one. With `overlapMs`, each new one runs beside the old one for that long. */
  rollingDeploy: {
    weight: 5,
    drawParameters: (random, options) => ({
      changes: drawOptionChanges(random, options, random.nextInteger(1, 3)),
      overlapMs: allowsSeveralReplicas(options) ? random.pickElement([0, 100, 4000]) : 0,
    }),
    run: (simulation, { changes, overlapMs }) =>
      simulation.deployment.applyChange(async () => {
        const { deployment, loop } = simulation;
        deployment.options = applyChanges(deployment, changes);
        for (const oldSlot of [...deployment.slots]) {
          await (overlapMs === 0 && deployment.removeSlot(oldSlot));
          const newSlot = deployment.addSlot();
          const isSettled = ({ state, startError }) => state === 'running' || startError;
          await simulation.waitUntil(() => isSettled(newSlot.replica));
          await loop.sleep(overlapMs);
          await (overlapMs > 0 && deployment.removeSlot(oldSlot));
        }
      }),
  },

  /** One replica of a new release runs beside the others for `durationMs`, and is then withdrawn. */
  canaryDeploy: {
    weight: 4,
    isApplicable: allowsSeveralReplicas,
    drawParameters(random, options) {
      const isReversible = ([path]) =>
        !IRREVERSIBLE_OPTION.test(path) &&
        !(path === 'handler.retry.delayed' && options['handler.key']);
      const changes = Object.fromEntries(
        Object.entries(drawOptionChanges(random, options, 4)).filter(isReversible),
      );
      const durationMs = drawDurationMs(random);
      const canAddQueues =
        !options['handler.key'] &&
        !options['handler.retry.delayed'] &&
        areOptionsValid({ ...options, ...changes, ...RETRY_QUEUE_CHANGES });
      const addsQueues = canAddQueues && random.nextBoolean();
      return { changes: { ...changes, ...(addsQueues && RETRY_QUEUE_CHANGES) }, durationMs };
    },
    // The retry queues get a message only if the canary is running when that message fails.
    expandAction(action, messageMs) {
      if (!action.changes['handler.retry.delayed']) {
        return [action];
      }
      const atMs = Math.max(0, Math.round(messageMs - action.durationMs / 2));
      const outage = { kind: 'handlerOutage', atMs: messageMs, failureKind: 'throw' };
      return [
        { ...action, atMs },
        { ...outage, durationMs: action.durationMs },
      ];
    },
    run: ({ deployment, loop }, { changes, durationMs }) =>
      deployment.applyChange(async () => {
        const slot = deployment.addSlot(applyChanges(deployment, changes));
        await loop.sleep(durationMs);
        await deployment.removeSlot(slot);
      }),
  },

  repartition: {
    weight: 5,
    isApplicable: (options) =>
      !isStream(options) && areOptionsValid({ ...options, 'source.partitions': 2 }),
    drawParameters: (random) => ({
      partitionCount: random.nextInteger(1, 4),
      ...drawCommandFailpoint(random),
    }),
    run: (simulation, { partitionCount, failpoint }) =>
      runOffline(simulation, async () => {
        const { deployment } = simulation;
        const { options } = deployment;
        const hasUndelivered = hasUndeliveredOutputs(simulation);
        const request = {
          sources: options['job.join'] ? ['input', 'joined'] : ['input'],
          stateName: options['handler.state.name'],
          to: partitionCount,
          command: `--to ${partitionCount}`,
          keyRuleOf: () => ({ field: 'key', find: ({ body }) => JSON.parse(body).key }),
          deadLetterQueueOf: (queue) =>
            (queue === 'input' && options['source.deadLetter.queue']) || `${queue}.dead-letter`,
        };
        const command = (store, broker, agree) =>
          repartition(store, broker, request, agree, () => {});
        if (await runCommand(simulation, command, failpoint)) {
          deployment.options = { ...options, 'source.partitions': partitionCount };
          if (hasUndelivered) {
            simulation.history.recordEvent('repartitionWithUndeliveredOutputs');
          }
        }
      }),
  },

  /** Reads the stream again from its start, with empty state. Every message is then due another result. */
  seek: {
    weight: 6,
    isApplicable: (options) =>
      isStream(options) && !options['job.join'] && !options['source.partitions'],
    drawParameters: (random) => ({
      delayMs: random.nextInteger(0, 12_000),
      ...drawCommandFailpoint(random),
    }),
    async run(simulation, { delayMs, failpoint }) {
      await simulation.loop.sleep(delayMs);
      await runOffline(simulation, async () => {
        const { options } = simulation.deployment;
        const request = {
          queue: 'input',
          reader: options['source.stream.reader'],
          stateName: options['handler.state.name'],
          to: 'first',
          state: 'clear',
          sameIds: false,
        };
        const command = (store, broker, agree) => seek(store, broker, request, agree, () => {});
        if (await runCommand(simulation, command, failpoint)) {
          simulation.history.startGeneration();
        }
      });
    },
  },
};
