import { type DiscoveryService, ContextIdFactory, MetadataScanner, ModuleRef } from '@nestjs/core';
import { Injector } from '@nestjs/core/injector/injector.js';
import type { InstanceWrapper } from '@nestjs/core/injector/instance-wrapper.js';
import type { Module } from '@nestjs/core/injector/module.js';
import { RequestContextHost } from '@nestjs/microservices/context/request-context-host.js';
import type { TransactionHost } from '../core/store.js';
import { listNames, quote } from '../core/text.js';
import type { Config } from '../options/config.js';
import { handlerSchema } from '../options/handler-schema.js';
import { invalidOptions, validate } from '../options/validate.js';
import { enableCallTracking } from '../processing/call-scope.js';
import type { HandlerDefinition, Method } from '../processing/plan.js';
import { Enhancers } from './enhancers.js';
import { containerOf } from './internals-check.js';
import { HANDLER_OPTIONS } from './stream-handler.decorator.js';
import { injections } from './tokens.js';

/** A provider or controller, with the module that holds it. */
interface Host {
  readonly wrapper: InstanceWrapper<object>;
  readonly module: Module;
  readonly collection: Map<unknown, InstanceWrapper>;
}

function hostsOf(discovery: DiscoveryService): Host[] {
  const hosts = (wrappers: InstanceWrapper[], kind: 'providers' | 'controllers'): Host[] =>
    (wrappers as Host['wrapper'][])
      .filter(({ isAlias, host }) => !isAlias && host)
      .map((wrapper) => ({ wrapper, module: wrapper.host!, collection: wrapper.host![kind] }));
  return [
    ...hosts(discovery.getProviders(), 'providers'),
    ...hosts(discovery.getControllers(), 'controllers'),
  ];
}

function prototypeOf({ wrapper }: Host): object | null {
  if (typeof wrapper.instance === 'object' && wrapper.instance)
    return Object.getPrototypeOf(wrapper.instance) as object | null;
  return wrapper.inject ? null : ((wrapper.metatype?.prototype as object | undefined) ?? null);
}

/** Throws if a class of this app injects a source or sink that the options do not have. */
export function checkInjections(discovery: DiscoveryService, config: Config): void {
  const classes = new Set(hostsOf(discovery).map(({ wrapper }) => wrapper.metatype as object));
  const problems = injections.flatMap(({ kind, name, into }) => {
    const known = kind === 'source' ? config.sources : config.sinks;
    if (known.has(name) || !into || !classes.has(into)) return [];
    return `${(into as { name: string }).name} injects the ${kind} ${quote(name)}: unknown. Known: ${listNames(known.keys())}`;
  });
  if (problems.length > 0) throw invalidOptions(problems);
}

/** The default one of `@nestjs-cls/transactional`, if the app has it. A named one has a token of its own. */
export function transactionHostOf(discovery: DiscoveryService): TransactionHost | undefined {
  const isIt = ({ token }: InstanceWrapper): boolean =>
    typeof token === 'function' && token.name === 'TransactionHost';
  return discovery.getProviders().find(isIt)?.instance as TransactionHost | undefined;
}

export function classesWithHandlers(modules: readonly Module[]): string[] {
  const scanner = new MetadataScanner();
  return modules
    .flatMap((it) => [...it.providers.values(), ...it.controllers.values()])
    .flatMap(({ metatype }) => (metatype?.prototype as object | undefined) ?? [])
    .filter((prototype) =>
      scanner
        .getAllMethodNames(prototype)
        .some((name) => Reflect.hasMetadata(HANDLER_OPTIONS, prototype, name)),
    )
    .map((prototype) => prototype.constructor.name);
}

/** Whether `root`, or a direct or indirect dependency or enhancer of it, injects `ModuleRef`. */
function dependsOnModuleRef(root: InstanceWrapper): boolean {
  // Iteration also visits the entries that are added meanwhile.
  const wrappers = new Set<InstanceWrapper | undefined>([root]);
  for (const wrapper of wrappers) {
    if (wrapper?.token === ModuleRef) {
      return true;
    }
    const dependencies = [
      ...(wrapper?.getCtorMetadata() ?? []),
      ...(wrapper?.getPropertiesMetadata() ?? []).map((property) => property.wrapper),
      ...(wrapper?.getEnhancersMetadata() ?? []),
    ];
    for (const dependency of dependencies) {
      wrappers.add(dependency);
    }
  }
  return false;
}

/** Finds every `@StreamHandler` method of the app. */
export function discoverHandlers(
  discovery: DiscoveryService,
  moduleRef: ModuleRef,
  config: Config,
): HandlerDefinition[] {
  const enhancers = new Enhancers(containerOf(moduleRef), config.inheritAppConfig);
  const scanner = new MetadataScanner();
  const seen = new Set<object>();
  const modulesOf = new Map<object, Module>();
  return hostsOf(discovery).flatMap((host) => {
    const prototype = prototypeOf(host);
    // One instance can be provided under several tokens.
    if (!prototype || seen.has(host.wrapper.instance ?? host)) return [];
    seen.add(host.wrapper.instance ?? host);
    const methods = scanner.getAllMethodNames(prototype);
    const twin = modulesOf.get(prototype);
    modulesOf.set(prototype, host.module);
    if (
      twin &&
      twin !== host.module &&
      methods.some((it) => Reflect.hasMetadata(HANDLER_OPTIONS, prototype, it))
    ) {
      throw invalidOptions([
        `${prototype.constructor.name} is a provider of both ${twin.name} and ${host.module.name}, so Nest makes it twice. Provide it in one module, and export it`,
      ]);
    }
    return methods.flatMap((method) =>
      ((Reflect.getMetadata(HANDLER_OPTIONS, prototype, method) ?? []) as unknown[]).map(
        (options) => {
          const name = `${prototype.constructor.name}.${method}`;
          const handler = validate(handlerSchema, options, name);
          const { onTimer, source } = handler;
          if (onTimer !== undefined && !methods.includes(onTimer)) {
            throw invalidOptions([
              `${name}.onTimer = ${quote(onTimer)}: no such method. Known: ${listNames(methods)}`,
            ]);
          }
          // Such a handler may request its first sink token during an attempt, too late to track that attempt.
          if (config.sinks.size > 0 && dependsOnModuleRef(host.wrapper)) {
            enableCallTracking();
          }
          const bind = (to: string): Method => bindMethod(host, to, source, enhancers);
          return {
            name,
            config: handler,
            call: bind(method),
            onTimer: onTimer === undefined ? undefined : bind(onTimer),
          };
        },
      ),
    );
  });
}

function bindMethod(
  { wrapper, module, collection }: Host,
  name: string,
  source: string,
  enhancers: Enhancers,
): Method {
  const globals = enhancers.scopedGlobals;
  if (wrapper.isDependencyTreeStatic() && !wrapper.isTransient && globals.length === 0) {
    return enhancers.bind(wrapper.instance, name, module.token);
  }
  const injector = new Injector();
  const owned = collection as Parameters<Injector['loadPerContext']>[2];
  return async (value, context) => {
    // As in Nest's own transports, `REQUEST` and `CONTEXT` give a RequestContext.
    const request = RequestContextHost.create(source, value, context as never);
    const contextId = ContextIdFactory.getByRequest(request);
    enhancers.registerRequest(
      Object.assign(request, wrapper.isDependencyTreeDurable() ? contextId.payload : {}),
      contextId,
    );
    const instance = await injector.loadPerContext(
      wrapper.instance ?? {},
      module,
      owned,
      contextId,
      wrapper,
    );
    for (const global of globals)
      await injector.loadInjectable(global, global.host!, contextId, wrapper);
    return enhancers.bind(instance, name, module.token, [contextId, wrapper.id])(value, context);
  };
}
