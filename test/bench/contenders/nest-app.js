import { Module, UseGuards, UseInterceptors, UsePipes } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { tap } from 'rxjs';

export const APP_OPTIONS = { logger: ['error'] };

/** A class with one method, `handle`, under the given method decorators. */
export function classWith(handle, ...decorators) {
  class Stage {}
  Stage.prototype.handle = handle;
  for (const decorate of decorators)
    decorate(Stage.prototype, 'handle', Object.getOwnPropertyDescriptor(Stage.prototype, 'handle'));
  return Stage;
}

export function moduleWith(metadata) {
  class AppModule {}
  Module(metadata)(AppModule);
  return AppModule;
}

export function startApp(metadata) {
  return NestFactory.createApplicationContext(moduleWith(metadata), APP_OPTIONS);
}

/** The same guard, pipe and interceptor for every contender. */
export const ENHANCERS = [
  UseGuards({ canActivate: (context) => context.getArgByIndex(0).n >= 0 }),
  UsePipes({ transform: (value) => value }),
  UseInterceptors({ intercept: (_, next) => next.handle().pipe(tap(() => {})) }),
];

/** Publishes `count` messages, a thousand at a time. */
export async function sendAll({ count, bytes }, job, send) {
  const pad = 'x'.repeat(bytes - 30);
  let next = 0;
  const sender = async () => {
    while (next < count) await send(job.change({ n: next++, pad }));
  };
  await Promise.all(Array.from({ length: 1000 }, sender));
}
