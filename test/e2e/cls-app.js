// An app whose service finds its transaction through @nestjs-cls/transactional. It ends once its queue is empty.
import 'reflect-metadata';
import { once } from 'node:events';
import { ClsPluginTransactional, TransactionHost } from '@nestjs-cls/transactional';
import { TransactionalAdapterTypeOrm } from '@nestjs-cls/transactional-adapter-typeorm';
import { Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { ClsModule, ClsServiceManager } from 'nestjs-cls';
import { CheckpointService, RmqStreamModule, StreamHandler } from 'nestjs-rmq-stream';
import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { DataSource } from 'typeorm';
import { CLIENTS } from '../support/clients/index.js';
import { until } from '../support/wait.js';

const [connection, queue, connectionString, variant] = process.argv.slice(2);
const { dataSource, database, insert, close } = await CLIENTS.TypeORM(connectionString);
const lateWrites = [];

class Billing {
  async bill({ n }, { attempt, signal }) {
    const cls = ClsServiceManager.getClsService();
    const host = TransactionHost.getInstance();
    if (cls.has('n')) {
      console.log(`message ${n} has the CLS value of message ${cls.get('n')}`);
    }
    cls.set('n', n);
    if (n === 2 && attempt === 1) {
      // It writes once the attempt has timed out and its retry has committed.
      const isRetryCommitted = async () =>
        (await dataSource.query('SELECT FROM invoices WHERE n = 2')).length;
      const lateWrite = once(signal, 'abort')
        .then(() => until(isRetryCommitted))
        .then(() => host.withTransaction(() => insert(host.tx, 100)));
      lateWrites.push(lateWrite.catch(() => {}));
      return lateWrite;
    }
    await host.withTransaction(() => insert(host.tx, n));
    if (n === 1) throw new Error('no');
  }
}
const options = { source: queue, transaction: true, timeout: 2000, retry: { delay: 1 } };
StreamHandler(options)(Billing.prototype, 'bill');

class DatabaseModule {}
Module({ providers: [{ provide: DataSource, useValue: dataSource }], exports: [DataSource] })(
  DatabaseModule,
);
const adapter = new TransactionalAdapterTypeOrm({ dataSourceToken: DataSource });
const store = new PostgresStore(variant === 'own pool' ? { connectionString } : { database });

class AppModule {}
Module({
  imports: [
    ClsModule.forRoot({
      interceptor: { mount: variant === 'ClsInterceptor' },
      guard: { mount: variant === 'ClsGuard' },
      plugins: [new ClsPluginTransactional({ imports: [DatabaseModule], adapter })],
    }),
    RmqStreamModule.forRoot({
      connection,
      inheritAppConfig: true,
      checkpoint: { store },
      sources: { [queue]: { guarantee: 'exactly-once' } },
    }),
  ],
  providers: [Billing],
})(AppModule);

const app = await NestFactory.createApplicationContext(AppModule, { logger: ['error'] });
await app.get(CheckpointService).drain();
await Promise.all(lateWrites);
await app.close();
await close();
