/* eslint-disable @typescript-eslint/no-explicit-any -- a client's own signatures are wider than these */
import { LONGEST_TIMEOUT } from '../../../core/clock.js';
import type { IsolationLevel } from '../../../core/store.js';
import type { Database, Row, StatementInterceptor } from '../database.js';
import { createUnsupportedClientError } from '../errors.js';
import { DEADLINE } from '../sql.js';

const ISOLATION_LEVEL_NAMES: Readonly<Record<IsolationLevel, string>> = {
  'read committed': 'ReadCommitted',
  'repeatable read': 'RepeatableRead',
  serializable: 'Serializable',
};

interface PrismaSession {
  $queryRawUnsafe(text: string, ...values: any[]): PromiseLike<any>;
}

interface Prisma extends PrismaSession {
  $extends(extension: any): any;
  $transaction(work: (tx: any) => Promise<any>, options: any): Promise<any>;
}

interface Operation {
  readonly args: unknown;
  readonly query: (args: unknown) => PromiseLike<unknown>;
}

/** What the query extension of one transaction does with its operations. */
interface Interception {
  interceptor?: StatementInterceptor;
  /** The text of the store's current statement, which bypasses `interceptor`. */
  directText?: string;
}

/** The options of `fromPrisma`. */
export interface PrismaAdapterOptions {
  /** The `max` of the driver adapter's pool, which Prisma does not expose. Default: unknown. */
  readonly poolSize?: number;
}

function createExtension(interception: Interception): object {
  const $allOperations = async ({ args, query }: Operation): Promise<unknown> => {
    const { interceptor, directText } = interception;
    const isDirect = Array.isArray(args) && args[0] === directText;
    return interceptor && !isDirect ? interceptor(async () => query(args)) : query(args);
  };
  return { query: { $allOperations } };
}

/** The Rust engines report PostgreSQL's errors only as text, so a constraint violation looks like an outage. */
function assertNoRustEngine(prisma: Prisma): void {
  const { _clientVersion: version, _engine: engine } = prisma as {
    _clientVersion?: string;
    _engine?: { name?: string };
  };
  // A test's stub has no engine.
  if (typeof engine?.name === 'string' && engine.name !== 'ClientEngine') {
    throw createUnsupportedClientError(
      `fromPrisma() does not support Prisma ${version} on its Rust engine. ` +
        `Use Prisma 7, or Prisma 6.16 or later with engineType = "client" and @prisma/adapter-pg`,
    );
  }
}

/**
 * The adapter for a `PrismaClient`. A transaction is the client that `$transaction()` passes to its callback.
 * @throws `UNSUPPORTED_DEPENDENCY` for a client on one of Prisma's Rust engines.
 * @example new PostgresStore({ database: fromPrisma(prisma, { poolSize: 10 }) })
 */
export function fromPrisma(
  prisma: Prisma,
  { poolSize }: PrismaAdapterOptions = {},
): Database<PrismaSession> {
  assertNoRustEngine(prisma);
  const interceptions = new WeakMap<PrismaSession, Interception>();
  return {
    poolSize,
    transaction(work, { isolationLevel } = {}) {
      const interception: Interception = {};
      const extended = prisma.$extends(createExtension(interception)) as Prisma;
      const runWork = (tx: PrismaSession): Promise<void> => {
        interceptions.set(tx, interception);
        return work(tx);
      };
      return extended.$transaction(runWork, {
        isolationLevel: isolationLevel && ISOLATION_LEVEL_NAMES[isolationLevel],
        maxWait: DEADLINE,
        timeout: LONGEST_TIMEOUT,
      });
    },
    query: async (tx, text, values) =>
      (await (tx ?? prisma).$queryRawUnsafe(text, ...values)) as Row[],
    // Prisma removes this method from the client of a transaction.
    isOpen: (tx) => (tx as { $disconnect?: unknown }).$disconnect === undefined,
    intercept(tx, interceptor) {
      const interception = interceptions.get(tx)!;
      interception.interceptor = interceptor;
      const $queryRawUnsafe = (text: string, ...values: unknown[]): PromiseLike<unknown> => {
        interception.directText = text;
        return tx.$queryRawUnsafe(text, ...values);
      };
      return { intercepted: tx, direct: { $queryRawUnsafe } };
    },
  };
}
