import { AsyncLocalStorage } from 'node:async_hooks';
import { constants, createContext } from 'node:vm';
import { TestEnvironment } from 'jest-environment-node';

const SHARED = ['ArrayBuffer', 'Uint8Array'];

/** The instances of `AsyncLocalStorage` that the current spec file has enabled. */
const enabledStorages = new Set();
const { run } = AsyncLocalStorage.prototype;
AsyncLocalStorage.prototype.run = function (...args) {
  enabledStorages.add(this);
  return run.apply(this, args);
};

/**
 * Jest's Node environment, with an ordinary global object. Jest's own is a proxy,
 * which makes each use of `Object` or `Buffer` so slow that an app runs at a fraction of its speed.
 */
export default class PlainEnvironment extends TestEnvironment {
  constructor(...args) {
    super(...args);
    const plain = createContext(constants.DONT_CONTEXTIFY);
    for (const key of Reflect.ownKeys(this.global))
      if (!(key in plain) || SHARED.includes(key)) plain[key] = this.global[key];
    for (const name of ['dispose', 'asyncDispose']) plain.Symbol[name] ??= Symbol[name];
    this.global = this.context = plain.global = plain;
  }

  /**
   * Jest enables a new `AsyncLocalStorage` for each spec file, and Node 20 copies each enabled one to
   * every new promise. With twenty of them in a worker, a promise takes five times as long.
   */
  async teardown() {
    await super.teardown();
    for (const storage of enabledStorages) {
      storage.disable();
    }
    enabledStorages.clear();
  }

  /** Sets the global `hasTestFailed`, so that an `afterEach` hook can report diagnostics. A timeout is a failure too. */
  handleTestEvent({ name }) {
    if (name === 'test_start' || name === 'test_fn_failure') {
      this.global.hasTestFailed = name === 'test_fn_failure';
    }
  }
}
