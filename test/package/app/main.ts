import { NestFactory } from '@nestjs/core';
import { CheckpointService } from 'nestjs-rmq-stream';
import { AppModule } from './app.module.js';

void NestFactory.createApplicationContext(AppModule).then(async (app) => {
  await app.get(CheckpointService).drain();
  await app.close();
});
