import { setMaxListeners } from 'node:events';
import { type Cancel, type Clock, systemClock } from './clock.js';
import { RmqStreamError } from './errors.js';

export type MaybePromise<T> = T | Promise<T>;

export function ignore(): undefined {
  return undefined;
}

/** Calls back once, at once if the signal has already aborted. */
export function onAbort(signal: AbortSignal, callback: () => void): Cancel {
  if (signal.aborted) {
    callback();
    return ignore;
  }
  // Any number of waits may share one signal.
  setMaxListeners(0, signal);
  signal.addEventListener('abort', callback, { once: true });
  return () => signal.removeEventListener('abort', callback);
}

/** A controller that also aborts with its parents, and lets go of them once it has. */
export function childOf(...parents: AbortSignal[]): AbortController {
  const child = new AbortController();
  const links = parents.map((parent) => onAbort(parent, () => child.abort(parent.reason)));
  onAbort(child.signal, () => links.forEach((unlink) => unlink()));
  return child;
}

/** Settles as the promise does, or rejects with the signal's reason if that comes first. */
export function abortable<T>(promise: Promise<T>, signal: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    const unlink = onAbort(signal, () => reject(signal.reason as Error));
    void promise.then(resolve, reject).finally(unlink);
  });
}

/** Resolves after `ms`, or as soon as the signal aborts. */
export function sleep(ms: number, signal: AbortSignal, clock: Clock = systemClock): Promise<void> {
  return new Promise((resolve) => {
    const cancel = clock.delay(ms, () => {
      unlink();
      resolve();
    });
    const unlink = onAbort(signal, () => {
      cancel();
      resolve();
    });
  });
}

/** Rejects with `late()` unless the promise settles in time. */
export function within<T>(ms: number, promise: Promise<T>, late: () => Error): Promise<T> {
  return new Promise((resolve, reject) => {
    const cancel = systemClock.after(ms, () => reject(late()));
    void promise.then(resolve, reject).finally(cancel);
  });
}

/** Waits for the promise, for a while. Gives nothing if it fails or is late. */
export function atMost<T>(ms: number, promise: Promise<T>): Promise<T | undefined> {
  return within(ms, promise, stopped).catch(ignore);
}

export function stopped(): RmqStreamError {
  return new RmqStreamError('STOPPED', 'The stream has stopped.');
}

/** The wait after the nth failure in a row: doubling, capped, and jittered down by up to half. */
export function backoff(failures: number, first: number, longest: number): number {
  return Math.min(first * 2 ** Math.min(failures - 1, 40), longest) * (1 - Math.random() / 2);
}

export function whenAborted(signal: AbortSignal): Promise<void> {
  return new Promise((resolve) => onAbort(signal, resolve));
}

/** Gives a function that runs work in the order of the calls, at most `count` at once. */
export function limiter(count: number): <T>(work: () => Promise<T>) => Promise<T> {
  const waiting: (() => void)[] = [];
  let free = count;
  return async (work) => {
    if (free-- <= 0) await new Promise<void>((resolve) => waiting.push(resolve));
    try {
      return await work();
    } finally {
      free++;
      waiting.shift()?.();
    }
  };
}
