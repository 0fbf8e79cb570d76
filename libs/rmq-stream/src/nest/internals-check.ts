// The library relies on a few things that Nest does not promise. Each start tries them, so that a
// change in Nest fails the start and cannot, say, leave a guard out.
import {
  Injectable,
  UseFilters,
  UseGuards,
  UseInterceptors,
  UsePipes,
  type CallHandler,
} from '@nestjs/common';
import type { ModuleRef, ModulesContainer, NestContainer } from '@nestjs/core';
import { Injector } from '@nestjs/core/injector/injector.js';
import { Ctx, Payload, RpcException } from '@nestjs/microservices';
import { lastValueFrom, type Observable, of, toArray } from 'rxjs';
import { RejectedError, RmqStreamError } from '../core/errors.js';
import { describe } from '../core/text.js';
import { Enhancers } from './enhancers.js';

export function containerOf(moduleRef: ModuleRef): NestContainer {
  return (moduleRef as unknown as { container: NestContainer }).container;
}

export function unsupportedNest(what: string, cause?: unknown): RmqStreamError {
  return new RmqStreamError(
    'UNSUPPORTED_DEPENDENCY',
    `This version of Nest has changed ${what}, on which nestjs-rmq-stream relies. Upgrade nestjs-rmq-stream, or go back to an earlier Nest.`,
    { cause },
  );
}

/** Each enhancer is on a method of its own, so that each is seen to be found by itself. */
function probeOf(seen: string[]): object {
  const note = <T>(what: string, value: T): T => (seen.push(what), value);
  class Probe {
    @UseGuards({ canActivate: () => note('guard', false) })
    guarded(): void {}

    @UsePipes({ transform: () => note('pipe', Promise.reject(new RpcException('refused'))) })
    piped(): void {}

    @UseInterceptors({
      intercept: (_: unknown, next: CallHandler) => note('interceptor', next.handle()),
    })
    intercepted(): Observable<number> {
      return of(1, 2);
    }

    @UseFilters({ catch: () => note('filter', undefined) })
    filtered(): never {
      throw new Error('failed');
    }

    swapped(@Ctx() context: unknown, @Payload('field') field: unknown): Observable<unknown> {
      return of(context, field);
    }
  }
  return new Probe();
}

const EXPECTED = 'guard forbidden pipe invalid interceptor 1,2 filter failed context,value';

export async function checkEnhancers(moduleRef: ModuleRef): Promise<void> {
  const seen: string[] = [];
  try {
    const enhancers = new Enhancers(containerOf(moduleRef), false);
    const probe = probeOf(seen);
    for (const method of ['guarded', 'piped', 'intercepted', 'filtered', 'swapped']) {
      const call = enhancers.bind(probe, method, '');
      try {
        const values = (await call({ field: 'value' }, 'context' as never)) as Observable<unknown>;
        seen.push((await lastValueFrom(values.pipe(toArray()))).join());
      } catch (error) {
        seen.push(error instanceof RejectedError ? error.reason : describe(error));
      }
    }
  } catch (error) {
    throw unsupportedNest(
      'how it builds the calls to guards, pipes, interceptors and filters',
      error,
    );
  }
  if (seen.join(' ') !== EXPECTED)
    throw unsupportedNest('how it runs guards, pipes, interceptors and filters', seen.join(' '));
  const injector: Partial<Injector> = Injector.prototype;
  if (!injector.loadPerContext || !injector.loadInjectable)
    throw unsupportedNest('how it makes request-scoped providers');
}

/** Nest runs hooks by a module's distance from the root, nearest last, and in reverse at shutdown. */
export function runLast(modules: ModulesContainer, metatype: unknown): void {
  for (const module of modules.values()) if (module.metatype === metatype) module.distance = -1;
}

/** Shows whether a module that would start after the streams by nature has started before them. */
@Injectable()
export class BootOrder {
  outerHasStarted = false;
}
