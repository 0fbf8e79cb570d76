export { fromDrizzle } from './stores/postgres/adapters/drizzle.js';
export { fromKysely } from './stores/postgres/adapters/kysely.js';
export { fromMikroOrm } from './stores/postgres/adapters/mikro-orm.js';
export { fromPg, type PgClient, type PgPool } from './stores/postgres/adapters/pg.js';
export { fromPrisma, type PrismaAdapterOptions } from './stores/postgres/adapters/prisma.js';
export { fromTypeOrm } from './stores/postgres/adapters/typeorm.js';
export type {
  Database,
  InterceptedTransaction,
  Parameter,
  Row,
  StatementInterceptor,
  TransactionSettings,
} from './stores/postgres/database.js';
export { PostgresStore } from './stores/postgres/postgres-store.js';
export type { PostgresStoreOptions } from './stores/postgres/store-options.js';
