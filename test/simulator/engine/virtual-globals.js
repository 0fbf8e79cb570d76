// Replaces every source of time and randomness that the library can reach.
import { AsyncLocalStorage } from 'node:async_hooks';
import crypto from 'node:crypto';
import { syncBuiltinESMExports } from 'node:module';
import timerPromises from 'node:timers/promises';
import { FastAbortController } from './abort-controller.js';

/** The wall clock at virtual time 0. */
export const EPOCH_MS = Date.UTC(2031, 2, 12, 12);
/** A loop of immediates must let time pass, as it does in Node. */
const IMMEDIATE_DELAY_MS = 0.01;

class VirtualTimer {
  #loop;
  #callback;
  #owner;
  #event;

  constructor(loop, callback, delayMs, isInterval) {
    this.#loop = loop;
    this.#callback = callback;
    this.#owner = loop.currentProcess;
    this.delayMs = delayMs;
    this.isInterval = isInterval;
    this.refresh();
  }

  refresh() {
    this.#loop.cancel(this.#event);
    this.#owner?.timers.add(this);
    this.#event = this.#loop.schedule(this.delayMs, () => this.#fire(), this.#owner);
    return this;
  }

  clear() {
    this.#loop.cancel(this.#event);
    this.#owner?.timers.delete(this);
  }

  unref() {
    return this;
  }

  #fire() {
    if (this.isInterval) {
      this.refresh();
    } else {
      this.#owner?.timers.delete(this);
    }
    this.#callback();
  }
}

function formatUuid(bytes) {
  const hex = bytes.toString('hex');
  return `${hex.slice(0, 8)}-${hex.slice(8, 12)}-4${hex.slice(13, 16)}-8${hex.slice(17, 20)}-${hex.slice(20)}`;
}

/**
 * Makes timers, clocks and random numbers follow `loop` and `random`, until the returned function is
 * called. `AsyncLocalStorage` slows every promise, so it stores nothing unless `tracksAsyncContext` is true.
 */
export function installVirtualGlobals({ loop, random, tracksAsyncContext }) {
  const createTimer = (callback, delayMs, isInterval) =>
    new VirtualTimer(loop, callback, Math.max(1, Math.trunc(delayMs) || 1), isInterval);
  const clearTimer = (timer) => timer?.clear();
  const realRun = AsyncLocalStorage.prototype.run;
  const usedStorages = new Set();
  function runInContext(store, work) {
    usedStorages.add(this);
    return tracksAsyncContext ? realRun.call(this, store, work) : work();
  }

  const replacements = [
    [globalThis, 'setTimeout', (callback, delayMs) => createTimer(callback, delayMs, false)],
    [globalThis, 'setInterval', (callback, delayMs) => createTimer(callback, delayMs, true)],
    [
      globalThis,
      'setImmediate',
      (callback, value) => new VirtualTimer(loop, () => callback(value), IMMEDIATE_DELAY_MS, false),
    ],
    [globalThis, 'clearTimeout', clearTimer],
    [globalThis, 'clearInterval', clearTimer],
    [globalThis, 'clearImmediate', clearTimer],
    [
      timerPromises,
      'setTimeout',
      (delayMs) => new Promise((resolve) => createTimer(resolve, delayMs, false)),
    ],
    [globalThis, 'AbortController', FastAbortController],
    [performance, 'now', () => loop.nowMs],
    [
      Date,
      'now',
      () => Math.floor(EPOCH_MS + loop.nowMs + (loop.currentProcess?.clockOffsetMs ?? 0)),
    ],
    [Math, 'random', () => random.nextFloat()],
    [crypto, 'randomBytes', (count) => random.nextBytes(count)],
    [crypto, 'randomUUID', () => formatUuid(random.nextBytes(16))],
    [AsyncLocalStorage.prototype, 'run', runInContext],
  ];
  const originals = replacements.map(([target, name]) => [target, name, target[name]]);
  assignProperties(replacements);
  return () => {
    assignProperties(originals);
    usedStorages.forEach((storage) => storage.disable());
  };
}

function assignProperties(assignments) {
  for (const [target, name, value] of assignments) {
    target[name] = value;
  }
  syncBuiltinESMExports();
}
