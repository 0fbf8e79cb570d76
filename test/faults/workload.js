// What the fault suite sends, and what an undisturbed run would make of it.
const KEYS = 50;
const BAD_EVERY = 997;
const REPEAT_EVERY = 50;
export const WINDOW = 60_000;
export const GRACE = 600_000;
/** Event time moves this far with each message, so that windows close all along the way. */
const STEP = 97;

export function valueOf(n, job, noneBad = false) {
  const bad =
    !noneBad && !['windows', 'timers', 'join'].includes(job) && n % BAD_EVERY === BAD_EVERY - 1;
  return { n, key: `key-${(n * 7) % KEYS}`, at: n * STEP, bad: bad || undefined };
}

/** The numbers from `from` up to `to`, with a producer's repeats. One that fails would run again, so it has none. */
export function* numbersOf(from, to, repeats, poison) {
  for (let n = from; n < to; n++) {
    yield n;
    if (repeats && n % REPEAT_EVERY === 0 && n !== poison && !valueOf(n).bad) yield n;
  }
}

export function expectationsOf(count, job, poisons = [], noneBad = false) {
  const outputs = new Map();
  const letters = new Map();
  const totals = new Map();
  for (let n = 0; n < count; n++) {
    const { key, at, bad } = valueOf(n, job, noneBad);
    if (bad || poisons.includes(n)) letters.set(n, {});
    else if (job === 'windows') {
      const name = `${key}@${at - (at % WINDOW)}`;
      outputs.set(name, { sum: (outputs.get(name)?.sum ?? 0) + n });
    } else {
      totals.set(key, (totals.get(key) ?? 0) + n);
      outputs.set(n, /totals/i.test(job) ? { total: totals.get(key) } : {});
    }
  }
  const nameOf = job === 'windows' ? ({ key, start }) => `${key}@${start}` : ({ n }) => n;
  return { outputs, letters, nameOf };
}
