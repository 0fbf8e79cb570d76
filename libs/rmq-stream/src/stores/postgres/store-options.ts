import { z } from 'zod';
import { section } from '../../options/validate.js';
import { isPgPool, type PgPool } from './adapters/pg.js';
import type { Database } from './database.js';

export const DEFAULT_SCHEMA = 'rmq_stream';

export const optionsSchema = section({
  connectionString: z.string().min(1).optional(),
  /** The app's own client, as `fromTypeOrm(dataSource)` or another adapter gives it. It is left open. */
  database: z
    // eslint-disable-next-line @typescript-eslint/no-explicit-any -- each client has its own type of transaction
    .custom<Database<any>>(isAdapter, 'expected an adapter, such as fromTypeOrm(dataSource)')
    .optional(),
  /** The same as `database: fromPg(pool)`. */
  pool: z.custom<PgPool>(isPgPool, 'expected a pg.Pool').optional(),
  /** Apps on different brokers or vhosts need different schemas. */
  schema: z.string().min(1).max(63).default(DEFAULT_SCHEMA),
  /** Whether to create and upgrade the tables at start. */
  migrate: z.boolean().default(true),
  /** Milliseconds of silence after which another replica takes this one's work over. */
  lease: z.int().min(1000).max(600_000).default(5000),
}).refine(
  (it) => [it.connectionString, it.pool, it.database].filter(Boolean).length === 1,
  'expected exactly one of "connectionString", "pool" and "database". Is an environment variable unset?',
);

/** A TypeORM `DataSource` has both methods too. */
function isAdapter(it: unknown): boolean {
  const { query, transaction, manager } = Object(it) as Record<string, unknown>;
  return typeof query === 'function' && typeof transaction === 'function' && manager === undefined;
}

export type PostgresStoreOptions = z.input<typeof optionsSchema>;
