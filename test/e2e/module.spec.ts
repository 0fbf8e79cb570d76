import { Global, Injectable, Module } from '@nestjs/common';
import { ConfigModule, ConfigService } from '@nestjs/config';
import {
  getSinkToken,
  InjectSink,
  InjectSource,
  RmqSink,
  RmqSource,
  RmqStreamModule,
} from 'nestjs-rmq-stream';
import { gate, handler, numbered, useBroker } from '../support/app.js';
import { freePort } from '../support/programs.js';

const t = useBroker();
const echo = (options = {}) => handler((value) => value, options);

test('forRootAsync takes names from ConfigService, and injects into a class that is defined later', async () => {
  const streams = RmqStreamModule.forRootAsync({
    imports: [ConfigModule.forRoot({ load: [() => ({ queue: t.in })] })],
    inject: [ConfigService],
    useFactory: (config) =>
      t.options({ source: { queue: config.get('queue') }, sinks: { later: { queue: t.in } } }),
  });
  @Injectable()
  class Producer {
    @InjectSource('in') source: RmqSource;
    constructor(@InjectSink('later') readonly sink: RmqSink) {}
    onModuleInit() {
      return this.sink.send({ n: 7 });
    }
  }
  const byToken = {
    provide: 'name',
    inject: [getSinkToken('out')],
    useFactory: (sink) => sink.name,
  };
  const app = await t.boot({ imports: [streams], providers: [echo(), Producer, byToken] });
  expect(app.nest.get('name')).toBe('out');
  expect(await t.numbers(1)).toEqual([7]);
  expect(app.nest.get(Producer).source).toBeInstanceOf(RmqSource);
});

test('forFeature registers sources and sinks from several modules', async () => {
  @Module({
    imports: [RmqStreamModule.forFeature({ sources: { in: { queue: t.in } } })],
    providers: [echo()],
  })
  class Reading {}
  @Module({ imports: [RmqStreamModule.forFeature({ sinks: { out: { queue: t.out } } })] })
  class Writing {}
  await t.feed(numbered(1));
  const app = await t.boot({
    imports: [RmqStreamModule.forRoot({ connection: t.url }), Reading, Writing],
  });
  expect(await t.numbers(1)).toEqual([0]);
  expect(app.sink()).toBeInstanceOf(RmqSink);
});

test('a second forRoot is refused', async () => {
  const imports = [
    RmqStreamModule.forRoot(t.options()),
    RmqStreamModule.forRoot({ connection: t.url }),
  ];
  await expect(t.boot({ imports, providers: [echo()] })).rejects.toThrow('imported more than once');
});

test('an injection of an unknown name fails the start', async () => {
  @Injectable()
  class Producer {
    constructor(@InjectSink('uot') readonly sink: RmqSink) {}
  }
  await expect(t.start([echo(), Producer])).rejects.toThrow(
    'Producer injects the sink "uot": unknown. Known: "out"',
  );
});

const exact = { source: { guarantee: 'exactly-once' } };
const window = { size: 1000, initial: 0, add: (sum) => sum + 1 };

test.each([
  [
    { source: { prefech: 5 } },
    {},
    /sources\.in\.prefech = 5: unknown option\. Known: .*"prefetch"/,
  ],
  [
    { source: { guarantee: 'once' } },
    {},
    /sources\.in\.guarantee = 'once': expected one of "exactly-once"/,
  ],
  [
    { source: { codec: 'xml' } },
    {},
    /sources\.in\.codec = 'xml': expected one of "json".*, or an object/,
  ],
  [{ source: { prefetch: 0 } }, {}, /sources\.in\.prefetch = 0: .*>=1/],
  [
    { source: { declare: { typ: 'quorum' } } },
    {},
    /sources\.in\.declare\.typ = 'quorum': unknown option/,
  ],
  [{ source: { connection: 'other' } }, {}, /connection = "other": unknown\. Known: "default"/],
  [
    { source: { dedup: { id: 'messageId' } } },
    {},
    /dedup: is used only with guarantee: 'exactly-once'/,
  ],
  [{ source: { prefetch: 65_536 } }, {}, /prefetch = 65536: .*<=65535/],
  [{ source: { partitions: 1025 } }, {}, /partitions = 1025: .*<=1024/],
  [{ sources: { other: {} } }, {}, /sources\.other: has no handler/],
  [
    { connection: { host: 'localhost', hartbeat: 5 } },
    {},
    /connection\.hartbeat = 5: unknown option/,
  ],
  [{ connection: 'http://localhost' }, {}, /connection: expected an amqp/],
  [{ connection: undefined }, {}, /there is no connection/],
  [{}, { sink: 'uot' }, /Stage\.handle\.sink = "uot": unknown sink\. Known: "out"/],
  [{}, { source: 'ni' }, /Stage\.handle\.source = "ni": unknown source\. Known: "in"/],
  [{}, { retry: { attemps: 2 } }, /Stage\.handle\.retry\.attemps = 2: unknown option/],
  [{ sink: { guarantee: 'exactly-once' } }, {}, /needs the same guarantee on source "in"/],
  [{ ...exact, sink: { exchange: 'amq.topic' } }, {}, /sinks\.out\.guarantee: must be stated/],
  [{ ...exact, sink: { parkAfter: 1 } }, {}, /parkAfter: has no effect on an exactly-once sink/],
  [
    { ...exact, sink: { properties: { expiration: '5' } } },
    {},
    /expiration: the broker removes it/,
  ],
  [{ sink: { properties: { priority: 300 } } }, {}, /priority must be an integer from 0 to 255/],
  [{ sink: { codec: 'nest' } }, {}, /sinks\.out\.pattern: is needed/],
  [{ source: { prefetch: 10 } }, { batch: { size: 50 } }, /batch\.size = 50: .*prefetch is 10/],
  [{}, { key: String, state: { initial: 0 } }, /sources\.in\.guarantee must be stated/],
  [exact, { state: { initial: 0 } }, /key: is needed for state/],
  [exact, { key: String, onTimer: 'nope' }, /onTimer = "nope": no such method/],
  [exact, { window: { ...window, time: Number } }, /grace: must be stated/],
  [exact, { window: { ...window, size: undefined, gap: 5 } }, /merge: is needed/],
  [exact, { window: { ...window, size: 1001, slide: 1 } }, /more than 1000 windows/],
  [exact, { window, batch: { size: 2 } }, /window: cannot be combined with "batch"/],
  [exact, { window, concurrency: 2 }, /a window reads messages in order/],
])('refuses %j with %j', async (options, handlerOptions, message) => {
  await expect(t.start(echo(handlerOptions), options)).rejects.toThrow(message);
  expect(await t.client.inspect(t.in)).toBeUndefined();
});

test.each([
  { connection: { host: 'localhost', pasword: 'hunter2' } },
  { connection: 'amqp://me:hunter2#@localhost' },
  { conection: 'amqp://me:hunter2@localhost' },
  { connections: { main: ['amqp//me:hunter2@localhost'] } },
  { connection: { host: 'amqp://me:hunter2@localhost' } },
])('an error about %j does not show the password', async (options) => {
  const error = await t.start(echo(), options).catch((thrown) => thrown);
  expect(error.code).toBe('INVALID_OPTIONS');
  expect([error.stack, ...t.logs].join()).not.toContain('hunter2');
});

test('idle boots without a broker, and refuses to send', async () => {
  const app = await t.start(echo(), {
    idle: true,
    connection: `amqp://127.0.0.1:${await freePort()}`,
  });
  expect(app.health()).toEqual({ status: 'up', sources: { in: 'idle' } });
  await expect(app.sink().send(1)).rejects.toThrow('"idle" is set');
});

describe('shutdown', () => {
  test('lets a running handler finish and commit before any provider is destroyed', async () => {
    const events = [];
    const [started, held] = [gate(), gate()];
    @Global()
    @Module({})
    class Database {
      onModuleDestroy = async () =>
        events.push(`global closed with ${await t.client.depth(t.out)} out`);
    }
    @Injectable()
    class Local {
      onModuleDestroy = async () =>
        events.push(`local closed with ${await t.client.depth(t.out)} out`);
    }
    const slow = handler(async (value) => {
      started.open();
      await held.opened;
      return value;
    });
    await t.feed(numbered(3));
    const app = await t.boot({
      imports: [Database, RmqStreamModule.forRoot(t.options())],
      providers: [slow, Local],
    });
    await started.opened;
    const closing = app.close();
    // More round trips than a shutdown that did not wait would need.
    for (let trip = 0; trip < 20; trip++) await t.client.depth(t.in);
    expect(events).toEqual([]);
    held.open();
    await closing;
    expect(events).toEqual(['local closed with 1 out', 'global closed with 1 out']);
    expect(await t.leftAfter(app)).toBe(2);
  });

  test.each([
    ['never returns', () => new Promise(() => {}), {}],
    [
      'fails when its signal aborts',
      (_, { signal }) => new Promise((_, reject) => signal.addEventListener('abort', reject)),
      { retry: { attempts: 1 } },
    ],
    [
      'waits for a retry',
      () => Promise.reject(new Error('down')),
      { retry: { delay: 600_000, maxDelay: 600_000 } },
    ],
  ])('ends, and makes no dead letter, while a handler %s', async (_, handle, options) => {
    const started = gate();
    await t.feed(numbered(1));
    const app = await t.start(
      handler((...args) => (started.open(), handle(...args)), options),
      { ...exact, shutdown: { timeout: 100 } },
    );
    await started.opened;
    expect(await t.leftAfter(app)).toBe(1);
    expect(await t.client.depth(t.dead)).toBe(0);
  });

  test('of an idle app does not wait for its deadline', async () => {
    const app = await t.start(echo(), { ...exact, shutdown: { timeout: 3_600_000 } });
    await app.drain();
    expect(await t.leftAfter(app)).toBe(0);
  });

  test('leaves sinks open for what providers send as they close', async () => {
    @Injectable()
    class Goodbye {
      @InjectSink('out') sink: RmqSink;
      onModuleDestroy = () => this.sink.send({ n: -1 });
    }
    await (await t.start([echo(), Goodbye])).close();
    expect(await t.numbers(1)).toEqual([-1]);
  });
});
