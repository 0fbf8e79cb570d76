import { onAbort } from './waiting.js';

/** Hands items from any number of writers to one reader, which gets all that are waiting at once. */
export class Mailbox<T> {
  private items: T[] = [];
  private wake: (() => void) | undefined;
  private reading = false;

  /** Reading ends when `closed` aborts. */
  constructor(private readonly closed: AbortSignal) {
    onAbort(closed, () => this.wake?.());
  }

  get length(): number {
    return this.items.length;
  }

  /** Whether the reader has finished with every item. */
  get isIdle(): boolean {
    return !this.reading && this.items.length === 0;
  }

  push(item: T): void {
    this.items.push(item);
    this.wake?.();
    this.wake = undefined;
  }

  take(): T[] {
    const { items } = this;
    this.items = [];
    return items;
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<T[]> {
    while (!this.closed.aborted) {
      this.reading = this.items.length > 0;
      if (this.reading) yield this.take();
      else await new Promise<void>((resolve) => (this.wake = resolve));
    }
  }
}
