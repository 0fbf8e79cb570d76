import {
  Module,
  type OnApplicationBootstrap,
  type OnApplicationShutdown,
  type OnModuleDestroy,
} from '@nestjs/common';
import { DiscoveryModule, DiscoveryService, ModuleRef, ModulesContainer } from '@nestjs/core';
import { AppAdmin } from '../admin/app-admin.js';
import { onAbort } from '../core/waiting.js';
import { Runtime } from '../runtime/runtime.js';
import { startTelemetry } from '../telemetry/opentelemetry.js';
import { CheckpointService } from './checkpoint.service.js';
import { createClsScope } from './cls-transactions.js';
import {
  checkInjections,
  classesWithHandlers,
  discoverHandlers,
  transactionHostOf,
} from './discovery.js';
import { BootOrder, checkEnhancers, runLast, unsupportedNest } from './internals-check.js';

/** Starts the streams after every other module, and stops them before any. */
@Module({ imports: [DiscoveryModule], providers: [BootOrder], exports: [BootOrder] })
export class LifecycleModule
  implements OnApplicationBootstrap, OnModuleDestroy, OnApplicationShutdown
{
  private readonly closed = new AbortController();

  constructor(
    private readonly runtime: Runtime,
    private readonly checkpoints: CheckpointService,
    private readonly admin: AppAdmin,
    private readonly order: BootOrder,
    private readonly discovery: DiscoveryService,
    private readonly modules: ModulesContainer,
    private readonly moduleRef: ModuleRef,
  ) {
    runLast(modules, LifecycleModule);
    checkInjections(discovery, runtime.config);
  }

  async onApplicationBootstrap(): Promise<void> {
    const { runtime } = this;
    const sources = [...runtime.sources.values()].map(({ config, meter }) => ({
      queue: config.queue,
      counts: meter.counts,
    }));
    runtime.telemetry = await startTelemetry(
      sources,
      () => runtime.outbox?.status,
      this.closed.signal,
    );
    try {
      if (!this.order.outerHasStarted) throw unsupportedNest('the order of its lifecycle hooks');
      await checkEnhancers(this.moduleRef);
      const known = new Set(this.modules.values());
      const host = transactionHostOf(this.discovery);
      await runtime.start(
        discoverHandlers(this.discovery, this.moduleRef, runtime.config),
        this.checkpoints,
        host && { host, createScope: () => createClsScope(host) },
      );
      this.watchLazyModules(known);
      this.admin.responder.listen(this.closed.signal);
    } catch (error) {
      await runtime.kill();
      throw error;
    }
  }

  /** Nest has no hook for a module that is loaded later. */
  private watchLazyModules(known: Set<unknown>): void {
    const check = (): void => {
      if (this.modules.size === known.size) return;
      const late = [...this.modules.values()].filter((it) => !known.has(it));
      for (const module of late) known.add(module);
      const [name] = classesWithHandlers(late);
      if (name)
        this.runtime.health.raise(
          'lazy',
          `${name} has a @StreamHandler that will never run, since its module was loaded lazily. Import that module at start`,
        );
    };
    const timer = setInterval(check, 500).unref();
    onAbort(this.closed.signal, () => clearInterval(timer));
  }

  onModuleDestroy(): Promise<void> {
    return this.runtime.stop();
  }

  async onApplicationShutdown(): Promise<void> {
    await this.runtime.close().finally(() => this.closed.abort());
  }
}

/** Nearer to the root than `LifecycleModule`, as the app's own modules are. */
@Module({ imports: [LifecycleModule] })
export class OuterModule implements OnApplicationBootstrap {
  constructor(private readonly order: BootOrder) {}

  onApplicationBootstrap(): void {
    this.order.outerHasStarted = true;
  }
}
