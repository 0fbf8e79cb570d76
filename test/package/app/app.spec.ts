// Runs in each installed app, so it also holds the library to the parts of Nest 11 and 12 that it leans on.
import {
  Catch,
  Global,
  Inject,
  Injectable,
  Module,
  ParseIntPipe,
  Scope,
  UseFilters,
  UseGuards,
  UseInterceptors,
} from '@nestjs/common';
import { APP_GUARD, REQUEST } from '@nestjs/core';
import { Ctx, Payload, type RequestContext } from '@nestjs/microservices';
import { Test } from '@nestjs/testing';
import {
  getSourceToken,
  InjectSink,
  RmqSink,
  RmqStreamModule,
  type StreamContext,
  StreamHandler,
} from 'nestjs-rmq-stream';
import { StreamHarness } from 'nestjs-rmq-stream/testing';
import { map, throwError } from 'rxjs';
import { AppModule } from './app.module.js';

test("the README's app bills once across a crash", async () => {
  const streams = await StreamHarness.start(() =>
    Test.createTestingModule({ imports: [AppModule] }),
  );
  streams.send('orders', { id: 'a', cents: 5 }, { correlationId: 'a' });
  await streams.settled();
  await streams.crash();
  await streams.restart();
  streams.send('orders', { id: 'a', cents: 5 }, { correlationId: 'a' });
  await streams.settled();
  expect(streams.outputs('invoices')).toEqual([{ orderId: 'a', cents: 5 }]);
  await streams.close();
});

test('enhancers, request scope, forRootAsync and the order of shutdown', async () => {
  @Catch()
  class Filter {
    catch(error: unknown) {
      return throwError(() => error);
    }
  }
  @Injectable({ scope: Scope.REQUEST })
  class Stage {
    constructor(
      @Inject(REQUEST) private readonly request: RequestContext<{ n: string }>,
      @InjectSink('out') private readonly sink: RmqSink,
    ) {}

    @UseGuards({ canActivate: (host) => host.switchToRpc().getData().n !== '0' })
    @UseInterceptors({ intercept: (_, next) => next.handle().pipe(map((value) => [value])) })
    @UseFilters(Filter)
    @StreamHandler({ source: 'in', sink: 'out' })
    *handle(@Payload('n', ParseIntPipe) n: number, @Ctx() ctx: StreamContext) {
      if (n === 2) throw new Error('two');
      yield* [n, this.request.getData().n, ctx.source, this.sink.name];
    }
  }
  const states: unknown[] = [];
  const sourceToken = getSourceToken('in');
  @Global()
  @Module({})
  class Database {
    async onModuleDestroy() {
      states.push((await streams.module.get(sourceToken).status()).state);
    }
  }
  const root = RmqStreamModule.forRootAsync({
    useFactory: () => ({ connection: 'amqp://localhost', sources: { in: {} }, sinks: { out: {} } }),
  });
  const denyAll = { provide: APP_GUARD, useValue: { canActivate: () => false } };
  const streams: StreamHarness = await StreamHarness.start(() =>
    Test.createTestingModule({ imports: [root, Database], providers: [Stage, denyAll] }),
  );
  for (const n of ['0', '1', '2', 'three']) streams.send('in', { n });
  await streams.settled();
  expect(streams.outputs('out')).toEqual([[1], ['1'], ['in'], ['out']]);
  expect((await streams.deadLetters('in')).map(({ reason }) => reason)).toEqual([
    'forbidden',
    'handler-failed',
    'invalid',
  ]);
  await streams.close();
  expect(states).toEqual(['stopped']);
});
