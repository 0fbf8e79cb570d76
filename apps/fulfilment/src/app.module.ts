import { Module } from '@nestjs/common';
import { RmqStreamModule, type RmqStreamOptions } from 'nestjs-rmq-stream';
import { RmqStreamDashboardModule } from 'nestjs-rmq-stream/dashboard';
import { fromTypeOrm, PostgresStore } from 'nestjs-rmq-stream/postgres';
import { DataSource } from 'typeorm';
import { Carrier } from './carrier.js';
import { DatabaseModule } from './database.module.js';
import { Matching } from './matching.js';
import { OperatorsGuard } from './operators.guard.js';
import { OrdersController } from './orders.controller.js';
import { settings } from './settings.js';
import { Shipping } from './shipping.js';
import { Takings } from './takings.js';

const declare = { type: 'quorum' } as const;
const read = { guarantee: 'exactly-once', declare } as const;
/** The next stage drops repeats by their IDs, so these need no staging. */
const passedOn = { guarantee: 'at-least-once', declare } as const;

function streamOptions(dataSource: DataSource): RmqStreamOptions {
  return {
    connection: settings.rabbitmq,
    checkpoint: { store: new PostgresStore({ database: fromTypeOrm(dataSource) }) },
    sources: {
      orders: read,
      payments: read,
      customers: read,
      paid: read,
      sales: read,
      changes: read,
    },
    sinks: {
      orders: passedOn,
      paid: passedOn,
      sales: passedOn,
      changes: passedOn,
      refunds: { declare },
      takings: { declare },
    },
  };
}

@Module({
  imports: [
    DatabaseModule,
    RmqStreamModule.forRootAsync({
      imports: [DatabaseModule],
      inject: [DataSource],
      useFactory: streamOptions,
    }),
    RmqStreamDashboardModule.forRoot({ path: 'streams', guards: [OperatorsGuard] }),
  ],
  controllers: [OrdersController],
  providers: [Carrier, Matching, Shipping, Takings],
})
export class AppModule {}
