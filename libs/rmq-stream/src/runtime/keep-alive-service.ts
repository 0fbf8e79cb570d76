import type { Broker } from '../core/broker.js';
import type { HealthReporter } from '../core/health.js';
import type { IdleConsumers } from '../core/idle-consumers.js';
import { names } from '../core/names.js';
import type { ConnectionConfig } from '../options/connection-schema.js';
import type { SinkConfig } from '../options/endpoint-schemas.js';
import { KeepAlive } from '../topology/keep-alive.js';
import { observeBroker } from '../topology/observed-broker.js';
import { QueueDiscovery } from './queue-discovery.js';
import type { TaskSetup } from './task-setup.js';

/** Creates the idle consumers for `connection`, of which `broker` is the ordinary client. */
export type IdleConsumersFactory = (connection: ConnectionConfig, broker: Broker) => IdleConsumers;

/** Runs a `KeepAlive` and a `QueueDiscovery` for each named connection of an app. */
export class KeepAliveService {
  private readonly keepAlives = new Map<string, KeepAlive>();

  /** Without `createIdleConsumers` the broker has no expiry, and this does nothing. */
  constructor(
    private readonly createIdleConsumers: IdleConsumersFactory | undefined,
    private readonly health: HealthReporter,
  ) {}

  /** Returns the client to use in place of `broker`, so that the queues that it finds are kept. */
  observe(broker: Broker, connection: ConnectionConfig, name: string): Broker {
    if (!this.createIdleConsumers) {
      return broker;
    }
    if (!this.keepAlives.has(name)) {
      const idleConsumers = this.createIdleConsumers(connection, broker);
      this.keepAlives.set(name, new KeepAlive(broker, idleConsumers, this.health));
    }
    return observeBroker(broker, this.keepAlives.get(name)!);
  }

  /** Call this before the tasks of `setups` start. `outboxSinks` are those that `sendOnCommit` may have used. */
  start(
    setups: readonly TaskSetup[],
    outboxSinks: readonly SinkConfig[],
    stopping: AbortSignal,
  ): void {
    for (const [name, keepAlive] of this.keepAlives) {
      const ownSetups = setups.filter(({ plan }) => plan.source.connection === name);
      const outboxQueues = outboxSinks
        .filter(({ connection }) => connection === name)
        .map(({ queue, exchange }) => names.deadLetter(names.outbox(queue ?? exchange ?? '')));
      void new QueueDiscovery(keepAlive, ownSetups, outboxQueues).run(stopping);
      void keepAlive.run();
    }
  }

  async close(): Promise<void> {
    await Promise.all([...this.keepAlives.values()].map((keepAlive) => keepAlive.close()));
  }
}
