import { IANAZone } from 'luxon';
import { z } from 'zod';
import { stringifyBigints } from '../core/json.js';
import { LIMITS } from '../core/limits.js';
import { ISOLATION_LEVELS, type IsolationLevel } from '../core/store.js';
import { brokerName, callback, duration, section, table, wait } from './validate.js';

const unlimited = z.custom<number>((value) => value === Infinity, 'Infinity');
const pattern = z.union([z.string(), table]);

const versioning = {
  version: z.int().min(0).default(0),
  migrate: callback<(old: unknown, fromVersion: number) => unknown>().optional(),
};

const windowSchema = section({
  ...versioning,
  calendar: z.enum(['day', 'week', 'month']).optional(),
  timeZone: z
    .string()
    .refine(
      (name) => IANAZone.isValidZone(name),
      'expected an IANA time zone, such as "Europe/Paris"',
    )
    .optional(),
  idle: duration.optional(),
  size: duration.optional(),
  slide: duration.optional(),
  gap: duration.optional(),
  time: callback<(value: unknown) => unknown>().optional(),
  grace: z.int().min(0).optional(),
  maxAhead: z.int().min(0).default(3_600_000),
  initial: z.unknown(),
  add: callback<(aggregate: unknown, value: unknown) => unknown>(),
  merge: callback<(earlier: unknown, later: unknown) => unknown>().optional(),
  late: z.string().optional(),
});

export const handlerSchema = section({
  source: z.string(),
  sink: z.string().optional(),
  match: z.union([pattern, z.array(pattern).min(1)]).optional(),
  retry: section({
    attempts: z.union([z.int().min(1), unlimited]).default(3),
    delay: wait.default(200),
    maxDelay: wait.default(30_000),
    delayed: z.array(duration.max(LIMITS.delay)).max(100).optional(),
  }).prefault({}),
  timeout: z.union([wait.min(1), unlimited]).default(60_000),
  concurrency: z.int().min(1).max(LIMITS.prefetch).default(1),
  key: callback<(value: unknown) => unknown>().optional(),
  batch: section({
    size: z.int().min(1).max(LIMITS.prefetch),
    maxWait: wait.default(50),
  }).optional(),
  state: section({
    name: brokerName.optional(),
    initial: z.unknown().optional(),
    ttl: duration.optional(),
    ...versioning,
  }).optional(),
  onTimer: z.string().optional(),
  rateLimit: section({ max: z.int().min(1).max(1_000_000), duration: wait.min(1) }).optional(),
  transaction: z
    .union([z.boolean(), section({ isolationLevel: z.enum(ISOLATION_LEVELS).optional() })])
    .default(false),
  window: windowSchema.optional(),
});

export type HandlerConfig = z.output<typeof handlerSchema>;
export type WindowConfig = z.output<typeof windowSchema>;

/** Returns the stated isolation level of the handler's transactions. */
export function getIsolationLevel({ transaction }: HandlerConfig): IsolationLevel | undefined {
  return typeof transaction === 'object' ? transaction.isolationLevel : undefined;
}

export function isStateful({ state, onTimer, window }: HandlerConfig): boolean {
  return state !== undefined || onTimer !== undefined || window !== undefined;
}

/** The patterns of `match`, with objects in the spelling that Nest sends. */
export function patternsOf({ match }: HandlerConfig): string[] | undefined {
  return match === undefined ? undefined : [match].flat().map(patternText);
}

export function patternText(pattern: unknown): string {
  if (typeof pattern === 'string') return pattern;
  const text = stringifyBigints(pattern, (value) =>
    typeof value === 'object' && value !== null && !Array.isArray(value)
      ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => a.localeCompare(b)))
      : value,
  );
  return String(text);
}
