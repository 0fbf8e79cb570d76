// What a handler's return value stands for.
import { isGeneratorObject, isNativeError } from 'node:util/types';
import { isObservable, type Observable, tap } from 'rxjs';
import { RmqStreamError } from '../core/errors.js';
import type { Context } from './context.js';
import { classify } from './failure.js';

/** Gives each value that a result stands for. Returns a promise only if the result is not there yet. */
function unfold(
  result: unknown,
  context: Context,
  take: (value: unknown) => void,
): Promise<void> | undefined {
  if (typeof result === 'object' && result !== null) {
    if (typeof (result as PromiseLike<unknown>).then === 'function') {
      return Promise.resolve(result).then((value) => unfold(value, context, take));
    }
    if (isObservable(result)) return observe(result, context, take);
    if (isGeneratorObject(result)) {
      if (Symbol.asyncIterator in result)
        return iterate(result as unknown as AsyncGenerator, context, take);
      for (const value of result) take(value);
      return undefined;
    }
  }
  take(result);
  return undefined;
}

async function iterate(
  values: AsyncGenerator,
  context: Context,
  take: (value: unknown) => void,
): Promise<void> {
  for await (const value of values) {
    if (context.phase !== 'open') return;
    take(value);
  }
}

function observe(
  values: Observable<unknown>,
  context: Context,
  take: (value: unknown) => void,
): Promise<void> {
  return new Promise((complete, error) => {
    const subscription = values.pipe(tap(take)).subscribe({ complete, error });
    if (!subscription.closed) context.whenAbandoned = () => subscription.unsubscribe();
  });
}

function emit(context: Context, sink: string | undefined, value: unknown): void {
  if (sink !== undefined && value !== undefined && value !== null) context.emit(sink, value);
}

/** Emits one output for a value, and one for each value of a generator or an Observable. */
export function emitResult(
  result: unknown,
  context: Context,
  sink: string | undefined,
): Promise<void> | undefined {
  return unfold(result, context, (value) => emit(context, sink, value));
}

/** A batch returns nothing, or one entry for each item: an output, nothing, or the item's own error. */
export function emitBatchResult(
  result: unknown,
  contexts: Context[],
  sink: string | undefined,
): Promise<void> | undefined {
  return unfold(result, contexts[0]!, (entries) => {
    if (entries === undefined || entries === null) return;
    if (!Array.isArray(entries) || entries.length !== contexts.length) {
      if (sink === undefined && !(Array.isArray(entries) && entries.some(isNativeError))) return;
      throw new RmqStreamError(
        'INVALID_USE',
        `A batch handler returns nothing, or an array with one entry for each of its ${contexts.length} items.`,
      );
    }
    contexts.forEach((context, index) => {
      try {
        const entry: unknown = entries[index];
        if (isNativeError(entry) || entry instanceof Error) throw entry;
        emit(context, sink, entry);
      } catch (error) {
        context.failure = classify(error);
      }
    });
  });
}
