import type { Clock } from './clock.js';

/** A difference between the two kinds of time that counts as a jump. */
const JUMP = 1000;
/** How long a jump must last before it is believed. */
const DOUBT = 5000;

/**
 * Follows the clock, but not through a short jump, which would fire timers and drop state for good.
 * It has to be asked every second or so, to tell a jump that lasts from two that do not.
 */
export function steadied(clock: Clock): Clock {
  let offset = clock.now() - clock.elapsed();
  let doubt: { since: number; offset: number } | undefined;
  return {
    now() {
      const [wall, elapsed] = [clock.now(), clock.elapsed()];
      const seen = wall - elapsed;
      if (Math.abs(seen - offset) >= JUMP) {
        if (!doubt || Math.abs(seen - doubt.offset) >= JUMP)
          doubt = { since: elapsed, offset: seen };
        if (elapsed - doubt.since < DOUBT) return Math.floor(elapsed + offset);
      }
      [offset, doubt] = [seen, undefined];
      return wall;
    },
    elapsed: () => clock.elapsed(),
    after: (ms, callback) => clock.after(ms, callback),
    delay: (ms, callback) => clock.delay(ms, callback),
    every: (ms, callback) => clock.every(ms, callback),
  };
}
