import timers from 'node:timers';

const realSetImmediate = timers.setImmediate;
/** Node settles all promises between two immediates, so a batch of them runs that many events in one turn. */
const EVENTS_PER_TURN = 128;

/** Runs events in the order of their virtual time. Each event belongs to a `VirtualProcess`, or to none. */
export class EventLoop {
  nowMs = 0;
  eventCount = 0;
  /** The owner of the running event, and so of every promise callback until the next event. */
  currentProcess = undefined;
  /** Sorted so that the next event is the last element. */
  #events = [];
  #nextSequence = 0;

  /** `onError` gets what an event's callback throws. */
  constructor(onError) {
    this.onError = onError;
  }

  /** Calls `callback` after `delayMs`, unless `owner` has exited. A frozen `owner` runs it when it resumes. */
  schedule(delayMs, callback, owner = undefined) {
    const event = { timeMs: this.nowMs + delayMs, sequence: this.#nextSequence++, callback, owner };
    this.#events.splice(this.#findIndex(event), 0, event);
    return event;
  }

  /** Does nothing if `event` is `undefined` or has run. */
  cancel(event) {
    if (!event?.callback) {
      return;
    }
    event.callback = undefined;
    const index = this.#findIndex(event);
    if (this.#events[index] === event) {
      this.#events.splice(index, 1);
    }
  }

  sleep(delayMs, owner = undefined) {
    return new Promise((resolve) => this.schedule(delayMs, resolve, owner));
  }

  /** Runs events as fast as possible. Resolves when `isFinished` returns true or no event is left. */
  runUntil(isFinished) {
    return new Promise((resolve) => {
      const hasEnded = () => isFinished() || this.#events.length === 0;
      const step = () => {
        if (!hasEnded()) {
          this.#runNextEvent();
        }
      };
      const startTurn = () => {
        if (hasEnded()) {
          resolve();
          return;
        }
        for (let count = 0; count < EVENTS_PER_TURN; count++) {
          realSetImmediate(step);
        }
        realSetImmediate(startTurn);
      };
      realSetImmediate(startTurn);
    });
  }

  /** Runs the events up to `timeMs` without a pause for promises, for a caller that follows real time. */
  advanceTo(timeMs) {
    while (this.#events.at(-1)?.timeMs <= timeMs) {
      this.#runNextEvent();
    }
    this.nowMs = timeMs;
  }

  #runNextEvent() {
    const event = this.#events.pop();
    const { callback, owner } = event;
    this.nowMs = event.timeMs;
    if (owner && !owner.isAlive) {
      return;
    }
    if (owner && owner.frozenUntilMs > this.nowMs) {
      event.timeMs = owner.frozenUntilMs;
      event.sequence = this.#nextSequence++;
      this.#events.splice(this.#findIndex(event), 0, event);
      return;
    }
    event.callback = undefined;
    this.currentProcess = owner;
    this.eventCount++;
    try {
      callback();
    } catch (error) {
      this.onError(error);
    }
  }

  /** Returns the index of the first element that runs no later than `event`. */
  #findIndex({ timeMs, sequence }) {
    let low = 0;
    let high = this.#events.length;
    while (low < high) {
      const middle = (low + high) >>> 1;
      const other = this.#events[middle];
      if (other.timeMs > timeMs || (other.timeMs === timeMs && other.sequence > sequence)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
}
