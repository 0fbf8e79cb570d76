import { within } from '../../core/waiting.js';
import type { Parameter, Row } from './database.js';

/** No reply in this time means a dead connection, or a lock that will not be released. */
export const DEADLINE = 60_000;

export type Query = <R = Row>(text: string, ...values: Parameter[]) => Promise<readonly R[]>;

export function inTime<T>(work: Promise<T>): Promise<T> {
  return within(DEADLINE, work, () => new Error(`no answer in ${DEADLINE / 1000} s`));
}

/** Returns `BEGIN`, followed by `setupSql` if that is given. */
export function buildBeginSql(isolationLevel: string | undefined, setupSql?: string): string {
  const beginSql = isolationLevel ? `BEGIN ISOLATION LEVEL ${isolationLevel}` : 'BEGIN';
  return setupSql ? `${beginSql}; ${setupSql}` : beginSql;
}

/** Values as one binary parameter, and the offsets that the SQL function `slice` takes. Clients differ in how they send arrays. */
export function encodeSlices(
  values: readonly (Buffer | string)[],
): [blob: Buffer, offsets: string] {
  const buffers = values.map((value) => (typeof value === 'string' ? Buffer.from(value) : value));
  let offset = 1;
  const ends = buffers.map(({ length }) => (offset += length));
  return [Buffer.concat(buffers), `{${[1, ...ends].join()}}`];
}

/** Returns a subquery with the rows `(key, n)` of the two parameters from `encodeSlices`, which start at `$first`. */
export function selectSlices(schema: string, first: number): string {
  const offsets = `$${first + 1}::text::int[]`;
  return `(SELECT ${schema}.slice($${first}::bytea, offsets, n) AS key, n
    FROM (SELECT ${offsets} AS offsets OFFSET 0) parsed, generate_series(1, cardinality(offsets) - 1) n)`;
}

/** Some clients give a `Uint8Array`. */
export function bytesFrom(value: Uint8Array): Buffer {
  return Buffer.from(value.buffer, value.byteOffset, value.length);
}

export function quoteIdentifier(name: string): string {
  return `"${name.replaceAll('"', '""')}"`;
}

export function quoteLiteral(text: string): string {
  return `E'${text.replaceAll('\\', '\\\\').replaceAll("'", "''")}'`;
}
