import { Module } from '@nestjs/common';
import { RmqStreamModule } from 'nestjs-rmq-stream';
import { Relay } from './relay.js';

const {
  RABBITMQ_URL = 'amqp://localhost',
  SOURCE_QUEUE = 'rabbitmq_connectors',
  SINK_QUEUE = 'rabbitmq_connectors_sink',
} = process.env;

@Module({
  imports: [
    RmqStreamModule.forRoot({
      connection: RABBITMQ_URL,
      sources: { input: { queue: SOURCE_QUEUE, codec: 'text' } },
      sinks: { output: { queue: SINK_QUEUE, codec: 'text' } },
    }),
  ],
  providers: [Relay],
})
export class RelayModule {}
