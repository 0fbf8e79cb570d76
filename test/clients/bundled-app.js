import 'reflect-metadata';
import { Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { CheckpointService, RmqStreamModule, StreamHandler } from '../../dist/esm/index.js';

const [connection, from, to] = process.argv.slice(2);

class Relay {
  handle(value) {
    return value;
  }
}
StreamHandler({ source: from, sink: to })(Relay.prototype, 'handle');

class AppModule {}
const streams = RmqStreamModule.forRoot({
  connection,
  sources: { [from]: {} },
  sinks: { [to]: {} },
});
Module({ imports: [streams], providers: [Relay] })(AppModule);

NestFactory.createApplicationContext(AppModule, { logger: ['error'] }).then(async (app) => {
  await app.get(CheckpointService).drain();
  await app.close();
});
