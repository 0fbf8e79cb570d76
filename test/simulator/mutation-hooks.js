// A module loader hook that takes one protection out of the built library, in memory.
let edits = [];

export function initialize(data) {
  edits = data.edits;
}

export async function load(url, context, nextLoad) {
  const result = await nextLoad(url, context);
  const ownEdits = edits.filter(({ file }) => url.endsWith(`/${file}`));
  if (ownEdits.length === 0) {
    return result;
  }
  let source = String(result.source);
  for (const { file, search, replacement } of ownEdits) {
    if (source.split(search).length !== 2) {
      throw new Error(`${file} does not contain "${search}" exactly once. Update mutations.js`);
    }
    source = source.replace(search, () => replacement);
  }
  return { ...result, source };
}
