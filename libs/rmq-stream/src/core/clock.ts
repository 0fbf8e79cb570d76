export type Cancel = () => void;

/** The time that users can observe: timers, windows, timeouts, retries and retention. */
export interface Clock {
  now(): number;
  /** Milliseconds since some fixed moment. Setting the clock does not change it. */
  elapsed(): number;
  /** A deadline, which matters when it passes. */
  after(ms: number, callback: () => void): Cancel;
  /** A wait that only spaces work out, such as a backoff. */
  delay(ms: number, callback: () => void): Cancel;
  /** Calls back with the running time since the last call. */
  every(ms: number, callback: (elapsed: number) => void): Cancel;
}

export const LONGEST_TIMEOUT = 2 ** 31 - 1;

function after(ms: number, callback: () => void): Cancel {
  const timer = setTimeout(callback, Math.min(ms, LONGEST_TIMEOUT));
  return () => clearTimeout(timer);
}

export const systemClock: Clock = {
  now: () => Date.now(),
  elapsed: () => performance.now(),
  after,
  delay: after,
  every(ms, callback) {
    let last = performance.now();
    const timer = setInterval(() => {
      const now = performance.now();
      // A frozen or suspended process was not running, however long the gap.
      callback(Math.min(now - last, 2 * ms));
      last = now;
    }, ms);
    return () => clearInterval(timer);
  },
};
