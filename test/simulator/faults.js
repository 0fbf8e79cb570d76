// What goes wrong in a run. A fault counts as active until the promise of its `run` resolves.
import { DEFAULT_HEARTBEAT_SECONDS } from './broker/client.js';
import { checkDrain } from './invariants/reports.js';
import { getLeaseMs } from './replica.js';
import {
  bindOutputQueue,
  getLastRole,
  getQueueRole,
  limitSinkLength,
} from './workload/topology.js';

/** How long a fault waits for its failpoint before it is injected anyway. */
const FAILPOINT_TIMEOUT_MS = 1500;
/** The library follows a clock jump only once it has lasted five seconds. */
const CLOCK_RECOVERY_MS = 7000;
const FAILPOINT_OPERATIONS = [
  ...['any', 'any', 'any', 'commit', 'commit-done', 'commit-done'],
  ...['publish', 'publish', 'ack', 'reject', 'consume', 'cancel'],
];

const isSharedStore = (options) => options['store.kind'] === 'postgres';

export function drawDurationMs(random) {
  return random.nextInteger(
    50,
    random.pickElement([500, 3000, 3000, 3000, 12_000, 12_000, 12_000, 50_000]),
  );
}

/** Most actions happen once. Some repeat more often than a quorum queue's delivery limit. */
export function drawRepetition(random) {
  const repeatCount = random.pickElement([1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 3, 7, 10, 24]);
  return repeatCount > 1 ? { repeatCount, intervalMs: random.pickElement([100, 400]) } : {};
}

/** Chooses a replica, and the operation of it after which the fault is injected. */
function drawTarget(random) {
  const operation = random.pickElement(FAILPOINT_OPERATIONS);
  const count = random.nextInteger(1, operation === 'any' ? 100 : random.pickElement([2, 8]));
  return { slotIndex: random.nextInteger(0, 3), failpoint: { operation, count } };
}

/** Calls `inject` with the target's slot at its failpoint. Resolves when the promise that `inject` returns does. */
function injectAtFailpoint({ loop, deployment }, { slotIndex, failpoint }, inject) {
  const slot = deployment.getSlot(slotIndex);
  return new Promise((resolve) => {
    let hasStruck = false;
    const injectOnce = () => {
      if (!hasStruck) {
        hasStruck = true;
        resolve(slot && inject(slot));
      }
    };
    if (failpoint) {
      slot?.replica.process.addFailpoint(failpoint, injectOnce);
    }
    loop.schedule(failpoint ? FAILPOINT_TIMEOUT_MS : 0, injectOnce);
  });
}

function findConnections({ server }, { process }) {
  return [...server.connections].filter((connection) => connection.process === process);
}

export function getHeartbeatMs(options) {
  return 1000 * (options['connection.heartbeat'] ?? DEFAULT_HEARTBEAT_SECONDS);
}

function findSinkQueues({ server, scenario }) {
  const role = getLastRole(scenario.options);
  return [...server.queues.values()].filter((queue) => getQueueRole(queue) === role);
}

export const FAULTS = {
  crash: {
    weight: 8,
    drawParameters: (random) => ({
      ...drawTarget(random),
      ...drawRepetition(random),
      downtimeMs: random.pickElement([10, 10, 500, 6000]),
    }),
    run: (simulation, fault) =>
      injectAtFailpoint(simulation, fault, async (slot) => {
        slot.restartDelayMs = fault.repeatCount > 3 ? 10 : fault.downtimeMs;
        slot.replica.crash();
        await simulation.loop.sleep(slot.restartDelayMs ?? fault.downtimeMs);
      }),
  },

  freeze: {
    weight: 4,
    drawParameters: (random) => ({ ...drawTarget(random), durationMs: drawDurationMs(random) }),
    run: (simulation, fault) =>
      injectAtFailpoint(simulation, fault, async ({ replica }) => {
        const { loop } = simulation;
        const { process } = replica;
        process.frozenUntilMs = Math.max(process.frozenUntilMs, loop.nowMs + fault.durationMs);
        for (const connection of findConnections(simulation, replica)) {
          connection.expectSilence(fault.durationMs, ['server']);
        }
        await loop.sleep(fault.durationMs);
      }),
  },

  /** `connectionIndex` picks one of the replica's connections. Without it all are cut. */
  connectionLoss: {
    weight: 4,
    drawParameters: (random) => ({
      ...drawTarget(random),
      ...drawRepetition(random),
      ...(random.nextBoolean() && { connectionIndex: random.nextInteger(0, 3) }),
    }),
    run: (simulation, fault) => cutConnections(simulation, fault, ['client', 'server']),
  },

  halfOpenConnection: {
    weight: 3,
    drawParameters: (random) => ({
      ...drawTarget(random),
      ...(random.nextBoolean() && { connectionIndex: random.nextInteger(0, 3) }),
      notifiedEnds: random.pickElement([[], ['client'], ['client'], ['server']]),
    }),
    async run(simulation, fault) {
      await cutConnections(simulation, fault, fault.notifiedEnds);
      await simulation.loop.sleep(3 * getHeartbeatMs(simulation.scenario.options));
    },
  },

  networkStall: {
    weight: 4,
    drawParameters: (random, options) => ({
      ...drawTarget(random),
      durationMs: drawDurationMs(random),
      servers: random.pickElement(
        isSharedStore(options) ? [['broker'], ['store'], ['broker', 'store']] : [['broker']],
      ),
    }),
    run: (simulation, fault) =>
      injectAtFailpoint(simulation, fault, async ({ replica }) => {
        const { loop } = simulation;
        const { stalledUntilMs } = replica.process;
        for (const server of fault.servers) {
          stalledUntilMs[server] = Math.max(stalledUntilMs[server], loop.nowMs + fault.durationMs);
        }
        if (fault.servers.includes('broker')) {
          for (const connection of findConnections(simulation, replica)) {
            connection.expectSilence(fault.durationMs, ['client', 'server']);
          }
        }
        await loop.sleep(fault.durationMs);
      }),
  },

  brokerRestart: {
    weight: 3,
    drawParameters: (random) => ({ ...drawTarget(random), durationMs: drawDurationMs(random) }),
    run: (simulation, fault) =>
      injectAtFailpoint(simulation, fault, async () => {
        const { loop, server, random } = simulation;
        await loop.sleep(random.nextLatency(2 * server.latencyMs));
        server.kill();
        await loop.sleep(fault.durationMs);
        server.start();
      }),
  },

  alarm: {
    weight: 2,
    drawParameters: (random) => ({
      resource: random.pickElement(['memory', 'disk']),
      durationMs: drawDurationMs(random),
    }),
    async run({ loop, server }, { resource, durationMs }) {
      server.setAlarm(resource);
      await loop.sleep(durationMs);
      server.setAlarm(undefined);
    },
  },

  /** The sink's consumer stops. Unless the options limit the sink, a policy that the app cannot see does. */
  fullSink: {
    weight: 2,
    drawParameters: (random) => ({ durationMs: drawDurationMs(random) }),
    async run(simulation, { durationMs }) {
      const { loop, server, scenario } = simulation;
      const role = getLastRole(scenario.options);
      const addsPolicy = findSinkQueues(simulation).every(
        ({ settings }) => settings?.maxLength === Infinity,
      );
      if (addsPolicy) {
        limitSinkLength(server, role, 3);
      }
      simulation.stoppedSinkConsumerCount++;
      await loop.sleep(durationMs / 2);
      // Only now can outputs be acknowledged and still be missing from their sink for long.
      const [replica] = simulation.deployment.runningReplicas;
      void (replica && checkDrain(simulation, replica));
      await loop.sleep(durationMs / 2);
      simulation.stoppedSinkConsumerCount--;
      findSinkQueues(simulation).forEach((queue) => queue.purge?.());
      if (addsPolicy) {
        server.clearPolicy(role);
      }
    },
  },

  /** The app creates a queue again by itself. The queue behind an exchange is missing for `durationMs`. */
  deletedSink: {
    weight: 2,
    drawParameters: (random) => ({ ...drawTarget(random), durationMs: drawDurationMs(random) }),
    run: (simulation, fault) =>
      injectAtFailpoint(simulation, fault, async () => {
        const { loop, server, scenario } = simulation;
        const hasExchange =
          scenario.options['sink.exchange'] && !scenario.options['job.downstream'];
        await loop.sleep(0);
        findSinkQueues(simulation).forEach(({ name }) => server.deleteQueue(name));
        if (hasExchange) {
          await loop.sleep(fault.durationMs);
          bindOutputQueue(server, scenario.options);
        }
      }),
  },

  /** Retention deletes the chunks of the input stream whose messages all have a result. */
  streamRetention: {
    weight: 3,
    isApplicable: (options) => options['source.declare.type'] === 'stream',
    drawParameters: () => ({}),
    async run({ server, history, scenario }) {
      const isSeekPlanned = scenario.actions.some(({ kind }) => kind === 'seek');
      for (const stream of server.queues.values()) {
        if (getQueueRole(stream) === 'input') {
          const isNeeded = ({ messages }) => !messages.every((message) => history.isDone(message));
          const neededIndex = stream.chunks.findIndex(isNeeded);
          // Retention keeps the newest segment, and so the newest message.
          const newestIndex = stream.chunks.findLastIndex(({ messages }) => messages.length > 0);
          const doneCount = neededIndex === -1 ? Math.max(0, newestIndex) : neededIndex;
          stream.deleteChunks(isSeekPlanned ? 0 : doneCount);
          stream.startSegment();
        }
      }
    },
  },

  /** PostgreSQL is down, or the disk of the embedded store is full. */
  storeOutage: {
    weight: 2,
    drawParameters: (random) => ({ ...drawTarget(random), durationMs: drawDurationMs(random) }),
    run: (simulation, fault) =>
      injectAtFailpoint(simulation, fault, async () => {
        simulation.database.isFailing = true;
        await simulation.loop.sleep(fault.durationMs);
        simulation.database.isFailing = false;
      }),
  },

  lostCommitReply: {
    weight: 3,
    isApplicable: isSharedStore,
    drawParameters: (random) => ({ ...drawTarget(random), count: random.nextInteger(1, 4) }),
    run: (simulation, fault) =>
      injectAtFailpoint(simulation, fault, () =>
        simulation.database.loseCommitReplies(fault.count),
      ),
  },

  /** Every lease expires while its owner keeps running, as when the database's clock jumps. */
  lostLease: {
    weight: 3,
    isApplicable: isSharedStore,
    drawParameters: (random) => ({ ...drawTarget(random), ...drawRepetition(random) }),
    run: (simulation, fault) =>
      injectAtFailpoint(simulation, fault, async () => {
        for (const lane of simulation.database.listLanes()) {
          Object.assign(lane, { owner: undefined, expiresAtMs: -Infinity });
        }
        await simulation.loop.sleep(
          fault.repeatCount ? 0 : getLeaseMs(simulation.scenario.options),
        );
      }),
  },

  /** The wall clock of one replica is wrong by `offsetMs` for `durationMs`. */
  clockJump: {
    weight: 2,
    drawParameters: (random) => ({
      slotIndex: random.nextInteger(0, 3),
      offsetMs: random.pickElement([-1, 1]) * random.pickElement([300, 10_000, 3_600_000]),
      durationMs: drawDurationMs(random),
    }),
    run: (simulation, fault) =>
      injectAtFailpoint(simulation, fault, async ({ replica }) => {
        replica.process.clockOffsetMs += fault.offsetMs;
        await simulation.loop.sleep(fault.durationMs);
        replica.process.clockOffsetMs -= fault.offsetMs;
        await simulation.loop.sleep(CLOCK_RECOVERY_MS);
      }),
  },

  /** A service that the handler needs is down, so every call throws or hangs. */
  handlerOutage: {
    weight: 2,
    drawParameters: (random) => ({
      failureKind: random.pickElement(['throw', 'throw', 'hang']),
      durationMs: random.nextBoolean(0.2) ? 50_000 : drawDurationMs(random),
    }),
    async run(simulation, { failureKind, durationMs }) {
      simulation.outageKind = failureKind;
      await simulation.loop.sleep(durationMs);
      simulation.outageKind = undefined;
    },
  },
};

function cutConnections(simulation, fault, notifiedEnds) {
  return injectAtFailpoint(simulation, fault, async ({ replica }) => {
    const { loop, server, random } = simulation;
    // What is in transit may or may not arrive first.
    await loop.sleep(2 * server.latencyMs * random.nextFloat());
    const connections = findConnections(simulation, replica);
    const isTarget = (_, index) =>
      fault.connectionIndex === undefined || index === fault.connectionIndex % connections.length;
    connections.filter(isTarget).forEach((connection) => connection.cut(notifiedEnds));
  });
}
