/** What a list keeps on each of its items. An item is in one list at most. */
export interface Linked<T> {
  before?: T;
  after?: T;
}

/**
 * A set in arrival order, for items that come and go with each message. V8 links the tables that a
 * `Set` has outgrown, which keeps all that passed through them alive until a full collection.
 */
export class LinkedList<T extends Linked<T>> {
  size = 0;
  first: T | undefined = undefined;
  private last: T | undefined = undefined;

  add(item: T): void {
    item.before = this.last;
    item.after = undefined;
    if (this.last) this.last.after = item;
    else this.first = item;
    this.last = item;
    this.size++;
  }

  has(item: T): boolean {
    return item.before !== undefined || item === this.first;
  }

  delete(item: T): boolean {
    if (!this.has(item)) return false;
    const { before, after } = item;
    if (before) before.after = after;
    else this.first = after;
    if (after) after.before = before;
    else this.last = before;
    item.before = item.after = undefined;
    this.size--;
    return true;
  }

  toArray(): T[] {
    const items: T[] = [];
    for (let item = this.first; item; item = item.after) items.push(item);
    return items;
  }
}
