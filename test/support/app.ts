// Runs real Nest apps inside the test process, each test in a namespace of its own.
import 'reflect-metadata';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { jest } from '@jest/globals';
import { Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import {
  CheckpointService,
  EmbeddedStore,
  getSinkToken,
  getSourceToken,
  RmqStreamHealthIndicator,
  RmqStreamModule,
  StreamHandler,
} from 'nestjs-rmq-stream';
import { RabbitBroker } from '../../libs/rmq-stream/src/rabbitmq/rabbit-broker.js';
import { Client } from './client.js';
import { startProxy } from './proxy.js';
import { until } from './wait.js';

export const QUEUE_TYPES = ['classic', 'quorum'];

/** A provider whose one method is `handle`. By default it reads `in` and returns to `out`. */
export function handler(handle, options = {}, more = {}) {
  class Stage {}
  Object.assign(Stage.prototype, { handle, ...more });
  const descriptor = Object.getOwnPropertyDescriptor(Stage.prototype, 'handle');
  StreamHandler({ source: 'in', sink: 'out', ...options })(Stage.prototype, 'handle', descriptor);
  return Stage;
}

export const range = (count, from = 0) => Array.from({ length: count }, (_, index) => from + index);

/** Messages for `Client.publish`, each with its number as its ID. */
export const numbered = (count, from = 0) =>
  range(count, from).map((n) => [{ n }, { correlationId: `id-${n}` }]);

/** A promise that a test resolves, to hold a handler at a known point. */
export function gate() {
  let open;
  const opened = new Promise((resolve) => (open = resolve));
  return { open, opened };
}

export function useBroker(urlOf = () => process.env.TEST_BROKER_URL) {
  const t: any = {};
  let cleanups, declared;

  beforeEach(() => {
    const prefix = `t${crypto.randomUUID().slice(0, 8)}`;
    const made = new Set();
    cleanups = [];
    declared = jest.spyOn(RabbitBroker.prototype, 'declareQueue');
    Object.assign(t, {
      url: urlOf(),
      logs: [],
      made,
      directory: mkdtempSync(join(tmpdir(), 'rmq-stream-test-')),
    });
    t.client = new Client(t.url);
    t.name = (suffix) => made.add(`${prefix}.${suffix}`) && `${prefix}.${suffix}`;
    [t.in, t.out, t.dead] = ['in', 'out', 'in.dead-letter'].map(t.name);
  });

  afterEach(async () => {
    for (const cleanup of cleanups.reverse()) await cleanup();
    // An exclusive queue goes with its connection, and until then no other may delete it.
    const lasting = declared.mock.calls.filter(([, spec]) => !spec.exclusive);
    const queues = new Set([...t.made, ...lasting.map(([name]) => name)]);
    declared.mockRestore();
    await t.client.remove(...queues);
    await t.client.use((channel) =>
      Promise.all([...queues].map((name) => channel.deleteExchange(name))),
    );
    await t.client.close();
    rmSync(t.directory, { recursive: true, force: true });
  });

  t.defer = (cleanup) => cleanups.push(cleanup);

  /** Module options with a source `in` and a sink `out`, which `source` and `sink` add to. */
  t.options = ({
    source = {},
    sink = {},
    sources = {},
    sinks = {},
    checkpoint = {},
    ...rest
  }: any = {}) => ({
    connection: t.url,
    // `sources: { in: undefined }` makes an app without that source.
    sources: Object.fromEntries(
      Object.entries({ in: { queue: t.in, ...source }, ...sources }).filter(([, it]) => it),
    ),
    sinks: { out: { ...(sink.exchange ? {} : { queue: t.out }), ...sink }, ...sinks },
    checkpoint: { store: new EmbeddedStore({ directory: t.directory }), ...checkpoint },
    shutdown: { timeout: 2000 },
    ...rest,
  });

  t.boot = async (
    metadata,
    create = (module, options) => NestFactory.createApplicationContext(module, options),
  ) => {
    class AppModule {}
    Module(metadata)(AppModule);
    const record = (...parts) => t.logs.push(parts.join(' '));
    const app: any = await create(AppModule, {
      logger: { log: record, warn: record, error: record },
      abortOnError: false,
    });
    let closing;
    const close = () => (closing ??= app.close());
    t.defer(close);
    await app.init();
    const checkpoints = app.get(CheckpointService);
    const health = () => app.get(RmqStreamHealthIndicator).check().streams;
    return {
      nest: app,
      close,
      checkpoints,
      health,
      drain: () => checkpoints.drain(),
      status: async (name = 'in') => (await checkpoints.status())[name],
      source: (name = 'in') => app.get(getSourceToken(name)),
      sink: (name = 'out') => app.get(getSinkToken(name)),
      /** Waits for the first, since the broker moves a staged one a moment after its checkpoint. */
      deadLetters: () =>
        until(async () => {
          const letters = await app.get(getSourceToken('in')).listDeadLetters();
          return letters.length > 0 && letters;
        }),
      down: (pattern) =>
        until(
          () => pattern.test(health().reason ?? ''),
          () => `${pattern} in ${JSON.stringify(health())}`,
        ),
      up: () =>
        until(
          () => health().status === 'up',
          () => `recovery from ${health().reason}`,
        ),
    };
  };

  t.start = (providers, options = {}) =>
    t.boot({
      imports: [RmqStreamModule.forRoot(t.options(options))],
      providers: [providers].flat(),
    });

  t.feed = async (messages, type = undefined) => {
    if (type || !(await t.client.inspect(t.in))) await t.client.declare(t.in, type);
    await t.client.publish(t.in, messages);
  };

  t.numbers = async (count, queue = t.out) =>
    (await t.client.values(queue, count)).map(({ n }) => n);

  /** Takes dead letters with a plain consumer. Their details are under `dead`, without the prefix. */
  t.letters = async (count) =>
    (await t.client.take(t.dead, count)).map((message) => {
      const details = Object.entries(message.properties.headers).filter(([name]) =>
        name.startsWith('rmq-stream-dead-'),
      );
      return {
        ...message,
        dead: Object.fromEntries(details.map(([name, value]) => [name.slice(16), value])),
      };
    });

  /** Stops the app, which returns what it has not acknowledged, and gives the source's depth. */
  t.leftAfter = async (app) => {
    await app.close();
    return (
      await until(async () => {
        const found = await t.client.inspect(t.in);
        return found.consumerCount === 0 && found;
      })
    ).messageCount;
  };

  t.proxy = async (url = t.url, options = undefined) => {
    const proxy = await startProxy(url, options);
    t.defer(proxy.stop);
    return proxy;
  };

  t.logged = (pattern) => t.logs.filter((line) => pattern.test(line));
  return t;
}
