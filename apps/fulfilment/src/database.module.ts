import { Module, type OnApplicationShutdown } from '@nestjs/common';
import { DataSource } from 'typeorm';
import { Order } from './model.js';
import { settings } from './settings.js';

function open(): Promise<DataSource> {
  return new DataSource({
    type: 'postgres',
    url: settings.database,
    entities: [Order],
    synchronize: true,
  }).initialize();
}

@Module({ providers: [{ provide: DataSource, useFactory: open }], exports: [DataSource] })
export class DatabaseModule implements OnApplicationShutdown {
  constructor(private readonly dataSource: DataSource) {}

  onApplicationShutdown(): Promise<void> {
    return this.dataSource.destroy();
  }
}
