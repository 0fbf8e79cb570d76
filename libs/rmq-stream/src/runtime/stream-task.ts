import { Condition } from '../core/condition.js';
import { Retrier } from '../core/retrier.js';
import { describe } from '../core/text.js';
import {
  abortable,
  atMost,
  childOf,
  ignore,
  sleep,
  stopped,
  whenAborted,
} from '../core/waiting.js';
import { checkSourceQueueType, SourceQueue } from '../input/source-queue.js';
import { StrandedMessageMonitor } from '../input/stranded-message-monitor.js';
import { OutageDetector } from '../processing/outage.js';
import { ensureSource } from '../topology/ensure.js';
import { adoptOrphans, retireStore } from './adoption.js';
import { assemble } from './assembly.js';
import { moveIn } from './move-in.js';
import { SessionControl } from './session-control.js';
import { Session } from './session.js';
import type { Readiness, Startup } from './startup.js';
import { TaskLease } from './task-lease.js';
import type { Members, TaskSetup } from './task-setup.js';
import { watchUnreadQueues } from './unread-queues.js';
import { checkDescriptionFromOutside, checkPartitioning } from './upgrade-check.js';

/** Each state, and those that may follow it. */
const TRANSITIONS = {
  acquiring: ['standby', 'recovering', 'stopped'],
  standby: ['acquiring', 'recovering', 'stopped'],
  recovering: ['running', 'paused', 'acquiring', 'stopped'],
  running: ['paused', 'ended', 'acquiring', 'stopped'],
  paused: ['running', 'acquiring', 'stopped'],
  ended: [],
  stopped: [],
} as const satisfies Record<string, readonly string[]>;

type TaskState = keyof typeof TRANSITIONS;
export type Phase = 'starting' | 'running' | 'standby' | 'paused' | 'ended' | 'stopped';

const STANDBY_POLL = 500;
export const MOST_REPLICAS = 256;
/** For the last checkpoint, after the handlers have finished or been abandoned. */
const CLOSING_TIME = 5000;
const SLOW_STOP = 1000;

/** The life of one queue, or of those that share a state: get a lease, recover it, run sessions, and start over when something is lost. */
export class StreamTask {
  /** The first member's, for what is the same in all. */
  readonly setup: TaskSetup;
  lease: TaskLease | undefined;
  session: Session | undefined;
  private state: TaskState = 'acquiring';
  private control: SessionControl | undefined;
  private lastLease: TaskLease | undefined;
  private isNew = true;
  private isPaused = false;
  /** True while a rate limit has nothing to give for a long time. */
  private isThrottled = false;
  /** False while the queue is a partition that belongs to another replica. */
  private isAssigned = true;
  private done: Promise<void> = Promise.resolve();
  private readonly changed = new Condition();
  private readonly outages: OutageDetector;
  private readonly retrier: Retrier;
  private readonly strandedMessages: StrandedMessageMonitor;
  private readonly stopping = new AbortController();
  private readonly killed = new AbortController();

  /** `inTurn` keeps the partitions of a source from asking the broker for everything at once. */
  constructor(
    readonly members: Members,
    private readonly inTurn: <T>(work: () => Promise<T>) => Promise<T>,
    private readonly onEnded: () => void,
  ) {
    const setup = (this.setup = members[0]);
    this.outages = new OutageDetector(setup.health, setup.clock);
    this.retrier = new Retrier(setup.health, 'source');
    this.strandedMessages = new StrandedMessageMonitor(
      setup.health,
      async () => (this.lastLease?.isAlone ? 0 : setup.crashLog.countReplicas()),
      this.stopping.signal,
    );
  }

  /** The state as users see it. A pause shows at once, so that a drain right after a resume waits. */
  get phase(): Phase {
    const { state } = this;
    if (state === 'running' || state === 'paused') return this.isHeld ? 'paused' : 'running';
    return state === 'acquiring' || state === 'recovering' ? 'starting' : state;
  }

  start(startup: Startup): void {
    this.done = this.live(startup.expect(), startup.opened);
  }

  /** `isAssigned` is false for a partition that another replica is to have. */
  direct({
    isPaused = this.isPaused,
    isThrottled = this.isThrottled,
    isAssigned = this.isAssigned,
  }): void {
    [this.isPaused, this.isThrottled, this.isAssigned] = [isPaused, isThrottled, isAssigned];
    if (this.isHeld || !isAssigned) this.control?.stop();
    this.changed.notify();
  }

  tick(elapsed: number): void {
    this.outages.tick();
    const isConsuming = this.session?.tick(elapsed);
    this.lease?.tick(isConsuming ? elapsed : 0);
  }

  /** Running handlers get `timeout` to finish, and the last checkpoint a little longer. */
  async stop(timeout: number): Promise<void> {
    const { control } = this;
    this.stopping.abort(stopped());
    control?.stop();
    const explain = setTimeout(
      () =>
        this.setup.health.info(
          `stopping, once its handlers have finished or ${timeout} ms have passed`,
        ),
      SLOW_STOP,
    );
    if (control) await atMost(timeout, whenAborted(control.abandoned));
    clearTimeout(explain);
    control?.abandon();
    await atMost(Math.min(Math.max(timeout, 1000), CLOSING_TIME), this.done);
    await this.kill();
  }

  /** Stops without finishing anything. */
  async kill(): Promise<void> {
    this.stopping.abort(stopped());
    this.control?.stop();
    this.killed.abort(stopped());
    await atMost(2000, this.done);
    if (this.state !== 'ended') this.enter('stopped');
  }

  private get isHeld(): boolean {
    return this.isPaused || this.isThrottled;
  }

  private enter(next: TaskState): void {
    // Work that was killed may still be winding down.
    if (next === this.state || this.state === 'stopped') return;
    if (!(TRANSITIONS[this.state] as readonly TaskState[]).includes(next))
      throw new Error(`A stream task cannot go from ${this.state} to ${next}`);
    if (next === 'standby' && this.isAssigned)
      this.setup.health.info('standing by, since another instance has the queue');
    if (next === 'recovering' && this.state === 'standby') this.setup.health.info('taking over');
    if (next !== 'acquiring' && next !== 'recovering' && next !== 'stopped')
      this.retrier.succeeded();
    this.state = next;
  }

  private async live(ready: Readiness, opened: Promise<void>): Promise<void> {
    const { signal } = this.stopping;
    while (!signal.aborted && this.state !== 'ended') {
      try {
        this.enter('acquiring');
        await this.own(await this.acquire(ready), ready, opened);
      } catch (error) {
        if (signal.aborted || ready.failed(error)) await sleep(STANDBY_POLL, signal);
        else await this.retrier.failed(describe(error), signal);
      }
    }
    this.retrier.giveUp();
    if (this.state === 'ended') this.onEnded();
  }

  /** Stands by until this instance gets a lease. */
  private async acquire(ready: Readiness): Promise<TaskLease> {
    const { setup, members } = this;
    const { signal } = this.stopping;
    const queues = members.map(
      ({ queue, broker, plan }) =>
        new SourceQueue(queue, broker(), plan.source.deliveryLimit, this.strandedMessages),
    );
    for (const [index, member] of members.entries()) {
      if (setup.isFirst && this.isNew) await abortable(checkPartitioning(member), signal);
      await abortable(
        this.inTurn(() => ensureSource(member.broker(), member.plan.source, member.queue)),
        signal,
      );
      await abortable(
        this.inTurn(() => checkSourceQueueType(member.plan.source, queues[index]!)),
        signal,
      );
    }
    // A new consumer for each prefetch would hand such a queue from one replica to the next.
    const isShared = setup.plan.competes && !(await queues[0]!.hasSingleActiveConsumer());
    for (let polls = 0; ; polls++) {
      const lease =
        this.isAssigned && (await this.inTurn(() => this.tryLease(queues, isShared, polls)));
      if (lease) return lease;
      if (polls === 0 && setup.isFirst) await checkDescriptionFromOutside(members);
      this.enter('standby');
      ready.resolve();
      await sleep(STANDBY_POLL, signal);
      signal.throwIfAborted();
    }
  }

  private async tryLease(
    queues: readonly SourceQueue[],
    isShared: boolean,
    polls: number,
  ): Promise<TaskLease | undefined> {
    const { members, setup } = this;
    const queue = queues.find((_, at) => !members[at]!.plan.source.stream);
    const hasLanes = setup.store?.sharing !== undefined;
    // A fenced owner may still hold messages of a queue, or staged outputs. It holds nothing of a stream.
    const needsLock = !!queue || members.some(({ plan }) => plan.expected.length > 0);
    const soleOwnerLockMode = needsLock ? 'always' : 'if-staged';
    this.stopping.signal.throwIfAborted();
    // Each try at the lock makes the broker write to disk, so a standby seldom tries in vain.
    if (polls % 10 !== 0 && !hasLanes && (await queue?.inspect())?.consumers) return;
    for (let lane = 0; lane < (hasLanes && isShared ? MOST_REPLICAS : 1); lane++) {
      const lease = await TaskLease.acquire(
        members,
        queues,
        lane,
        isShared ? 'never' : soleOwnerLockMode,
        this.killed.signal,
        this.lastLease,
      );
      if (!lease) {
        // A lane that a dead predecessor still leases may have outputs, which must come first.
        if (lane === 0 && hasLanes && isShared && (await this.isOnlyReplica(queues[0]!))) {
          return undefined;
        }
        continue;
      }
      let isUsable = false;
      try {
        for (const [at, member] of members.entries())
          if (
            member.part &&
            !(await moveIn(member, queues[at]!, lease.storage!.journal, lease.ended))
          )
            return undefined;
        await lease.checkOptions();
        isUsable = true;
        return lease;
      } finally {
        if (!isUsable) await lease.release(false, 0);
      }
    }
    return undefined;
  }

  /** Returns true if the broker shows no other live replica. */
  private async isOnlyReplica(queue: SourceQueue): Promise<boolean> {
    const [info, replicaCount] = await Promise.all([
      queue.inspect(),
      this.setup.crashLog.countReplicas(),
    ]);
    if (replicaCount > 1 || !info?.consumers) {
      return replicaCount <= 1;
    }
    // It may be this replica's own consumer, which keeps the queue from expiring and is cancelled at once.
    await sleep(STANDBY_POLL, this.stopping.signal);
    return !(await queue.inspect())?.consumers;
  }

  private async own(lease: TaskLease, ready: Readiness, opened: Promise<void>): Promise<void> {
    const { setup } = this;
    const { signal } = this.stopping;
    const over = childOf(signal, lease.lost);
    let settled = false;
    try {
      this.lease = this.lastLease = lease;
      this.enter('recovering');
      if (!lease.storage)
        await abortable(retireStore(setup, lease.queues[0]!, over.signal), signal);
      if (setup.isFirst && this.isNew) await abortable(this.prepare(lease), signal);
      ready.resolve();
      await abortable(opened, signal);
      await abortable(lease.recover(), signal);
      void adoptOrphans(this.members, lease, over.signal);
      void watchUnreadQueues(setup, lease.formerly, over.signal);
      while (!over.signal.aborted && this.isAssigned && this.state !== 'ended') {
        if (!this.isHeld) await this.runSession(lease);
        else {
          this.enter('paused');
          await this.changed
            .until(() => !this.isHeld || !this.isAssigned, over.signal)
            .catch(ignore);
        }
      }
      settled = true;
      if (!signal.aborted) lease.lost.throwIfAborted();
    } finally {
      over.abort();
      await lease.release(settled, CLOSING_TIME / 2);
      this.lease = undefined;
    }
  }

  /** Creates the library's own queues, so that a broker which does not allow them fails the start. */
  private async prepare(lease: TaskLease): Promise<void> {
    await lease.relay.prepare(this.members.flatMap(({ plan }) => plan.expected));
    await this.setup.crashLog.ensure();

    this.isNew = false;
  }

  private async runSession(lease: TaskLease): Promise<void> {
    const { setup } = this;
    const control = new SessionControl(lease, (error) =>
      setup.health.raise('source', describe(error)),
    );
    this.control = control;
    try {
      const stages = await assemble(this.members, lease, this.outages, control);
      this.session = new Session(
        stages,
        control,
        lease,
        this.members.map(({ counts }) => counts),
      );
      void Promise.all(stages.feeds.map(({ messages }) => messages.started)).then(
        () => control.draining.aborted || this.enter('running'),
      );
      if ((await this.session.run()) === 'ended') this.enter('ended');
    } finally {
      control.close();
      this.control = this.session = undefined;
    }
  }
}
