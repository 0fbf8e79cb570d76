import { Injectable, Scope } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import {
  getSinkToken,
  getSourceToken,
  NonRetryableError,
  RmqStreamModule,
  StreamHandler,
} from '../../../dist/esm/index.js';
import { APP_OPTIONS, classWith, ENHANCERS, moduleWith, sendAll, startApp } from './nest-app.js';

async function registerTelemetry() {
  const { metrics } = await import('@opentelemetry/api');
  const { MeterProvider, MetricReader } = await import('@opentelemetry/sdk-metrics');
  const { BatchSpanProcessor, NodeTracerProvider } = await import('@opentelemetry/sdk-trace-node');
  const exporter = { export: (_, done) => done({ code: 0 }), shutdown: async () => {} };
  new NodeTracerProvider({ spanProcessors: [new BatchSpanProcessor(exporter)] }).register();
  metrics.setGlobalMeterProvider(new MeterProvider({ readers: [new MetricReader()] }));
}

/** An open page is the calls that its overview makes. They come from this process, and count as its CPU. */
async function startWithPage(imports, providers, page) {
  const { RmqStreamDashboardModule } = await import('../../../dist/esm/dashboard/index.js');
  const dashboard = RmqStreamDashboardModule.forRoot({ openToAnyone: true });
  const app = await NestFactory.create(
    moduleWith({ imports: [...imports, dashboard], providers }),
    APP_OPTIONS,
  );
  await app.listen(0, '127.0.0.1');
  const url = `${await app.getUrl()}/streams`;
  const poll = async () => {
    const response = await fetch(url, {
      method: 'POST',
      headers: { 'x-rmq-stream': '1' },
      body: '{"do":"overview"}',
    });
    if (!(await response.json()).result) throw new Error('The page got no overview');
  };
  // Both make one call, so that loading the HTTP client is no part of the difference.
  await poll();
  if (page === 'open') setInterval(poll, 2000);
  return app;
}

function stageOf(
  { keys, window, batch, fanOut, concurrency, mode, deferEvery, stateName, lookUp, hops },
  job,
  orm,
) {
  if (lookUp) {
    const enrich = async (value, ctx) => {
      const changed = job.change(value);
      return Object.assign(changed, {
        ok: await ctx.lookup('table', `key-${(value.n * 7919) % lookUp}`),
      });
    };
    return [{ concurrency }, enrich];
  }
  if (deferEvery) {
    const refuse = () => {
      throw new Error('not yet');
    };
    return [
      { retry: { attempts: 1, delayed: [3_600_000] } },
      (value) => (value.n % deferEvery === 1 ? refuse() : job.change(value)),
    ];
  }
  if (orm && batch)
    return [
      { transaction: true, concurrency, batch: { size: batch } },
      (values, [{ tx }]) => orm.billAll(tx, values.map(job.change)),
    ];
  if (orm)
    return [
      { transaction: true, concurrency },
      (value, ctx) => orm.bill(ctx.tx, job.change(value)),
    ];
  const key = (value) => `key-${(value.n * 7919) % keys}`;
  if (mode === 'replay') return [{}, () => Promise.reject(new NonRetryableError('unused'))];
  if (window) {
    // Each window holds a hundred messages of one key.
    const add = (sum, value) => (
      job.change(value),
      { n: Math.floor(value.n / 100), ok: 1, count: sum.count + 1 }
    );
    return [
      { window: { size: 100, grace: 0, time: (value) => value.n, initial: { count: 0 }, add } },
      ({ value }) => value,
    ];
  }
  if (keys) {
    const count = (value, ctx) => {
      ctx.state.set((value.count = ctx.state.get() + 1));
      return job.change(value);
    };
    return [{ key, state: { initial: 0, name: stateName && `${hops[0][0]}.${stateName}` } }, count];
  }
  if (batch) return [{ batch: { size: batch } }, (values) => values.map(job.change)];
  if (fanOut) {
    return [
      {},
      function* (value) {
        for (let copy = 0, changed = job.change(value); copy < fanOut; copy++) yield changed;
      },
    ];
  }
  return [
    { concurrency },
    (value) => (job.passes(value) ? job.handle(value) : void job.change(value)),
  ];
}

export async function start(settings, job) {
  const { url, hops, exact, direct, pack, postgres, mode } = settings;
  if (settings.telemetry) await registerTelemetry();
  const orm = settings.orm && (await import('./orm.js'));
  const [sources, sinks, providers] = [{}, {}, []];
  const declare = settings.type === 'stream' ? { type: 'stream' } : undefined;
  const connection = {
    url,
    streamPort: settings.overStreamProtocol ? settings.streamPort : undefined,
  };
  hops.forEach(([from, to], index) => {
    const packs = pack === 'between' ? index < hops.length - 1 : pack;
    sinks[`sink${index}`] = {
      queue: to,
      pack: packs,
      guarantee: direct ? 'at-least-once' : undefined,
      declare,
    };
    if (mode === 'send') return;
    sources[`source${index}`] = {
      queue: from,
      guarantee: exact ? 'exactly-once' : undefined,
      declare,
    };
    const [options, handle] = stageOf(settings, job, orm);
    const decorator = StreamHandler({ source: `source${index}`, sink: `sink${index}`, ...options });
    providers.push(classWith(handle, decorator, ...(settings.enhancers ? ENHANCERS : [])));
    if (settings.requestScope) Injectable({ scope: Scope.REQUEST })(providers.at(-1));
  });
  if (settings.lookUp) {
    sources.table = { guarantee: 'exactly-once' };
    providers.push(
      classWith(
        () => {},
        StreamHandler({ source: 'table', key: String, state: { name: 'table' } }),
      ),
    );
  }
  const { fromTypeOrm, PostgresStore } = await import('../../../dist/esm/postgres.js');
  const where = orm
    ? { database: fromTypeOrm(await orm.openDataSource(postgres)) }
    : { connectionString: postgres };
  const store = settings.onPostgres ? new PostgresStore(where) : undefined;
  const checkpoint = { store, acceptFreshStore: settings.prefill !== undefined };
  const imports = [RmqStreamModule.forRoot({ connection, sources, sinks, checkpoint })];
  const app = await (settings.page
    ? startWithPage(imports, providers, settings.page)
    : startApp({ imports, providers }));

  if (mode === 'send') {
    const sink = app.get(getSinkToken('sink0'));
    void sendAll(settings, job, (value) => sink.send(value));
  }
  if (mode === 'replay') {
    job.begin();
    void app.get(getSourceToken('source0')).replayDeadLetters();
  }
}
