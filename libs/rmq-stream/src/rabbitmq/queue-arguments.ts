// AMQP 0-9-1 cannot read a queue's arguments. The broker's reply to a declaration that differs names one of them.
import { hasCode } from '../core/errors.js';

/** The fields of a declaration that the broker compares with an existing queue. */
export interface QueueDeclaration {
  durable: boolean;
  autoDelete: boolean;
  readonly arguments: Record<string, unknown>;
}

/** The field in which a declaration differs from the existing queue or exchange. */
export interface Mismatch {
  readonly key: string;
  /** `undefined` if the field is not set, or if the broker truncated its reply, as it does at 255 bytes. */
  readonly currentValue: string | number | boolean | undefined;
}

const MISMATCH_KEY = /inequivalent arg '([^']+)'/;
const CURRENT_VALUE = / but current is (?:'(.*)'|the value '(.*)' of type '(\w+)')$/s;

/**
 * The values to declare, in order, for arguments that have few. A long queue name truncates the
 * reply before its value, so these are found by trial.
 */
const ENUMERATED_VALUES: Readonly<Partial<Record<string, readonly unknown[]>>> = {
  // `quorum` comes first. Without a type, a declaration passes for the vhost's default type. With
  // relaxed checks on redeclaration, `classic` passes for a quorum queue.
  'x-queue-type': ['quorum', 'classic', 'stream'],
  'x-single-active-consumer': [true, false],
  'x-overflow': ['reject-publish', 'drop-head', 'reject-publish-dlx'],
  'x-dead-letter-strategy': ['at-least-once', 'at-most-once'],
};

/** Returns `undefined` unless `error` is the broker's reply to a declaration that differs. */
export function parseMismatch(error: unknown): Mismatch | undefined {
  if (!hasCode(error, 'TOPOLOGY_CONFLICT')) {
    return undefined;
  }
  const key = MISMATCH_KEY.exec(error.message)?.[1];
  if (key === undefined) {
    return undefined;
  }
  const [, plainText, typedText, wireType] = CURRENT_VALUE.exec(error.message) ?? [];
  if (typedText === undefined || wireType === 'longstr') {
    return { key, currentValue: typedText ?? plainText };
  }
  return { key, currentValue: wireType === 'bool' ? typedText === 'true' : Number(typedText) };
}

/**
 * Corrects a declaration of an existing queue until the broker accepts it, and returns its arguments.
 * If the broker denies access or truncates a value, the result has only the arguments that were
 * found before that, and `x-queue-type` only if the broker has rejected another type.
 */
export async function probeQueueArguments(
  declare: (declaration: QueueDeclaration) => Promise<unknown>,
): Promise<Record<string, unknown>> {
  const args: Record<string, unknown> = { 'x-queue-type': 'quorum' };
  const declaration: QueueDeclaration = { durable: true, autoDelete: false, arguments: args };
  for (;;) {
    try {
      await declare(declaration);
      return args;
    } catch (error) {
      if (!hasCode(error, 'TOPOLOGY_CONFLICT', 'ACCESS_REFUSED')) {
        throw error;
      }
      const mismatch = parseMismatch(error);
      if (!mismatch || !correctDeclaration(declaration, mismatch)) {
        break;
      }
    }
  }
  if (args['x-queue-type'] === 'quorum') {
    delete args['x-queue-type'];
  }
  return args;
}

/** Returns false if no other value is left to try for `key`. */
function correctDeclaration(
  declaration: QueueDeclaration,
  { key, currentValue }: Mismatch,
): boolean {
  if (key === 'durable' && declaration.durable) {
    declaration.durable = false;
    return true;
  }
  if (key === 'auto_delete' && !declaration.autoDelete) {
    declaration.autoDelete = true;
    return true;
  }
  const args = declaration.arguments;
  const candidates = ENUMERATED_VALUES[key] ?? [currentValue];
  const nextValue = candidates[candidates.indexOf(args[key]) + 1];
  if (!key.startsWith('x-') || nextValue === undefined) {
    delete args[key];
    return false;
  }
  args[key] = nextValue;
  return true;
}
