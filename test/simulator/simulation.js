import { BrokerServer } from './broker/server.js';
import { Deployment } from './deployment.js';
import { EventLoop } from './engine/event-loop.js';
import { Random } from './engine/random.js';
import { installVirtualGlobals } from './engine/virtual-globals.js';
import { History } from './history.js';
import { checkDeadLetters } from './invariants/dead-letters.js';
import { getLongestWaitMs, HealthMonitor } from './invariants/health.js';
import { checkMemory } from './invariants/memory.js';
import { checkOrder } from './invariants/order.js';
import { findPendingIds } from './invariants/pending.js';
import { checkRateLimit } from './invariants/rate-limit.js';
import { checkCounts, checkDrain } from './invariants/reports.js';
import { checkResults } from './invariants/results.js';
import { checkState } from './invariants/state.js';
import { checkWindows } from './invariants/windows.js';
import { enableCallTracking } from './library.js';
import { Database } from './store/database.js';
import { Trace } from './trace.js';
import { getHangMs } from './workload/handler-code.js';
import { Producer } from './workload/producer.js';
import { ACTIONS } from './workload/scenario.js';
import { declareTopology, findBusyQueues } from './workload/topology.js';

const DEFAULT_LATENCY_MS = 0.5;
const POLL_INTERVAL_MS = 100;
/** How long work may take once faults have ended, beyond what the workload itself needs. It allows two retries of the broker's dead-letter worker. */
const RECOVERY_TIMEOUT_MS = 600_000;
/** A second of virtual time with more events has a loop that polls without a pause. */
const MAX_EVENTS_PER_SECOND = 50_000;
const PROCESS_EXIT_MS = 3100;

/** One run of a scenario: the servers, the replicas, the faults, and the checks of the result. */
export class Simulation {
  /** Each has an `invariant` and a `text`. Only the first violation of an invariant is kept. */
  violations = [];
  /** 'throw' or 'hang' while every handler call does that. */
  outageKind = undefined;
  areMessagesRepaired = false;
  areWindowsFlushed = false;
  activeDisturbanceCount = 0;
  pauseCount = 0;
  stoppedSinkConsumerCount = 0;
  #isFinished = false;
  #lastDisturbanceMs = 0;
  #awaitedCondition = 'the faults to end';

  constructor(scenario, { isTraced = false } = {}) {
    const { seed, options } = scenario;
    const loop = new EventLoop((error) => this.#reportException(error));
    const random = new Random(seed, 'environment');
    this.scenario = scenario;
    this.loop = loop;
    this.random = random;
    this.trace = new Trace(loop, isTraced);
    this.history = new History(this);
    this.server = new BrokerServer({
      loop,
      random,
      latencyMs: options['broker.latencyMs'] ?? DEFAULT_LATENCY_MS,
      defaultQueueType: options['broker.defaultQueueType'] ?? 'classic',
    });
    this.server.observer = this.history;
    this.database = new Database({
      loop,
      random,
      latencyMs: options['store.latencyMs'] ?? DEFAULT_LATENCY_MS,
    });
    this.deployment = new Deployment(this, options);
    this.producer = new Producer(this);
  }

  /** Only one simulation can run in a process at a time, since it replaces the global timers. */
  async run() {
    const { loop, scenario } = this;
    const tracksAsyncContext = scenario.options['job.outputStyle'] === 'send';
    const restoreGlobals = installVirtualGlobals({
      loop,
      random: new Random(scenario.seed, 'library'),
      tracksAsyncContext,
    });
    const onRejection = (error) => this.#reportException(error);
    if (tracksAsyncContext) {
      enableCallTracking();
    }
    process.on('unhandledRejection', onRejection);
    try {
      loop.schedule(0, () =>
        this.#runPhases()
          .catch(onRejection)
          .finally(() => (this.#isFinished = true)),
      );
      await loop.runUntil(() => this.#isFinished);
    } finally {
      process.off('unhandledRejection', onRejection);
      restoreGlobals();
    }
  }

  /** `details` are for the list of known faults. */
  reportViolation(invariant, text, details = {}) {
    if (!this.violations.some((violation) => violation.invariant === invariant)) {
      this.trace.add('VIOLATION', `${invariant}: ${text}`);
      this.violations.push({ invariant, text, ...details });
    }
  }

  async waitUntil(condition) {
    while (!condition()) {
      await this.loop.sleep(POLL_INTERVAL_MS);
    }
  }

  async #runPhases() {
    const { scenario, deployment, history, loop } = this;
    const { options } = scenario;
    declareTopology(this.server, options);
    void this.#monitor();
    const producing = this.producer.run(scenario.messages);
    deployment.addSlots(options['deployment.replicaCount'] ?? 1);
    await Promise.all(scenario.actions.map((action) => this.#runAction(action)));
    this.areMessagesRepaired ||= history.releases.some(
      (release) => release['handler.retry.attempts'] === Infinity,
    );
    this.#awaitedCondition = 'the producer to finish';
    await producing;
    await this.#flushWindows();
    await this.#waitUntilIdle();
    checkCounts(this);
    deployment.runningReplicas.forEach((replica) => checkMemory(this, replica));
    await this.#endStream();
    this.#awaitedCondition = 'the replicas to stop';
    await deployment.removeAllSlots();
    await loop.sleep(PROCESS_EXIT_MS);
    this.#checkHistory();
  }

  async #runAction(action) {
    const { kind, atMs, repeatCount = 1, intervalMs = 0 } = action;
    const { run, isDisturbance = true } = ACTIONS[kind];
    await this.loop.sleep(atMs);
    for (let count = 0; count < repeatCount; count++) {
      this.trace.add('scenario', `${kind} begins`);
      this.history.recordEvent(kind === 'crash' ? 'crashFault' : kind);
      if (isDisturbance) {
        this.history.recordEvent('disturbance');
        this.#lastDisturbanceMs = this.loop.nowMs;
      }
      this.activeDisturbanceCount += Number(isDisturbance);
      await run(this, action);
      await this.loop.sleep(intervalMs);
      this.activeDisturbanceCount -= Number(isDisturbance);
      this.trace.add('scenario', `${kind} ends`);
    }
    this.#lastDisturbanceMs = this.loop.nowMs;
  }

  /** Closes the event-time windows with one current event in each partition. */
  async #flushWindows() {
    const { history, scenario } = this;
    if (!scenario.options['handler.window.time']) {
      return;
    }
    this.#awaitedCondition = 'the inputs to reach their queue';
    const isInTransit = ({ message, arrivals }) =>
      arrivals.length === 0 && findPendingIds(this).includes(message.id);
    await this.waitUntil(() => ![...history.inputs.values()].some(isInTransit));
    await this.#waitUntilQueuesEmpty();
    for (const source of scenario.options['job.join'] ? ['main', 'joined'] : ['main']) {
      this.producer.publishMarker(source, { id: 'flush', eventTimeMs: Date.now() - 60_000 });
    }
    this.areWindowsFlushed = true;
  }

  async #waitUntilQueuesEmpty() {
    const { server, database, deployment, scenario } = this;
    const hasOutbox = (lane) =>
      ['outbox', 'commit', 'waiting'].some((section) => lane.hasSection(section));
    await this.waitUntil(
      () =>
        findBusyQueues(server, scenario.options).length === 0 &&
        database.outboxRows.length === 0 &&
        !database.listLanes().some(hasOutbox) &&
        deployment.runningReplicas.length === deployment.slots.length,
    );
  }

  async #waitUntilIdle() {
    const { deployment, history } = this;
    const isHealthy = (replica) => !replica.getHealthReason();
    for (let activityCount; activityCount !== history.calls.length + history.replicas.length;) {
      activityCount = history.calls.length + history.replicas.length;
      this.#awaitedCondition = 'a result for each message';
      await this.waitUntil(() => findPendingIds(this).length === 0);
      this.#awaitedCondition = 'the queues and outboxes to be empty';
      await this.#waitUntilQueuesEmpty();
      this.#awaitedCondition = 'health to be up';
      await this.waitUntil(() => deployment.runningReplicas.every(isHealthy));
      this.#awaitedCondition = 'drain() to resolve';
      await Promise.all(deployment.runningReplicas.map((replica) => checkDrain(this, replica)));
    }
  }

  async #endStream() {
    if (this.scenario.options['source.endOfStream']) {
      this.#awaitedCondition = 'the source to end at its marker';
      this.producer.publishMarker('main', { id: 'end', isEndMarker: true });
      const hasEnded = ({ runtime }) => runtime.source('main').health.state === 'ended';
      await this.waitUntil(() => this.deployment.runningReplicas.some(hasEnded));
    }
  }

  async #monitor() {
    const { loop, server, deployment } = this;
    const healthMonitor = new HealthMonitor(this);
    while (!this.#isFinished) {
      const { eventCount } = loop;
      await loop.sleep(1000);
      healthMonitor.sample();
      if (loop.eventCount - eventCount > MAX_EVENTS_PER_SECOND) {
        this.reportViolation('busy-loop', `One second had ${loop.eventCount - eventCount} events`);
        this.#isFinished = true;
      }
      // No client can keep a queue in use while it is down, so `expires` counts only in between.
      if (this.activeDisturbanceCount > 0 || deployment.runningReplicas.length === 0) {
        server.queues.forEach((queue) => queue.markUsed());
      }
      if (loop.nowMs > this.#getDeadlineMs()) {
        this.#reportUnfinishedWork();
      }
    }
  }

  /** The workload's own time is estimated from above: every message runs alone, and uses all its waits. */
  #getDeadlineMs() {
    const { scenario, history } = this;
    const getWorkMs = (options) => {
      const { 'handler.rateLimit.max': max = 1, 'handler.rateLimit.duration': duration = 0 } =
        options;
      const getMessageMs = ({ failure, duplicateDelayMs }) => {
        const attemptMs = failure?.kind === 'hang' ? getHangMs(options) : 0;
        const failureCount = Math.min(failure?.count ?? 0, 10);
        const copyMs =
          (2 * duration) / max + failureCount * (attemptMs + getLongestWaitMs(options));
        return duplicateDelayMs === undefined ? copyMs : 2 * copyMs;
      };
      return scenario.messages.reduce((sum, message) => sum + getMessageMs(message), 0);
    };
    return (
      this.#lastDisturbanceMs + RECOVERY_TIMEOUT_MS + Math.max(...history.releases.map(getWorkMs))
    );
  }

  #reportUnfinishedWork() {
    const pendingIds = findPendingIds(this);
    const busyQueues = findBusyQueues(this.server, this.scenario.options).map(({ name }) => name);
    const reasons = this.deployment.replicas.flatMap((replica) =>
      replica.runtime ? (replica.getHealthReason() ?? []) : [],
    );
    const facts = [
      `Timed out waiting for ${this.#awaitedCondition}`,
      `Without a result: [${pendingIds}]`,
      `Queues with work: [${busyQueues}]`,
      `Health: ${reasons[0] ?? 'up'}`,
    ];
    const isLost = pendingIds.length > 0 && busyQueues.length === 0 && reasons.length === 0;
    this.reportViolation(isLost ? 'missing-result' : 'unfinished', facts.join('. '), {
      busyQueues,
    });
    this.#checkHistory();
    this.#isFinished = true;
  }

  #checkHistory() {
    const isComplete = !this.violations.some(({ busyQueues }) => busyQueues);
    const checks = isComplete
      ? [checkResults, checkDeadLetters, checkOrder, checkState, checkWindows, checkRateLimit]
      : [checkRateLimit];
    checks.forEach((check) => check(this));
  }

  /** An exception in a process that has been killed belongs to the rest of its last event, which never ran. */
  #reportException(error) {
    if (this.loop.currentProcess?.isAlive !== false) {
      this.reportViolation('exception', String(error?.stack ?? error));
      this.#isFinished = true;
    }
  }
}
