// Each database client, with the few calls that tests make through it. A factory takes the `require` of the package that has the version to test.
import { execFileSync } from 'node:child_process';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import {
  fromDrizzle,
  fromKysely,
  fromMikroOrm,
  fromPg,
  fromPrisma,
  fromTypeOrm,
} from 'nestjs-rmq-stream/postgres';
import { installDependencies } from '../build.js';
import { ROOT } from '../programs.js';

export const INVOICES =
  'CREATE TABLE invoices (id serial PRIMARY KEY, n int NOT NULL CHECK (n <> 13))';

const EXTRA_DIRECTORY = join(ROOT, 'test/support/clients/extra');
const requireCurrent = createRequire(join(ROOT, 'package.json'));
const generatedSchemas = new Set();

/** Loads a module of the package in `extra/`, which is installed on first use. */
export function requireExtra(name) {
  installDependencies(EXTRA_DIRECTORY);
  return createRequire(join(EXTRA_DIRECTORY, 'package.json'))(name);
}

function createPool(require, connectionString) {
  return new (require('pg').Pool)({ connectionString }).on('error', () => {});
}

function createPgClient(require, url) {
  const pool = createPool(require, url);
  const database = fromPg(pool);
  const insertWith = async (query, n) =>
    (await query('INSERT INTO invoices (n) VALUES ($1) RETURNING id', [n])).rows[0].id;
  return {
    database,
    roots: [pool],
    insert: (tx, n) => insertWith(tx.query.bind(tx), n),
    deriveInsert: (tx) => insertWith.bind(undefined, tx.query.bind(tx)),
    transaction: (work) => database.transaction(work),
    close: () => pool.end(),
  };
}

async function createTypeOrmClient(require, url) {
  const { DataSource, EntitySchema } = require('typeorm');
  const Invoice = new EntitySchema({
    name: 'Invoice',
    tableName: 'invoices',
    columns: { id: { type: 'int', primary: true, generated: true }, n: { type: 'int' } },
  });
  const options = { type: 'postgres', url, driver: require('pg'), entities: [Invoice] };
  const dataSource = await new DataSource(options).initialize();
  return {
    dataSource,
    database: fromTypeOrm(dataSource),
    roots: [dataSource, dataSource.manager],
    insert: async (tx, n) => (await tx.save(Invoice, { n })).id,
    deriveInsert(tx) {
      const repository = tx.getRepository(Invoice);
      return (n) => repository.save({ n });
    },
    transaction: (work) => dataSource.transaction(work),
    nested: (tx, work) => tx.transaction(work),
    close: () => dataSource.destroy(),
  };
}

function createDrizzleClient(require, url) {
  const { integer, pgTable, serial } = require('drizzle-orm/pg-core');
  const pool = createPool(require, url);
  const db = require('drizzle-orm/node-postgres').drizzle(pool);
  const invoices = pgTable('invoices', { id: serial(), n: integer() });
  return {
    database: fromDrizzle(db),
    roots: [db],
    insert: async (tx, n) => (await tx.insert(invoices).values({ n }).returning())[0].id,
    deriveInsert(tx) {
      const builder = tx.insert(invoices);
      return async (n) => builder.values({ n });
    },
    transaction: (work) => db.transaction(work),
    nested: (tx, work) => tx.transaction(work),
    close: () => pool.end(),
  };
}

function createPrismaClient(require, url, { directory, schema, output }) {
  const { PrismaPg } = require('@prisma/adapter-pg');
  if (!generatedSchemas.has(schema)) {
    const env = { ...process.env, CHECKPOINT_DISABLE: '1' };
    const program = join(directory, 'node_modules/.bin/prisma');
    execFileSync(program, ['generate', '--schema', schema], { env, cwd: directory });
    generatedSchemas.add(schema);
  }
  const { PrismaClient } = require(join(ROOT, output));
  const prisma = new PrismaClient({ adapter: new PrismaPg({ connectionString: url }) });
  return {
    database: fromPrisma(prisma),
    roots: [prisma],
    insert: async (tx, n) => (await tx.invoice.create({ data: { n } })).id,
    deriveInsert({ invoice }) {
      return async (n) => invoice.create({ data: { n } });
    },
    transaction: (work) => prisma.$transaction(work),
    nested: (tx, work) => tx.$transaction(work),
    close: () => prisma.$disconnect(),
  };
}

function createKyselyClient(require, url) {
  const { CamelCasePlugin, Kysely, PostgresDialect } = require('kysely');
  const pool = createPool(require, url);
  const db = new Kysely({
    dialect: new PostgresDialect({ pool }),
    plugins: [new CamelCasePlugin()],
  });
  return {
    database: fromKysely(db, pool),
    roots: [db],
    insert: async (tx, n) =>
      (await tx.insertInto('invoices').values({ n }).returning('id').executeTakeFirst()).id,
    deriveInsert(tx) {
      const builder = tx.insertInto('invoices');
      return (n) => builder.values({ n }).execute();
    },
    transaction: (work) => db.transaction().execute(work),
    close: () => db.destroy(),
  };
}

async function createMikroOrmClient(require, url) {
  const { EntitySchema, MikroORM } = require('@mikro-orm/postgresql');
  const Invoice = new EntitySchema({
    name: 'Invoice',
    tableName: 'invoices',
    properties: { id: { type: 'number', primary: true }, n: { type: 'number' } },
  });
  const orm = await MikroORM.init({ clientUrl: url, entities: [Invoice], ensureDatabase: false });
  return {
    database: fromMikroOrm(orm),
    roots: [orm.em, orm.em.fork()],
    async insert(em, n) {
      const invoice = em.create(Invoice, { n });
      await em.flush();
      return invoice.id;
    },
    createWithoutFlush: (em, n) => em.create(Invoice, { n }),
    deriveInsert(em) {
      const repository = em.getRepository(Invoice);
      return (n) => repository.insert({ n });
    },
    transaction: (work) => orm.em.fork().transactional(work),
    nested: (em, work) => em.transactional(work),
    close: () => orm.close(),
  };
}

export const CLIENTS = {
  pg: (url) => createPgClient(requireCurrent, url),
  TypeORM: (url) => createTypeOrmClient(requireCurrent, url),
  Drizzle: (url) => createDrizzleClient(requireCurrent, url),
  Prisma: (url) =>
    createPrismaClient(requireCurrent, url, {
      directory: ROOT,
      schema: 'test/support/clients/schema.prisma',
      output: 'build/prisma',
    }),
  Kysely: (url) => createKyselyClient(requireCurrent, url),
  MikroORM: (url) => createMikroOrmClient(requireExtra, url),
};

export const EARLIER_CLIENTS = {
  'pg 8.11': (url) => createPgClient(requireExtra, url),
  'TypeORM 0.3': (url) => createTypeOrmClient(requireExtra, url),
  'Drizzle 0.36': (url) => createDrizzleClient(requireExtra, url),
  'Prisma 6': (url) => ({
    ...createPrismaClient(requireExtra, url, {
      directory: EXTRA_DIRECTORY,
      schema: 'schema.prisma',
      output: 'build/prisma-6',
    }),
    nested: undefined,
  }),
  'Kysely 0.27': (url) => createKyselyClient(requireExtra, url),
};
