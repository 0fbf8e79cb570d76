import { Module } from '@nestjs/common';
import { ConfigModule, ConfigService } from '@nestjs/config';
import { RmqStreamModule } from 'nestjs-rmq-stream';
import { Billing } from './billing.js';
import { OperationsModule } from './operations.module.js';

@Module({
  imports: [
    RmqStreamModule.forRootAsync({
      imports: [ConfigModule.forRoot()],
      inject: [ConfigService],
      useFactory(config: ConfigService) {
        const prefix = config.get<string>('QUEUE_PREFIX', 'shop');
        const declare = { type: 'quorum' } as const;
        return {
          connection: config.get<string>('RABBITMQ_URL', 'amqp://localhost'),
          sources: { orders: { queue: `${prefix}.orders`, guarantee: 'exactly-once', declare } },
          sinks: {
            invoices: { queue: `${prefix}.invoices`, declare },
            reviews: { queue: `${prefix}.reviews`, declare },
          },
        };
      },
    }),
    OperationsModule,
  ],
  providers: [Billing],
})
export class AppModule {}
