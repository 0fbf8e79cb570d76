// Everything that reaches behind Nest's public API to run enhancers. `checkEnhancers` tries it at each start.
import { isGeneratorFunction } from 'node:util/types';
import { type ArgumentMetadata, HttpException, type PipeTransform } from '@nestjs/common';
import { ApplicationConfig, ExternalContextCreator, type NestContainer } from '@nestjs/core';
import { ExecutionContextHost } from '@nestjs/core/helpers/execution-context-host.js';
import { RpcException } from '@nestjs/microservices';
import { catchError, from, isObservable, lastValueFrom } from 'rxjs';
import { NonRetryableError, RejectedError } from '../core/errors.js';
import { describe } from '../core/text.js';
import type { Method } from '../processing/plan.js';

type AnyMethod = (...args: unknown[]) => unknown;
type Guarding = (args: unknown[]) => Promise<void>;
type Filters = { invokeCustomFilters(error: unknown, host: ExecutionContextHost): unknown };
export type Scope = readonly [contextId?: { id: number }, inquirerId?: string];

interface Creator extends Pick<ExternalContextCreator, 'create' | 'registerRequestProvider'> {
  createGuardsFn(...args: unknown[]): Guarding | null;
  getParamValue(
    value: unknown,
    metadata: ArgumentMetadata,
    pipes: PipeTransform[],
  ): Promise<unknown>;
  transformToResult(result: unknown): unknown;
  readonly filtersContextCreator: {
    create(instance: object, method: AnyMethod, module: string, ...scope: Scope): Filters;
  };
}

const PARAMS = '__routeArguments__';
const DEFAULT_PARAMS = 'rmq-stream:params';
const ENHANCERS = ['__guards__', '__pipes__', '__interceptors__', '__exceptionFilters__'];
const PAYLOAD = 3;
const CONTEXT = 6;

const paramsFactory = {
  exchangeKeyForValue(type: number, field: unknown, [payload, context]: unknown[]): unknown {
    if (type === CONTEXT) return context;
    if (type !== PAYLOAD) return undefined;
    return typeof field === 'string'
      ? (payload as Record<string, unknown> | undefined)?.[field]
      : payload;
  },
};

/** A guard's or pipe's verdict is final. Their other errors, such as a database that is down, are retried. */
function asVerdict(reason: RejectedError['reason'], error: unknown): unknown {
  const status = error instanceof HttpException ? error.getStatus() : 0;
  const isVerdict =
    (status >= 400 && status < 500 && status !== 408 && status !== 429) ||
    error instanceof RpcException ||
    Array.isArray((Object(error) as { issues?: unknown }).issues);
  if (isVerdict) verdicts.set(error as object, reason);
  return error;
}

/** Filters must see the error as it was thrown, so what is known of it is kept beside it. */
const verdicts = new WeakMap<object, RejectedError['reason']>();

function detailsOf(error: unknown): string {
  const details =
    error instanceof HttpException
      ? error.getResponse()
      : error instanceof RpcException
        ? error.getError()
        : error;
  const { message } = Object(details) as { message?: unknown };
  return Array.isArray(message) ? message.map(describe).join('; ') : describe(details);
}

/** Builds the calls that take a handler through guards, pipes, interceptors and filters. */
export class Enhancers {
  readonly config: ApplicationConfig;
  private readonly creator: Creator;

  constructor(container: NestContainer, inheritAppConfig: boolean) {
    this.config = inheritAppConfig ? container.applicationConfig! : new ApplicationConfig();
    const view = Object.create(container, {
      applicationConfig: { value: this.config },
    }) as NestContainer;
    const creator = (this.creator = ExternalContextCreator.fromContainer(
      view,
    ) as unknown as Creator);
    const createGuardsFn = creator.createGuardsFn.bind(creator);
    const getParamValue = creator.getParamValue.bind(creator);
    // Nest would keep only an Observable's last value.
    creator.transformToResult = (result) => result;
    creator.createGuardsFn = (...args) => {
      const guarding = createGuardsFn(...args);
      return (
        guarding &&
        ((values) =>
          guarding(values).catch((error: unknown) =>
            Promise.reject(asVerdict('forbidden', error) as Error),
          ))
      );
    };
    creator.getParamValue = (value, metadata, pipes) =>
      (metadata.type as unknown) === CONTEXT
        ? Promise.resolve(value)
        : getParamValue(value, metadata, pipes).catch((error: unknown) =>
            Promise.reject(asVerdict('invalid', error) as Error),
          );
  }

  /** Request-scoped and transient global enhancers, which must be resolved for each message. */
  get scopedGlobals(): ReturnType<ApplicationConfig['getGlobalRequestGuards']>[number][] {
    const { config } = this;
    return [
      ...config.getGlobalRequestGuards(),
      ...config.getGlobalRequestPipes(),
      ...config.getGlobalRequestInterceptors(),
      ...config.getGlobalRequestFilters(),
    ] as ReturnType<ApplicationConfig['getGlobalRequestGuards']>;
  }

  registerRequest(request: unknown, contextId: { id: number }): void {
    this.creator.registerRequestProvider(request, contextId);
  }

  bind(instance: object, name: string, moduleKey: string, scope: Scope = []): Method {
    const method = Reflect.get(instance, name) as AnyMethod;
    const hasParams = Reflect.hasMetadata(PARAMS, instance.constructor, name);
    if (!hasParams && !this.hasEnhancers(instance, method))
      return (value, context) => method.call(instance, value, context);
    if (!hasParams) {
      const params = {
        [`${PAYLOAD}:0`]: { index: 0, pipes: [] },
        [`${CONTEXT}:1`]: { index: 1, pipes: [] },
      };
      Reflect.defineMetadata(DEFAULT_PARAMS, params, instance.constructor, name);
    }
    const options = { guards: true, interceptors: true, filters: false };
    const key = hasParams ? PARAMS : DEFAULT_PARAMS;
    const call = this.creator.create(
      instance,
      observable(method),
      name,
      key,
      paramsFactory,
      scope[0],
      scope[1],
      options,
      'rpc',
    );
    const fail = (error: unknown, args: unknown[]): Promise<never> =>
      filter(
        this.creator.filtersContextCreator.create(instance, method, moduleKey, ...scope),
        error,
        args,
      );
    return (value, context) => {
      const rethrow = (error: unknown): Promise<never> => fail(error, [value, context]);
      return call(value, context).then(
        (result: unknown) => (isObservable(result) ? result.pipe(catchError(rethrow)) : result),
        rethrow,
      );
    };
  }

  private hasEnhancers(instance: object, method: AnyMethod): boolean {
    const { config } = this;
    const globals = [
      config.getGlobalGuards(),
      config.getGlobalPipes(),
      config.getGlobalInterceptors(),
      config.getGlobalFilters(),
    ];
    return (
      [...globals, this.scopedGlobals].some((list) => list.length > 0) ||
      ENHANCERS.some(
        (key) => Reflect.hasMetadata(key, method) || Reflect.hasMetadata(key, instance.constructor),
      )
    );
  }
}

/** Lets the filters see a failure, which stands whatever they do. They can only make it final. */
async function filter(filters: Filters, error: unknown, args: unknown[]): Promise<never> {
  const host = new ExecutionContextHost(args);
  host.setType('rpc');
  try {
    const result = await filters.invokeCustomFilters(error, host);
    if (isObservable(result)) await lastValueFrom(result, { defaultValue: undefined });
  } catch (thrown) {
    if (thrown instanceof NonRetryableError) throw thrown;
  }
  const reason = verdicts.get(Object(error) as object);
  throw reason ? new RejectedError(reason, detailsOf(error)) : error;
}

/** A generator as an Observable, so that interceptors see each of its values, and its errors. */
function observable(method: AnyMethod): AnyMethod {
  if (!isGeneratorFunction(method)) return method;
  function wrapper(this: object, ...args: unknown[]): unknown {
    return from(method.apply(this, args) as Generator);
  }
  for (const key of Reflect.getMetadataKeys(method))
    Reflect.defineMetadata(key, Reflect.getMetadata(key, method), wrapper);
  return Object.defineProperty(wrapper, 'name', { value: method.name });
}
