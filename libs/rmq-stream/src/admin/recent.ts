/** A result is reused for this many milliseconds, or for longer if it was slow to get. */
const FRESH = { least: 1000, most: 15_000, factor: 5 };

/** Shares recent results, so that looking often costs the app and the broker no more than looking seldom. */
export class Recent<T> {
  private readonly known = new Map<string, Promise<T>>();

  get(key: string, find: () => Promise<T>): Promise<T> {
    if (this.known.has(key)) return this.known.get(key)!;
    const startedAt = performance.now();
    const result = find();
    const expire = (): void => {
      const ms = Math.min(
        Math.max(FRESH.factor * (performance.now() - startedAt), FRESH.least),
        FRESH.most,
      );
      setTimeout(() => this.known.delete(key), ms).unref();
    };
    result.then(expire, expire);
    this.known.set(key, result);
    return result;
  }
}
