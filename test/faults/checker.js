/**
 * Compares what was sent with what came out. `expected` maps each result's name to the fields that
 * it must have; `nameOf` gives the name of an output's value.
 */
export function check(expected, outputs, nameOf) {
  const first = new Map();
  const verdict = {
    lost: 0,
    repeated: 0,
    changedRepeats: 0,
    wrong: 0,
    outOfOrder: 0,
    keysOutOfOrder: 0,
  };
  const latestOf = new Map();
  const places = new Map([...expected.keys()].map((name, place) => [name, place]));
  let latest = -1;
  for (const { id, text } of outputs) {
    const value = JSON.parse(text);
    const name = nameOf(value);
    const earlier = first.get(name);
    if (earlier) {
      verdict.repeated++;
      if (earlier.id !== id || earlier.text !== text) verdict.changedRepeats++;
      continue;
    }
    first.set(name, { id, text });
    const fields = expected.get(name);
    if (!fields || Object.entries(fields).some(([field, wanted]) => value[field] !== wanted))
      verdict.wrong++;
    if (places.get(name) < latest) verdict.outOfOrder++;
    if (places.get(name) < latestOf.get(value.key)) verdict.keysOutOfOrder++;
    else latestOf.set(value.key, places.get(name));
    latest = Math.max(latest, places.get(name) ?? -1);
  }
  for (const name of expected.keys()) if (!first.has(name)) verdict.lost++;
  return verdict;
}
