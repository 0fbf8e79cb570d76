import { isPromise } from 'node:util/types';
import type { StatementInterceptor } from './database.js';
import { createTransactionEndedError } from './errors.js';

/** Tracks a handler's calls of its database client, and refuses those that come after `close`. */
export class CallGuard {
  private isClosed = false;
  private readonly pendingCalls = new Set<Promise<unknown>>();

  /** `assertUsable` runs before each call. `onError` gets each rejection, which the handler may ignore. */
  constructor(
    private readonly assertUsable: () => void,
    private readonly onError: (error: unknown) => void,
  ) {}

  /** It also handles a rejection, so that a call which is not awaited cannot end the process. */
  readonly intercept: StatementInterceptor = (execute) => {
    if (this.isClosed) {
      throw createTransactionEndedError();
    }
    this.assertUsable();
    const result = execute();
    if (isPromise(result)) {
      const settled: Promise<unknown> = result
        .catch(this.onError)
        .then(() => this.pendingCalls.delete(settled));
      this.pendingCalls.add(settled);
    }
    return result;
  };

  /** Returns a promise if calls are still pending. It resolves when they have settled. */
  close(): Promise<unknown> | undefined {
    this.isClosed = true;
    return this.pendingCalls.size > 0 ? Promise.all(this.pendingCalls) : undefined;
  }

  /** Returns a view of `client` whose method calls pass `intercept`. */
  wrapMethods(client: object): object {
    const methodHandler: ProxyHandler<(...args: unknown[]) => unknown> = {
      apply: (method, _receiver, args: unknown[]) =>
        this.intercept(() => method.apply(client, args)),
    };
    // The target is not `client`, whose read-only properties a proxy would have to return unchanged.
    return new Proxy(Object.create(Object.getPrototypeOf(client) as object) as object, {
      has: (_target, name) => name in client,
      get(_target, name): unknown {
        const value: unknown = Reflect.get(client, name);
        const isMethod = typeof value === 'function' && name !== 'constructor';
        return isMethod ? new Proxy(value as () => unknown, methodHandler) : value;
      },
    });
  }
}
