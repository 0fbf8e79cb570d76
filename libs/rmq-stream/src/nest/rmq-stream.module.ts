import {
  type ConfigurableModuleAsyncOptions,
  ConfigurableModuleBuilder,
  type DynamicModule,
  type FactoryProvider,
  Logger,
  Module,
} from '@nestjs/common';
import { ModulesContainer } from '@nestjs/core';
import { AppAdmin } from '../admin/app-admin.js';
import { systemClock } from '../core/clock.js';
import { resolveConfig } from '../options/config.js';
import type { RmqStreamFeatureOptions, RmqStreamOptions } from '../options/module-schema.js';
import { invalidOptions } from '../options/validate.js';
import { RabbitIdleConsumers } from '../rabbitmq/idle-consumers.js';
import { RabbitBroker } from '../rabbitmq/rabbit-broker.js';
import { type Adapters, Runtime } from '../runtime/runtime.js';
import { EmbeddedStore } from '../stores/embedded-store.js';
import { CheckpointService } from './checkpoint.service.js';
import { RmqStreamHealthIndicator } from './health.indicator.js';
import { OuterModule } from './lifecycle.module.js';
import { RmqSink } from './rmq-sink.js';
import { RmqSource } from './rmq-source.js';
import { ADAPTERS, FEATURE_OPTIONS, type Injection, injections, tokenOf } from './tokens.js';

const { ConfigurableModuleClass, MODULE_OPTIONS_TOKEN } =
  new ConfigurableModuleBuilder<RmqStreamOptions>({ moduleName: 'RmqStream' })
    .setClassMethodName('forRoot')
    .setFactoryMethodName('createRmqStreamOptions')
    .build();

export type RmqStreamAsyncOptions = ConfigurableModuleAsyncOptions<
  RmqStreamOptions,
  'createRmqStreamOptions'
>;

const adapters: Adapters = {
  clock: systemClock,
  broker: (connection) => new RabbitBroker(connection),
  idleConsumers: (connection, broker) => new RabbitIdleConsumers(connection, broker),
  store: (configured) => configured ?? new EmbeddedStore(),
};

const runtimeProvider: FactoryProvider<Runtime> = {
  provide: Runtime,
  inject: [MODULE_OPTIONS_TOKEN, ADAPTERS, ModulesContainer],
  useFactory(options: unknown, chosen: Adapters, modules: ModulesContainer) {
    if ([...modules.values()].filter((it) => it.providers.has(MODULE_OPTIONS_TOKEN)).length > 1) {
      throw invalidOptions([
        'forRoot() or forRootAsync() is imported more than once. Add sources and sinks with forFeature()',
      ]);
    }
    // Value providers have their instance before anything is constructed.
    const features = new Set(
      [...modules.values()].map((it): unknown => it.providers.get(FEATURE_OPTIONS)?.instance),
    );
    features.delete(undefined);
    return new Runtime(resolveConfig(options, [...features]), chosen, new Logger('RmqStream'));
  },
};

function endpointsOf(options: RmqStreamFeatureOptions | undefined): Injection[] {
  return [
    ...Object.keys(options?.sources ?? {}).map((name) => ({ kind: 'source' as const, name })),
    ...Object.keys(options?.sinks ?? {}).map((name) => ({ kind: 'sink' as const, name })),
  ];
}

function endpointProviders(endpoints: readonly Injection[]): FactoryProvider[] {
  return endpoints.map(({ kind, name }) => ({
    provide: tokenOf(kind, name),
    inject: [Runtime, AppAdmin],
    useFactory: (runtime: Runtime, admin: AppAdmin) =>
      kind === 'source' ? new RmqSource(name, runtime, admin) : new RmqSink(name, runtime),
  }));
}

/** The getters run when Nest scans the app, by when every class has been loaded and decorated. */
function withEndpoints(base: DynamicModule, known: readonly Injection[]): DynamicModule {
  return {
    ...base,
    global: true,
    get providers() {
      return [...(base.providers ?? []), ...endpointProviders([...known, ...injections])];
    },
    get exports() {
      return [...known, ...injections].map(({ kind, name }) => tokenOf(kind, name));
    },
  };
}

@Module({})
class RmqStreamFeatureModule {}

@Module({
  imports: [OuterModule],
  providers: [
    { provide: ADAPTERS, useValue: adapters },
    runtimeProvider,
    {
      provide: AppAdmin,
      inject: [Runtime],
      useFactory: (runtime: Runtime) => new AppAdmin(runtime),
    },
    CheckpointService,
    RmqStreamHealthIndicator,
  ],
  exports: [Runtime, AppAdmin, CheckpointService, RmqStreamHealthIndicator],
})
class RmqStreamRootModule extends ConfigurableModuleClass {}

export class RmqStreamModule {
  /** Registers the connections, sources and sinks. Import it once; it is global. */
  static forRoot(options: RmqStreamOptions): DynamicModule {
    return withEndpoints(RmqStreamRootModule.forRoot(options), endpointsOf(options));
  }

  /** As `forRoot`, with options from a factory or a class. */
  static forRootAsync(options: RmqStreamAsyncOptions): DynamicModule {
    return withEndpoints(RmqStreamRootModule.forRootAsync(options), []);
  }

  /** Registers more sources and sinks, beside the module that uses them. */
  static forFeature(options: RmqStreamFeatureOptions): DynamicModule {
    const endpoints = endpointProviders(endpointsOf(options));
    const providers = [{ provide: FEATURE_OPTIONS, useValue: options }, ...endpoints];
    return { module: RmqStreamFeatureModule, providers, exports: endpoints };
  }
}
