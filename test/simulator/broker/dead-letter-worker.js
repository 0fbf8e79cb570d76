import { Fifo } from '../library.js';

const PREFETCH_COUNT = 32;

/** Moves the dead letters of one quorum queue at least once. It keeps each until its targets confirm. */
export class DeadLetterWorker {
  #waiting = new Fifo();
  /** Each has a `message`, and the names of the queues that have accepted it. */
  #inFlight = new Set();
  #isCheckoutScheduled = false;

  constructor(queue) {
    this.queue = queue;
    this.server = queue.server;
  }

  /** The messages that the queue still holds for this worker. No count over AMQP includes them. */
  get size() {
    return this.#waiting.length + this.#inFlight.size;
  }

  /** Whether a message is waiting for its next attempt. */
  get hasRejectedMessage() {
    return [...this.#inFlight].some(({ retryEvent }) => retryEvent);
  }

  add(message) {
    this.#waiting.push(message);
    this.#scheduleCheckout();
  }

  /** Forgets what has been confirmed, so that each message in flight is published again. */
  restart() {
    const messages = [...this.#inFlight].map(({ message }) => message);
    this.#inFlight.clear();
    for (const message of [...messages, ...this.#waiting.drain()]) {
      this.add(message);
    }
  }

  #scheduleCheckout() {
    if (this.#isCheckoutScheduled) {
      return;
    }
    this.#isCheckoutScheduled = true;
    this.#scheduleStep(() => {
      this.#isCheckoutScheduled = false;
      const batch = [];
      while (this.#waiting.length > 0 && this.#inFlight.size < PREFETCH_COUNT) {
        batch.push({ message: this.#waiting.shift(), acceptedBy: new Set() });
        this.#inFlight.add(batch.at(-1));
      }
      this.#forward(batch);
    });
  }

  #forward(batch) {
    if (!this.server.isRunning || this.queue.isDeleted) {
      return;
    }
    const confirmed = batch.filter((entry) => this.#inFlight.has(entry) && this.#publish(entry));
    if (confirmed.length === 0) {
      return;
    }
    this.#scheduleStep(() => {
      if (this.server.isRunning) {
        confirmed.forEach((entry) => this.#inFlight.delete(entry));
        this.queue.updateOverflow();
        this.#scheduleCheckout();
      }
    });
  }

  /** Returns whether every target has accepted the message. If not, it schedules another attempt. */
  #publish(entry) {
    const { message, acceptedBy } = entry;
    const targets = this.server.route(message);
    for (const target of targets) {
      if (!acceptedBy.has(target.name) && target.enqueue(message, this)) {
        acceptedBy.add(target.name);
      }
    }
    const isConfirmed = targets.length > 0 && targets.every(({ name }) => acceptedBy.has(name));
    entry.retryEvent = isConfirmed
      ? undefined
      : this.server.loop.schedule(this.server.deadLetterRetryMs, () => this.#forward([entry]));
    return isConfirmed;
  }

  #scheduleStep(callback) {
    const { loop, random, latencyMs } = this.server;
    return loop.schedule(random.nextLatency(latencyMs), callback);
  }
}
