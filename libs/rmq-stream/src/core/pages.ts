/** Goes through sorted entries a page at a time. `scan` gives some of those that come after a key. */
export async function* pagesOf<T extends readonly [key: string, value: unknown]>(
  start: string,
  scan: (after: string) => Promise<T[]>,
): AsyncGenerator<T[]> {
  for (let page = await scan(start); page.length > 0; page = await scan(page.at(-1)![0]))
    yield page;
}
