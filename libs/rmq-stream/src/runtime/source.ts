import { KEYS } from '../checkpoint/keys.js';
import type { ClosedWindow } from '../core/context.js';
import { misuse, RmqStreamError } from '../core/errors.js';
import { quote } from '../core/text.js';
import { atMost, limiter } from '../core/waiting.js';
import {
  DeadLetterQueue,
  type ReplayOptions,
  type ReplayReport,
} from '../dead-letters/dead-letter-queue.js';
import { editDeadLetter } from '../dead-letters/edit.js';
import { deadLetterQueueOf } from '../options/config.js';
import type { SourceConfig } from '../options/endpoint-schemas.js';
import { partitionOf } from '../output/route.js';
import { StateTransaction } from '../state/transaction.js';
import type { Connections } from './connections.js';
import { Meter, type SourceHealth, type SourceStatus } from './status.js';
import type { Phase, StreamTask } from './stream-task.js';
import type { TaskGroup } from './task-group.js';
import type { TaskSetup } from './task-setup.js';

const PARTITIONS_AT_ONCE = 4;

/** Of a source's partitions, the phase that says most about the whole. */
const TELLING: Phase[] = ['running', 'paused', 'starting', 'standby', 'ended', 'stopped'];

/** A source as its user sees it. */
export class Source {
  readonly meter = new Meter();
  readonly deadLetters: DeadLetterQueue;
  /** Resolves when the end marker has been acknowledged. */
  readonly ended: Promise<void>;
  private group: TaskGroup | undefined;
  /** Its place among the members of each task. */
  member = 0;
  private paused = false;
  private onEnded!: () => void;

  constructor(
    readonly config: SourceConfig,
    private readonly isIdle: boolean,
    connections: Connections,
  ) {
    this.ended = new Promise((resolve) => (this.onEnded = resolve));
    this.deadLetters = new DeadLetterQueue(deadLetterQueueOf(config), config.queue, (name) =>
      connections.get(name ?? config.connection),
    );
  }

  get health(): SourceHealth {
    if (this.isIdle) return { state: 'idle', reasons: [] };
    const reasons = [...new Set(this.tasks.flatMap(({ setup }) => setup.health.reasons))];
    const phase = TELLING.find((one) => this.tasks.some((it) => it.phase === one)) ?? 'starting';
    return { state: reasons.length > 0 ? 'stalled' : phase, reasons };
  }

  join(group: TaskGroup, member: number): void {
    [this.group, this.member] = [group, member];
    this.setPaused(this.paused);
    void group.ended.then(this.onEnded);
  }

  get tasks(): readonly StreamTask[] {
    return this.group?.tasks ?? [];
  }

  setupOf(partition: number): TaskSetup | undefined {
    return this.tasks[partition]?.members[this.member];
  }

  /** Asks each task of a source that keeps IDs, and tells whether any says yes. */
  async inAnyTask(ask: (task: StreamTask, part: string) => Promise<boolean>): Promise<boolean> {
    if (!this.setupOf(0)?.plan.dedups) {
      const text = `Source ${quote(this.config.name)} keeps no IDs. It must be running, with the guarantee 'exactly-once'.`;
      throw new RmqStreamError('INVALID_USE', text);
    }
    const inTurn = limiter(PARTITIONS_AT_ONCE);
    return (
      await Promise.all(
        this.tasks.map((task, at) => inTurn(() => ask(task, this.setupOf(at)!.part))),
      )
    ).includes(true);
  }

  setPaused(paused: boolean): void {
    this.paused = paused;
    this.group?.setPaused(this.config.name, paused);
  }

  async park(): Promise<number> {
    const counts = await Promise.all(
      this.tasks.map(async ({ lease }) => (await lease?.relay.park()) ?? 0),
    );
    return counts.reduce((sum, count) => sum + count, 0);
  }

  async replay({
    value,
    body,
    ...options
  }: ReplayOptions & { value?: unknown } = {}): Promise<ReplayReport> {
    const late = this.setupOf(0)?.plan.windows?.config.late !== undefined;
    if (value === undefined && body === undefined) {
      return this.deadLetters.replay({ late, ...options });
    }
    if (value !== undefined && body !== undefined) {
      throw misuse('replayDeadLetters() takes "value" or "body", not both.');
    }
    return this.deadLetters.replayEdited({ late, ...options }, (original) =>
      editDeadLetter(original, body ? { body } : { value }, this.config),
    );
  }

  async readState(key: string): Promise<unknown> {
    const state = await this.peek(key, 'state');
    state.expire(this.setupOf(0)!.clock.now());
    return state.hasValue ? state.get() : undefined;
  }

  async readWindows(key: string): Promise<ClosedWindow<unknown>[]> {
    const { windows } = await this.peek(key, 'window');
    const { plan } = this.setupOf(0)!;
    return windows.map((it) => ({
      key,
      start: it[0],
      end: it[1],
      value: plan.windows!.aggregateOf(it),
    }));
  }

  /** Rejects if this instance cannot read the key's store. */
  async peek(key: string, option: 'state' | 'window'): Promise<StateTransaction> {
    const setup = this.setupOf(partitionOf(key, this.config.partitions ?? 1));
    if (!(option === 'window' ? setup?.plan.windows : setup?.plan.stateful))
      throw misuse(
        `No running handler of source ${quote(this.config.name)} has the option "${option}".`,
      );
    const { appStore, home, plan, clock } = setup!;
    return new StateTransaction(
      await appStore.peek(home, KEYS.state(key)),
      plan.timerHandler.policy,
      clock.now(),
    );
  }

  /** Gives nothing for a stream. */
  async backlog(): Promise<number | undefined> {
    if (this.config.stream || this.tasks.length === 0) return undefined;
    const inTurn = limiter(PARTITIONS_AT_ONCE);
    const depths = await Promise.all(
      this.tasks.map((_, at) => inTurn(() => waitingFor(this.setupOf(at)!))),
    );
    return depths.reduce((sum, it) => sum + it, 0);
  }

  async status(): Promise<SourceStatus> {
    const backlog = await atMost(1000, this.backlog());
    return { ...this.snapshot, backlog };
  }

  /** All of its status that this process knows by itself. */
  get snapshot(): Omit<SourceStatus, 'backlog'> {
    const { queue, guarantee = 'at-least-once', partitions } = this.config;
    const owned = this.tasks.flatMap(({ lease }, index) => (lease ? index : []));
    const stages = this.tasks.flatMap(({ session }) => session?.stages ?? []);
    const feeds = stages.map((it) => it.feeds[this.member]!);
    const windows = stages.flatMap((it) => it.windows ?? []);
    const { received, published } = this.meter.rates;
    const watermark = Math.min(...windows.map((it) => it.watermark));
    return {
      queue,
      guarantee,
      ...this.health,
      ...this.meter.counts,
      inFlight: feeds.reduce((sum, { messages }) => sum + messages.inFlight, 0),
      staged: this.tasks.reduce((sum, { lease }) => sum + (lease?.relay.staged ?? 0), 0),
      prefetch: feeds[0]?.prefetches[0].size,
      rates: { received, published },
      lastCheckpointAt: this.meter.lastCheckpointAt,
      ...(partitions ? { partitions: owned } : {}),
      ...(windows.length > 0 && { openWindows: windows.reduce((sum, { open }) => sum + open, 0) }),
      ...(Number.isFinite(watermark) && { watermark: new Date(watermark) }),
    };
  }
}

async function waitingFor({ broker, queue, holding }: TaskSetup): Promise<number> {
  const queues = holding.isKnown ? [queue, holding.name] : [queue];
  const found = await Promise.all(queues.map((name) => broker().inspectQueue(name)));
  return found.reduce((sum, it) => sum + (it?.messages ?? 0), 0);
}
