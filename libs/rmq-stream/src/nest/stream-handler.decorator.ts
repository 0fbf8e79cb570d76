/* eslint-disable @typescript-eslint/no-explicit-any -- what a handler leaves unstated is unchecked */
import type { ClosedWindow, StreamContext } from '../core/context.js';
import type {
  BatchOptions,
  BatchOutputs,
  HandlerOptions,
  KeyedOptions,
  Outputs,
  WindowOptions,
} from './handler-options.js';

export const HANDLER_OPTIONS = 'rmq-stream:handler';

/** Compared as a method is, so that a `key` function may name only the fields that it reads. */
type Loosely<Shape extends (...args: any[]) => unknown> = {
  method(...args: Parameters<Shape>): ReturnType<Shape>;
}['method'];

/** A decorator for methods that can be called as `Shape`. */
type Decorator<Shape extends (...args: any[]) => unknown> = <Method extends Loosely<Shape>>(
  target: object,
  name: string | symbol,
  descriptor: TypedPropertyDescriptor<Method>,
) => void;

/**
 * Makes a method of a provider or controller the processing stage of a source. Value and state
 * types follow from the options; state them as `<Value, State, Output>` to check outputs too.
 */
export function StreamHandler(options: HandlerOptions): MethodDecorator;
export function StreamHandler<Value = any, Aggregate = any, Output = unknown>(
  options: WindowOptions<Value, Aggregate>,
): Decorator<
  (window: ClosedWindow<Aggregate>, ctx: StreamContext<never, any, any>) => Outputs<Output>
>;
export function StreamHandler<Value = any, State = any, Output = unknown>(
  options: BatchOptions<Value, State>,
): Decorator<(values: Value[], contexts: StreamContext<State, any, any>[]) => BatchOutputs<Output>>;
export function StreamHandler<Value = any, State = any, Output = unknown>(
  options: KeyedOptions<Value, State>,
): Decorator<
  (value: Value, ctx: StreamContext<State, any, any>, ...rest: any[]) => Outputs<Output>
>;
export function StreamHandler(options: object): MethodDecorator {
  // On the prototype, so that it survives other decorators that replace the method.
  return (target, name) => {
    const earlier = (Reflect.getOwnMetadata(HANDLER_OPTIONS, target, name) ?? []) as object[];
    Reflect.defineMetadata(HANDLER_OPTIONS, [...earlier, options], target, name);
  };
}
