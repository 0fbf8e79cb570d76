// Makes the services of `@nestjs-cls/transactional` use the transaction of the handler call that they run in.
import { AsyncLocalStorage } from 'node:async_hooks';
import { RmqStreamError } from '../core/errors.js';
import type { TransactionHost } from '../core/store.js';
import type { TransactionScope } from '../processing/transaction-runner.js';

/** Marks a CLS store that has the call's transaction, or that was copied from one. */
const JOINED = Symbol('joined');

type ClsStore = Record<symbol, unknown>;

/** The public methods of `ClsService` through which every context is created. */
interface ClsService {
  get(): ClsStore;
  runWith<Result>(store: ClsStore, callback: () => Result): Result;
  enterWith(store: ClsStore): void;
}

/** `withTransaction` would open a transaction of its own, and forget it when a handler times out. */
interface HostInternals {
  readonly cls: ClsService;
  setTxInstance(client: unknown): void;
}

interface RunningCall {
  readonly host: HostInternals;
  readonly client: unknown;
  hasSucceeded: boolean;
}

const runningCalls = new AsyncLocalStorage<RunningCall>();
const patchedServices = new WeakSet<ClsService>();

/** Code that a failed call left running keeps the ended transaction, so that its writes fail. */
function joinCurrentStore(cls: ClsService): void {
  const call = runningCalls.getStore();
  const store = cls.get();
  if (call && !call.hasSucceeded && store[JOINED] !== call) {
    store[JOINED] = call;
    call.host.setTxInstance(call.client);
  }
}

/** `ClsInterceptor`, `ClsGuard` and `@UseCls()` start an empty context, in which services would write outside the transaction. */
function joinNewContexts(cls: ClsService): void {
  if (patchedServices.has(cls)) {
    return;
  }
  patchedServices.add(cls);
  const runWith = cls.runWith.bind(cls);
  const enterWith = cls.enterWith.bind(cls);
  cls.runWith = (store, callback) =>
    runWith(store, () => {
      joinCurrentStore(cls);
      return callback();
    });
  cls.enterWith = (store) => {
    enterWith(store);
    joinCurrentStore(cls);
  };
}

/**
 * Returns a scope that gives each handler call an empty CLS context with its transaction.
 * @throws `UNSUPPORTED_DEPENDENCY` if `host` is of a version that works differently.
 */
export function createClsScope(transactionHost: TransactionHost): TransactionScope {
  const host = transactionHost as unknown as HostInternals;
  if (typeof host.setTxInstance !== 'function' || typeof host.cls?.runWith !== 'function') {
    throw new RmqStreamError(
      'UNSUPPORTED_DEPENDENCY',
      'This version of @nestjs-cls/transactional cannot join the transactions of handlers. Use version 3.',
    );
  }
  joinNewContexts(host.cls);
  return async (client, work) => {
    const call: RunningCall = { host, client, hasSucceeded: false };
    await runningCalls.run(call, () => host.cls.runWith({}, work));
    call.hasSucceeded = true;
  };
}
