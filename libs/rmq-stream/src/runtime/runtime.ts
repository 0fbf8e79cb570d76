import type { Broker } from '../core/broker.js';
import type { Cancel, Clock } from '../core/clock.js';
import { HealthReporter, type Log } from '../core/health.js';
import { steadied } from '../core/steady-clock.js';
import type { CheckpointStore, TransactionHost } from '../core/store.js';
import type { Telemetry } from '../core/telemetry.js';
import { abortable, atMost, childOf, stopped } from '../core/waiting.js';
import { type Config, isNamesake } from '../options/config.js';
import type { ConnectionConfig } from '../options/connection-schema.js';
import type { SourceConfig } from '../options/endpoint-schemas.js';
import { checkHandlers } from '../options/handler-rules.js';
import { Isolation } from '../processing/isolation.js';
import { Lookups } from '../processing/lookups.js';
import { type HandlerDefinition, type Plan, plansOf } from '../processing/plan.js';
import { storeOfConnection } from '../stores/prefixed-store.js';
import type { TransactionScope } from '../processing/transaction-runner.js';
import type { CheckpointCoordinator } from './checkpoint-coordinator.js';
import { Connections, lookUp } from './connections.js';
import { drain } from './drain.js';
import { type IdleConsumersFactory, KeepAliveService } from './keep-alive-service.js';
import { OutboxService } from './outbox-service.js';
import { Sink } from './sink.js';
import { Source } from './source.js';
import { Startup } from './startup.js';
import { type Shared, TaskGroup } from './task-group.js';

/** What the runtime runs on. The test harness gives in-memory ones. */
export interface Adapters {
  readonly clock: Clock;
  readonly broker: (connection: ConnectionConfig, name: string) => Broker;
  /** Absent for a broker whose queues never expire. */
  readonly idleConsumers?: IdleConsumersFactory;
  store(configured: CheckpointStore | undefined): CheckpointStore;
}

const TICK = 1000;
const LAST_SENDS = 3000;

/** Present if the app uses `@nestjs-cls/transactional`. */
export interface ClsIntegration {
  readonly host: TransactionHost;
  createScope(): TransactionScope;
}

/** All the sources and sinks of one app, and the connections and store that they share. */
export class Runtime {
  readonly sources: ReadonlyMap<string, Source>;
  readonly sinks: ReadonlyMap<string, Sink>;
  readonly clock: Clock;
  /** What is wrong with the app as a whole. */
  readonly health: HealthReporter;
  hasStarted = false;
  /** Absent unless the store has transactions. */
  readonly outbox: OutboxService | undefined;
  telemetry: Telemetry | undefined;
  readonly store: CheckpointStore;
  readonly connections: Connections;
  private readonly keepAlive: KeepAliveService;
  private checkpoints: CheckpointCoordinator | undefined;
  private groups: TaskGroup[] = [];
  private readonly stopping = new AbortController();
  private stopTicking: Cancel | undefined;
  private closing: Promise<void> | undefined;

  constructor(
    readonly config: Config,
    adapters: Adapters,
    private readonly log: Log,
  ) {
    const clock = (this.clock = steadied(adapters.clock));
    this.health = new HealthReporter('app', log);
    this.keepAlive = new KeepAliveService(adapters.idleConsumers, this.health);
    const connections = (this.connections = new Connections(config, (connection, name) =>
      this.keepAlive.observe(adapters.broker(connection, name), connection, name),
    ));
    const store = (this.store = adapters.store(config.checkpoint.store));
    this.outbox =
      store.outbox &&
      new OutboxService({ config, store, table: store.outbox, connections, clock, log });
    const isIdle = config.idle || !config.consume;
    this.sources = new Map(
      [...config.sources].map(([name, it]) => [name, new Source(it, isIdle, connections)]),
    );
    this.sinks = new Map(
      [...config.sinks].map(([name, it]) => [name, new Sink(it, config, connections, log)]),
    );
  }

  source(name: string): Source {
    return lookUp('source', this.sources, name);
  }

  sink(name: string): Sink {
    return lookUp('sink', this.sinks, name);
  }

  /** If it fails, `kill` closes what it has opened. */
  async start(
    handlers: readonly HandlerDefinition[],
    checkpoints: CheckpointCoordinator,
    cls?: ClsIntegration,
  ): Promise<void> {
    checkHandlers(handlers, this.config);
    const plans = plansOf(handlers, this.config);
    this.hasStarted = true;
    if (this.config.idle) return;
    this.checkpoints = checkpoints;
    checkpoints.completed$.subscribe((checkpoint) => {
      this.source(checkpoint.source).meter.record(checkpoint);
      this.telemetry?.checkpointTook(checkpoint.queue, checkpoint.durationMs);
    });
    let transactionScope: TransactionScope | undefined;
    if (cls && this.config.consume && plans.flat().some((plan) => plan.transactional)) {
      await this.store.checkHost?.(cls.host);
      transactionScope = cls.createScope();
    }
    this.outbox?.start();
    const startup = new Startup(this.config.startup);
    for (const sink of this.sinks.values()) void sink.prepare(startup, this.stopping.signal);
    const { config, connections, clock, log, telemetry } = this;
    const lookups = new Lookups(plans.flat(), this.store, clock, this.stopping.signal);
    const shared = {
      config,
      connections,
      clock,
      log,
      telemetry,
      checkpoints,
      transactionScope,
      lookups,
      isolation: new Isolation(),
    };
    this.groups = plans.map((together) => this.groupOf(together, shared));
    const tasks = config.consume ? this.groups.flatMap((group) => group.tasks) : [];
    this.keepAlive.start(
      tasks.flatMap(({ members }) => members),
      this.outbox ? [...config.sinks.values()] : [],
      this.stopping.signal,
    );
    if (config.consume) for (const group of this.groups) group.start(startup);
    this.stopTicking = this.clock.every(TICK, (elapsed) => {
      // Keeps watch for jumps.
      this.clock.now();
      this.checkStore();
      for (const source of this.sources.values())
        source.meter.tick(elapsed, source.setupOf(0)?.plan.emitted ?? {});
      for (const { tasks } of this.groups) for (const task of tasks) task.tick(elapsed);
    });
    await startup.finish();
  }

  private checkStore(): void {
    const reason = this.store.getStallReason?.();
    if (reason) {
      this.health.raise('store', reason);
    } else {
      this.health.clear('store');
    }
  }

  private groupOf(plans: readonly Plan[], shared: Shared): TaskGroup {
    const { source, stateName } = plans[0]!;
    // Of sources whose queues have one name, the first that is sure to use the store has that name there.
    const rank = (it: SourceConfig): number => Number(it.guarantee !== 'exactly-once');
    const [keeper] = [...this.config.sources.values()]
      .filter((it) => isNamesake(it, source))
      .sort((a, b) => rank(a) - rank(b));
    const store =
      keeper === source || stateName
        ? this.store
        : storeOfConnection(this.store, source.connection);
    const group = new TaskGroup(
      plans.map((plan) => ({ plan, counts: this.source(plan.source.name).meter.counts })),
      store,
      shared,
    );
    plans.forEach((plan, member) => this.source(plan.source.name).join(group, member));
    return group;
  }

  /** `pause` is the milliseconds between looks at the queues. */
  async drain(signal: AbortSignal | undefined, pause = 50): Promise<void> {
    const over = childOf(this.stopping.signal, ...(signal ? [signal] : []));
    const tasks = this.config.consume ? this.groups.flatMap((group) => group.tasks) : [];
    await abortable(drain(tasks, this.outbox, pause, over.signal), over.signal).finally(() =>
      over.abort(),
    );
  }

  /** Stops the sources. Sinks stay open, for what the app sends as it shuts down. */
  async stop(): Promise<void> {
    this.stopping.abort(stopped());
    await Promise.all(this.groups.map((it) => it.stop(this.config.shutdown.timeout)));
    await this.outbox?.stop(true);
    this.stopTicking?.();
    this.checkpoints?.close();
    await this.connections.closeCrashLogs(true);
  }

  close(lastSends = LAST_SENDS): Promise<void> {
    return (this.closing ??= (async () => {
      await Promise.all([...this.sinks.values()].map((sink) => sink.close(lastSends)));
      await Promise.all([this.keepAlive.close(), this.connections.close()]);
      await atMost(2000, this.store.close());
    })());
  }

  /** Ends everything at once, finishing nothing. */
  async kill(): Promise<void> {
    this.stopping.abort(stopped());
    this.stopTicking?.();
    await Promise.all([
      this.connections.closeCrashLogs(false),
      this.outbox?.stop(false),
      ...this.groups.map((group) => group.stop(undefined)),
    ]);
    await this.close(0);
  }
}
