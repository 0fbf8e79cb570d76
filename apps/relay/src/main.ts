import { NestFactory } from '@nestjs/core';
import { RelayModule } from './relay.module.js';

const app = await NestFactory.createApplicationContext(RelayModule);
app.enableShutdownHooks();
