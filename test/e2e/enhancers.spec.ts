import {
  BadRequestException,
  Catch,
  Controller,
  createParamDecorator,
  Inject,
  Injectable,
  ParseIntPipe,
  Scope,
  SetMetadata,
  StandardSchemaValidationPipe,
  UseFilters,
  UseGuards,
  UseInterceptors,
  UsePipes,
  ValidationPipe,
} from '@nestjs/common';
import { APP_GUARD, NestFactory, Reflector, REQUEST } from '@nestjs/core';
import { Ctx, Payload, RpcException } from '@nestjs/microservices';
import { IsInt } from 'class-validator';
import { NonRetryableError, RmqStreamModule, StreamHandler } from 'nestjs-rmq-stream';
import { EMPTY, map, of, throwError } from 'rxjs';
import { z } from 'zod';
import { handler, numbered, useBroker } from '../support/app.js';

const t = useBroker();
const stage = { source: 'in', sink: 'out', retry: { delay: 1 } };

class Numbered {
  @IsInt() n: number;
}

test('ValidationPipe transforms the value, and its verdict is a dead letter with the details', async () => {
  @Injectable()
  class Stage {
    @StreamHandler(stage)
    @UsePipes(new ValidationPipe({ transform: true }))
    handle(value: Numbered, ctx) {
      return { typed: value instanceof Numbered, id: ctx.id };
    }
  }
  await t.feed([[{ n: 'one' }], ...numbered(1)]);
  await t.start(Stage);
  expect(await t.client.values(t.out, 1)).toEqual([{ typed: true, id: 'id-0' }]);
  expect((await t.letters(1))[0].dead).toMatchObject({
    reason: 'invalid',
    attempts: 1,
    error: 'n must be an integer number',
  });
});

test('a Standard Schema validates the payload', async () => {
  @Injectable()
  class Stage {
    @StreamHandler(stage)
    @UsePipes(new StandardSchemaValidationPipe())
    handle(@Payload({ schema: z.object({ n: z.coerce.number() }) }) value) {
      return value;
    }
  }
  await t.feed([[{ n: 'one' }], [{ n: '2' }]]);
  await t.start(Stage);
  expect(await t.numbers(1)).toEqual([2]);
  expect((await t.letters(1))[0].dead).toMatchObject({
    reason: 'invalid',
    attempts: 1,
    error: expect.stringMatching(/expected number/),
  });
});

test('@Payload, @Ctx and custom parameter decorators work, and pipes leave the context alone', async () => {
  const Source = createParamDecorator(
    (_, host) => `${host.getType()} ${host.switchToRpc().getContext().source}`,
  );
  @Injectable()
  class Stage {
    @StreamHandler(stage)
    @UsePipes({ transform: String })
    handle(@Ctx() ctx, @Payload('n', ParseIntPipe) n, @Source() source) {
      return { n, id: ctx.id, source };
    }
  }
  await t.feed(numbered(1, 4));
  await t.start(Stage);
  expect(await t.client.values(t.out, 1)).toEqual([{ n: 4, id: 'id-4', source: 'rpc in' }]);
});

test("a guard's verdict is final, and its accidents are retried", async () => {
  @Injectable()
  class Guard {
    constructor(private readonly reflector: Reflector) {}
    canActivate(host) {
      const { n } = host.switchToRpc().getData();
      if (n === 1) throw new RpcException({ message: 'not this tenant' });
      if (n === 2) throw new Error('ECONNREFUSED');
      return n === this.reflector.get('allowed', host.getHandler());
    }
  }
  @UseGuards(Guard)
  @Injectable()
  class Stage {
    @SetMetadata('allowed', 3)
    @StreamHandler(stage)
    *handle(value) {
      yield value;
    }
  }
  await t.feed(numbered(4));
  await t.start(Stage);
  expect(await t.numbers(1)).toEqual([3]);
  expect((await t.letters(3)).map(({ dead }) => [dead.reason, dead.attempts, dead.error])).toEqual([
    ['forbidden', 1, 'Forbidden resource'],
    ['forbidden', 1, 'not this tenant'],
    ['handler-failed', 3, 'ECONNREFUSED'],
  ]);
});

function enhanced(handle, decorator, options = {}) {
  const Stage = handler(handle, { ...stage, ...options });
  decorator(Stage);
  return Stage;
}

test.each([
  ['a value', () => 1, [10]],
  ['an Observable', () => of(1, 2), [10, 20]],
  ['an empty Observable', () => EMPTY, []],
  [
    'a generator',
    function* () {
      yield* [1, 2];
    },
    [10, 20],
  ],
  [
    'an async generator',
    async function* () {
      yield* [1, 2];
    },
    [10, 20],
  ],
])('an interceptor maps each output of %s', async (_, handle, expected) => {
  await t.feed(numbered(1));
  const app = await t.start(
    enhanced(
      handle,
      UseInterceptors({ intercept: (_, next) => next.handle().pipe(map((n) => n * 10)) }),
    ),
  );
  await app.drain();
  expect(await t.client.values(t.out)).toEqual(expected);
  expect(await t.client.depth(t.dead)).toBe(0);
});

test.each([
  ['returns nothing', () => undefined, 3],
  ['returns a value', () => 'fine', 3],
  ['returns a stream of values', () => of('fine'), 3],
  ['returns throwError()', (error) => throwError(() => error), 3],
  ['throws NonRetryableError', (error) => Promise.reject(new NonRetryableError(error.message)), 1],
])('a filter that %s sees the failure and cannot hide it', async (_, answer, attempts) => {
  const seen = [];
  @Catch(RpcException)
  class Filter {
    catch(error, host) {
      seen.push(host.switchToRpc().getData().n);
      return answer(error);
    }
  }
  const failing = ({ n }) =>
    n === 0
      ? Promise.reject(new RpcException('broken'))
      : throwError(() => new RpcException('broken'));
  await t.feed(numbered(2));
  await t.start(enhanced(failing, UseFilters(Filter)));
  expect(await t.letters(2)).toMatchObject(
    [0, 1].map(() => ({ dead: { error: 'broken', attempts } })),
  );
  expect(seen).toHaveLength(2 * attempts);
  expect(await t.client.depth(t.out)).toBe(0);
});

test('a pipe that refuses one item of a batch fails that item alone', async () => {
  const transform = (values) =>
    values.some(({ n }) => n === 2) ? Promise.reject(new BadRequestException('two')) : values;
  await t.feed(numbered(5));
  await t.start(enhanced((values) => values, UsePipes({ transform }), { batch: { size: 5 } }));
  expect(await t.numbers(4)).toEqual([0, 1, 3, 4]);
  expect((await t.letters(1))[0].dead).toMatchObject({ reason: 'invalid', error: 'two' });
});

describe.each([Scope.DEFAULT, Scope.REQUEST])(
  'the global guards of an HTTP app (scope %s)',
  (scope) => {
    test.each([
      [false, 1, 0],
      [true, 0, 1],
    ])('with inheritAppConfig %s', async (inheritAppConfig, outputs, letters) => {
      @Injectable()
      class HttpGuard {
        canActivate = (host) => Boolean(host.switchToHttp().getRequest().headers?.authorization);
      }
      await t.feed(numbered(1));
      const app = await t.boot(
        {
          imports: [RmqStreamModule.forRoot(t.options({ inheritAppConfig }))],
          providers: [
            handler((value) => value),
            { provide: APP_GUARD, useClass: HttpGuard, scope },
          ],
        },
        (module, options) => NestFactory.create(module, options),
      );
      await app.drain();
      expect([await t.client.depth(t.out), await t.client.depth(t.dead)]).toEqual([
        outputs,
        letters,
      ]);
    });
  },
);

test.each(['providers', 'controllers'])(
  'request-scoped and transient providers get one context a message, in %s',
  async (kind) => {
    let made = 0;
    @Injectable({ scope: Scope.REQUEST })
    class Unit {
      serial = made++;
      guarded = false;
      constructor(@Inject(REQUEST) readonly request) {}
    }
    @Injectable({ scope: Scope.TRANSIENT })
    class Helper {
      constructor(readonly unit: Unit) {}
    }
    @Injectable()
    class Guard {
      constructor(readonly unit: Unit) {}
      canActivate = () => (this.unit.guarded = true);
    }
    @(kind === 'providers' ? Injectable() : Controller())
    class Stage {
      constructor(
        readonly unit: Unit,
        readonly helper: Helper,
      ) {}
      @UseGuards(Guard)
      @StreamHandler({ ...stage, concurrency: 3 })
      handle() {
        const { serial, guarded, request } = this.unit;
        return {
          serial,
          guarded,
          n: request.getData().n,
          id: request.getContext().id,
          shared: this.helper.unit === this.unit,
        };
      }
    }
    await t.feed(numbered(3));
    const metadata = {
      imports: [RmqStreamModule.forRoot(t.options())],
      providers: [Unit, Helper],
      controllers: [],
    };
    metadata[kind].push(Stage);
    await t.boot(metadata);
    const values = (await t.client.values(t.out, 3)).sort((a, b) => a.n - b.n);
    expect(values).toMatchObject(
      [0, 1, 2].map((n) => ({ n, id: `id-${n}`, guarded: true, shared: true })),
    );
    expect(new Set(values.map(({ serial }) => serial)).size).toBe(3);
  },
);
