// Node's own classes are transferable event targets, which are slow to create and to abort.

const DEFAULT_REASON = new DOMException('This operation was aborted', 'AbortError');

/** The part of `AbortSignal` that the library uses. */
export class FastAbortSignal {
  aborted = false;
  reason = undefined;
  #listeners = new Set();

  get listenerCount() {
    return this.#listeners.size;
  }

  addEventListener(_type, listener) {
    this.#listeners.add(listener);
  }

  removeEventListener(_type, listener) {
    this.#listeners.delete(listener);
  }

  /** `events.setMaxListeners` accepts any object that has this method. */
  setMaxListeners() {}

  throwIfAborted() {
    if (this.aborted) {
      throw this.reason;
    }
  }

  dispatchAbort(reason) {
    this.aborted = true;
    this.reason = reason;
    for (const listener of this.#listeners) {
      listener();
    }
    this.#listeners.clear();
  }
}

export class FastAbortController {
  signal = new FastAbortSignal();

  abort(reason = DEFAULT_REASON) {
    if (!this.signal.aborted) {
      this.signal.dispatchAbort(reason);
    }
  }
}
