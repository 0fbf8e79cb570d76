// The app of the compatibility scenario. It uses only the public API, and has one source for each kind of stored data.
import 'reflect-metadata';
import { Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import {
  CheckpointService,
  getSinkToken,
  getSourceToken,
  RmqStreamModule,
  StreamHandler,
} from 'nestjs-rmq-stream';
import { fromPg, PostgresStore } from 'nestjs-rmq-stream/postgres';
import pg from 'pg';
import { definePipelines } from './pipelines.js';

const { phase, sourceNames, url, streamPort, postgres } = JSON.parse(process.argv[2]);

function createProvider(sourceName, { handle, onTimer, options }) {
  class Provider {}
  Object.assign(Provider.prototype, { handle, onTimer });
  Object.defineProperty(Provider, 'name', { value: sourceName });
  StreamHandler({
    source: sourceName,
    sink: sourceName,
    retry: { attempts: 1 },
    timeout: Infinity,
    onTimer: onTimer && 'onTimer',
    ...options,
  })(Provider.prototype, 'handle', Object.getOwnPropertyDescriptor(Provider.prototype, 'handle'));
  return Provider;
}

const pipelines = definePipelines(phase);
const sources = {};
const sinks = postgres ? { 'send-on-commit': { queue: 'send-on-commit.out' } } : {};
const providers = [];
for (const name of sourceNames) {
  const pipeline = pipelines[name];
  sources[name] = { guarantee: 'exactly-once', ...pipeline.source };
  // Each staged sink costs seconds of broker time, so only some pipelines have one.
  sinks[name] = { guarantee: 'at-least-once', ...(pipeline.sink ?? { queue: `${name}.out` }) };
  providers.push(createProvider(name, pipeline));
}

class AppModule {}
Module({
  imports: [
    RmqStreamModule.forRoot({
      connection: { url },
      connections: { 'stream-protocol': { url, streamPort } },
      sources,
      sinks,
      checkpoint: { store: postgres && new PostgresStore(postgres) },
      startup: { timeout: 90_000 },
    }),
  ],
  providers,
})(AppModule);

const app = await NestFactory.createApplicationContext(AppModule, { logger: ['warn', 'error'] });
const getSource = (name) => app.get(getSourceToken(name));

/** The methods that the parent process can call. */
const METHODS = {
  getStatus: () => app.get(CheckpointService).status(),
  inspectKey: (name, key) => getSource(name).inspectKey(key),
  listDeadLetters: (name) => getSource(name).listDeadLetters(),
  replayDeadLetters: (name, filter) => getSource(name).replayDeadLetters(filter),
  async sendOnCommit(value) {
    const pool = new pg.Pool({ connectionString: postgres.connectionString });
    const sink = app.get(getSinkToken('send-on-commit'));
    await fromPg(pool).transaction((transaction) => sink.sendOnCommit(transaction, value));
    await pool.end();
  },
};

process.once('SIGTERM', () => app.close().then(() => process.disconnect()));
process.on('message', ({ id, method, args }) => {
  METHODS[method](...args).then(
    (result) => process.send({ id, result }),
    (error) => process.send({ id, error: error.stack }),
  );
});
process.send({ id: 'started' });
