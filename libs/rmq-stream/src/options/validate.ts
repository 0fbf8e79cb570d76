import { inspect } from 'node:util';
import { z } from 'zod';
import { LONGEST_TIMEOUT } from '../core/clock.js';
import { RmqStreamError } from '../core/errors.js';
import { isShortString } from '../core/properties.js';
import { clip, listNames, printable } from '../core/text.js';

/** An object that refuses unknown names, and lists the known ones when it does. */
export function section<Shape extends z.ZodRawShape>(
  shape: Shape,
): z.ZodObject<Shape, z.core.$strict> {
  return z.strictObject(shape, {
    error: (issue) =>
      issue.code === 'unrecognized_keys'
        ? `unknown option. Known: ${listNames(Object.keys(shape))}`
        : undefined,
  });
}

export function callback<Fn>(): z.ZodCustom<Fn, Fn> {
  return z.custom<Fn>((value) => typeof value === 'function', 'expected a function');
}

export const shortString = z.string().refine(isShortString, 'expected at most 255 bytes');
export const brokerName = shortString.min(1);
export const duration = z.int().min(1);
export const wait = z.int().min(0).max(LONGEST_TIMEOUT);
export const table = z.record(z.string(), z.unknown());

export function invalidOptions(problems: readonly string[]): RmqStreamError {
  const lines = problems.map((problem) => `\n  - ${printable(problem)}`).join('');
  return new RmqStreamError('INVALID_OPTIONS', `Invalid RmqStreamModule options:${lines}`);
}

export function validate<Schema extends z.ZodType>(
  schema: Schema,
  input: unknown,
  root: string,
): z.output<Schema> {
  const result = schema.safeParse(input);
  if (result.success) return result.data;
  throw invalidOptions(
    result.error.issues
      .flatMap((issue) => flatten(issue, []))
      .map((found) => explain(found, input, root)),
  );
}

interface Problem {
  readonly path: readonly PropertyKey[];
  readonly message: string;
}

function flatten(issue: z.core.$ZodIssue, parent: readonly PropertyKey[]): Problem[] {
  const path = [...parent, ...issue.path];
  if (issue.code === 'unrecognized_keys') {
    return issue.keys.map((key) => ({ path: [...path, key], message: issue.message }));
  }
  if (issue.code !== 'invalid_union') return [{ path, message: issue.message }];
  // Of the forms that an option can take, report on the one whose type the value has.
  const meant = issue.errors.find((form) =>
    form.every(
      ({ code, path: inner }) =>
        inner.length > 0 || !['invalid_type', 'invalid_value', 'custom'].includes(code),
    ),
  );
  if (meant) return meant.flatMap((inner) => flatten(inner, path));
  const forms = issue.errors.map((form) =>
    form[0]?.message.replace(/^.*?expected |, received.*/g, ''),
  );
  return [{ path, message: `expected ${[...new Set(forms)].join(', or ')}` }];
}

function explain({ path, message }: Problem, input: unknown, root: string): string {
  const value = path.reduce((at, key) => (Object(at) as Record<PropertyKey, unknown>)[key], input);
  // Any text near a connection or a store may hold a password, under a misspelt name too.
  const mayBeSecret =
    typeof value === 'string'
      ? /:\/\/|@/.test(value) ||
        path.some((key) => /^conn|^ur[il]|pass|^store|^remoteAdmin|secret/i.test(String(key)))
      : typeof value === 'object' || path.some((key) => /pass|pwd|secret/i.test(String(key)));
  const shown = mayBeSecret && value !== null ? '' : ` = ${clip(inspect(value), 80)}`;
  const name = [root, ...path.map(String)].filter(Boolean).join('.');
  return `${name || 'options'}${shown}: ${message.replace(/^Invalid (input|option): /, '')}`;
}
