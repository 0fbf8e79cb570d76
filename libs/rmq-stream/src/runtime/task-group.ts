import { HealthReporter, type Log } from '../core/health.js';
import { stringifyBigints } from '../core/json.js';
import { names, partOf } from '../core/names.js';
import type { CheckpointStore } from '../core/store.js';
import type { Counts } from '../core/telemetry.js';
import { listNames } from '../core/text.js';
import { limiter, onAbort } from '../core/waiting.js';
import { HoldingQueue } from '../input/holding-queue.js';
import type { SourceConfig } from '../options/endpoint-schemas.js';
import type { Handler, Plan } from '../processing/plan.js';
import { RateLimiter } from '../processing/rate-limiter.js';
import { Balancer } from './balancer.js';
import type { Connections } from './connections.js';
import type { Startup } from './startup.js';
import { storeCommand } from './store-command.js';
import { StreamTask } from './stream-task.js';
import type { Members, TaskSetup } from './task-setup.js';

/** What the sources of an app share. */
export interface Shared extends Pick<
  TaskSetup,
  'config' | 'isolation' | 'clock' | 'checkpoints' | 'telemetry' | 'transactionScope' | 'lookups'
> {
  readonly connections: Connections;
  readonly log: Log;
}

/** One of a group's sources. */
export interface Tenant {
  readonly plan: Plan;
  readonly counts: Counts;
}

const PARTITIONS_AT_ONCE = 4;

/** The tasks of a source, or of the sources that share a state: one in all, or one for each partition. */
export class TaskGroup {
  readonly tasks: readonly StreamTask[];
  /** Resolves when the end marker has been acknowledged. */
  readonly ended: Promise<void>;
  private readonly limiters = new Map<Handler, RateLimiter>();
  private readonly paused = new Set<string>();
  private readonly stopping = new AbortController();
  private balancer: Balancer | undefined;

  constructor(
    private readonly tenants: readonly Tenant[],
    private readonly store: CheckpointStore,
    private readonly shared: Shared,
  ) {
    let onEnded!: () => void;
    this.ended = new Promise((resolve) => (onEnded = resolve));
    const inTurn = limiter(PARTITIONS_AT_ONCE);
    const { partitions } = tenants[0]!.plan.source;
    this.tasks = Array.from(
      { length: partitions ?? 1 },
      (_, index) => new StreamTask(this.membersOf(partitions && index), inTurn, onEnded),
    );
  }

  start(startup: Startup): void {
    const { source, stateName, sharers } = this.tenants[0]!.plan;
    for (const handler of sharers)
      if (handler.config.rateLimit) this.limiters.set(handler, this.limiterFor(handler));
    const { sharing } = this.store;
    const name = stateName
      ? names.state(stateName, undefined)
      : names.scope(source.queue, source.stream?.reader);
    if (source.partitions && sharing) this.balancer = new Balancer(sharing, name, this.tasks);
    this.balancer?.start();
    for (const task of this.tasks) task.start(startup);
  }

  /** Sources that share a state pause together, since its timers wait for all of them. */
  setPaused(source: string, isPaused: boolean): void {
    this.paused[isPaused ? 'add' : 'delete'](source);
    for (const task of this.tasks) task.direct({ isPaused: this.paused.size > 0 });
  }

  /** Without a `timeout`, nothing is finished. */
  async stop(timeout: number | undefined): Promise<void> {
    this.stopping.abort();
    await Promise.all([
      this.balancer?.stop(),
      ...this.tasks.map((it) => (timeout === undefined ? it.kill() : it.stop(timeout))),
    ]);
  }

  private membersOf(partition: number | undefined): Members {
    const { store, limiters } = this;
    const { connections, log, ...shared } = this.shared;
    const number = connections.newTask();
    const queueOf = ({ queue }: SourceConfig): string =>
      partition === undefined ? queue : names.partition(queue, partition);
    const { source: first, stateName } = this.tenants[0]!.plan;
    const subject = listNames(this.tenants.map(({ plan }) => plan.source.name));
    const health = new HealthReporter(
      `source ${subject}${partition === undefined ? '' : ` (${queueOf(first)})`}`,
      log,
    );

    return this.tenants.map(({ plan, counts }): TaskSetup => {
      const { connection, stream } = plan.source;
      const queue = queueOf(plan.source);
      const scope = names.scope(queue, stream?.reader);
      const home = stateName ? names.state(stateName, partition) : scope;
      return {
        ...shared,
        ...{ plan, queue, scope, home, counts, health, limiters },
        part: partOf(scope, stateName),
        isFirst: !partition,
        store: plan.needsStore ? store : undefined,
        appStore: store,
        crashLog: connections.crashLog(connection),
        holding: new HoldingQueue(scope, connection),
        broker: (named = connection) => connections.get(named, number),
        command: (action, of = home) =>
          storeCommand(action, of, shared.config.connections.get(connection)!, store),
      };
    }) as unknown as Members;
  }

  private limiterFor({ config: { source, rateLimit, match } }: Handler): RateLimiter {
    const { clock, config } = this.shared;
    const { sharing } = this.store;
    const { queue, stream } = config.sources.get(source)!;
    // Not the handler's own name, which the next release may change.
    const permits = sharing?.permit?.bind(
      sharing,
      stringifyBigints([queue, stream?.reader, match])!,
      rateLimit!.max,
    );
    const throttle = (isThrottled: boolean): void =>
      this.tasks.forEach((it) => it.direct({ isThrottled }));
    const onLongWait = (ms: number): void => {
      throttle(true);
      onAbort(
        this.stopping.signal,
        clock.after(ms, () => throttle(false)),
      );
    };
    return new RateLimiter(
      rateLimit!,
      permits,
      clock,
      this.tasks[0]!.setup.health,
      onLongWait,
      this.stopping.signal,
    );
  }
}
