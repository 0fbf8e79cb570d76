import { setTimeout as sleep } from 'node:timers/promises';

/** A description may query a broker, which may be what the test is waiting for. */
const DESCRIPTION_TIMEOUT_MS = 2000;

const pendingWaits = new Set();

/** Returns the result of `promise`. Until then, `describePendingWaits` lists `description`, a string or a function that returns one. */
export async function trackWait(description, promise) {
  const wait = { description, startedAt: Date.now() };
  pendingWaits.add(wait);
  try {
    return await promise;
  } finally {
    pendingWaits.delete(wait);
  }
}

/** Returns one line for each unfinished `until` or `trackWait` call of this test file, oldest first. */
export function describePendingWaits() {
  const lines = [...pendingWaits].map(async ({ description, startedAt }) => {
    const elapsedMs = Date.now() - startedAt;
    const text = await Promise.race([
      resolveDescription(description).catch(String),
      sleep(DESCRIPTION_TIMEOUT_MS, String(description), { ref: false }),
    ]);
    return `Waiting for ${elapsedMs} ms for ${text.split('\n')[0]}`;
  });
  return Promise.all(lines);
}

async function resolveDescription(description) {
  return typeof description === 'function' ? description() : description;
}

/** Polls until `probe` gives something truthy without throwing, and returns that. */
export function until(probe, what = String(probe), timeout = 90_000) {
  return trackWait(what, pollUntil(probe, what, timeout));
}

async function pollUntil(probe, what, timeout) {
  const deadline = Date.now() + timeout;
  for (let last, pause = 2; ; pause = Math.min(pause * 1.5, 50)) {
    try {
      const value = await probe();
      if (value) return value;
    } catch (error) {
      last = error;
    }
    if (Date.now() > deadline) {
      const text = await resolveDescription(what);
      throw new Error(`Timed out waiting for ${text}${last ? `: ${last.message}` : ''}`);
    }
    await sleep(pause);
  }
}

/** Random numbers in [0, 1) that a seed repeats. */
export function seeded(seed) {
  let state = seed % 2147483647 || 1;
  const next = () => (state = (state * 48271) % 2147483647) / 2147483647;
  next();
  return next;
}
