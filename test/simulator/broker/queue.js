import { Fifo } from '../library.js';
import { DeadLetterWorker } from './dead-letter-worker.js';
import { resolveSettings } from './policies.js';

/** A quorum queue that has been over its limit accepts a blocked publisher again at this fraction of it. */
const SOFT_LIMIT_FRACTION = 0.8;
const PERSISTENT = 2;

/** A classic or quorum queue. It holds entries, each of which is a message with its delivery count. */
export class Queue {
  isDeleted = false;
  /** Includes a quorum queue's cancelled consumers, for as long as they have unacknowledged entries. */
  consumers = [];
  #ready = new Fifo();
  /** Delivered before `#ready`. */
  #returned = new Fifo();
  #unacknowledged = new Set();
  #blockedPublishers = new Set();
  #nextPosition = 0;
  #deliveryCount = 0;
  #lastUsedMs;
  #expiryEvent;
  #ttlEvent;

  constructor(server, name, { durable, arguments: args }) {
    this.server = server;
    this.name = name;
    this.worker = new DeadLetterWorker(this);
    this.durable = durable;
    this.arguments = args;
    this.type = args['x-queue-type'];
    this.#lastUsedMs = server.loop.nowMs;
    this.applyPolicies();
  }

  get readyCount() {
    return this.#ready.length + this.#returned.length;
  }

  /** Counts every message that the queue is responsible for. */
  get totalCount() {
    return this.readyCount + this.#unacknowledged.size + this.worker.size;
  }

  listMessages() {
    const ready = [...this.#returned.first(Infinity), ...this.#ready.first(Infinity)];
    return [...this.#unacknowledged, ...ready].map(({ message }) => message);
  }

  applyPolicies() {
    this.settings = resolveSettings(this, this.server.policies);
    this.updateOverflow();
    this.#scheduleExpiry();
  }

  /** Returns false if the queue rejects the message. `publisher` is any object that stands for its sender. */
  enqueue(message, publisher) {
    if (this.settings.rejectsOverflow && this.#isFullFor(publisher)) {
      return false;
    }
    this.#ready.push({
      message,
      position: this.#nextPosition++,
      returnCount: 0,
      expiresAtMs: this.server.loop.nowMs + this.settings.messageTtlMs,
    });
    this.server.observer.onEnqueue(this, message);
    this.dispatch();
    while (!this.settings.rejectsOverflow && this.readyCount > this.settings.maxLength) {
      this.deadLetter(this.#takeNext(), 'maxlen');
    }
    if (this.type === 'quorum' && this.settings.rejectsOverflow && this.#isOverLimit) {
      this.#blockedPublishers.add(publisher);
    }
    return true;
  }

  /** Call when the queue may have shrunk. */
  updateOverflow() {
    const softLimit = Math.trunc(this.settings.maxLength * SOFT_LIMIT_FRACTION);
    if (this.#blockedPublishers.size > 0 && this.readyCount + this.worker.size <= softLimit) {
      this.#blockedPublishers.clear();
    }
  }

  /** Returns the new consumer. `deliver` gets each entry and the consumer. Call `dispatch` afterwards. */
  addConsumer({ prefetch, priority, deliver, notifyCancelled }) {
    const consumer = {
      prefetch,
      priority,
      deliver,
      notifyCancelled,
      unacknowledgedCount: 0,
      lastDeliveryNumber: 0,
      isCancelled: false,
    };
    this.consumers.push(consumer);
    return consumer;
  }

  cancelConsumer(consumer) {
    consumer.isCancelled = true;
    if (this.type === 'classic' || consumer.unacknowledgedCount === 0) {
      this.#removeConsumer(consumer);
    }
    this.dispatch();
  }

  /** Serves `basic.get`. */
  getEntry() {
    this.markUsed();
    const entry = this.#takeNext();
    if (entry) {
      this.#unacknowledged.add(entry);
    }
    return entry;
  }

  /** Removes a delivered entry. `consumer` is `undefined` after `basic.get`. Call `dispatch` afterwards. */
  settle(entry, consumer) {
    this.#unacknowledged.delete(entry);
    if (consumer && --consumer.unacknowledgedCount === 0 && consumer.isCancelled) {
      this.#removeConsumer(consumer);
    }
  }

  /** Takes settled entries back. A quorum queue keeps the order of their return, and a classic queue their original order. */
  requeue(entries) {
    for (const entry of entries) {
      if (++entry.returnCount > this.settings.deliveryLimit) {
        this.deadLetter(entry, 'delivery_limit');
      } else {
        this.#returned.push(entry);
      }
    }
    if (this.type === 'classic') {
      const sorted = this.#returned.drain().sort((left, right) => left.position - right.position);
      sorted.forEach((entry) => this.#returned.push(entry));
    }
  }

  deadLetter({ message, returnCount }, reason) {
    const { 'x-dead-letter-exchange': exchange, 'x-dead-letter-routing-key': routingKey } =
      this.arguments;
    if (exchange === undefined) {
      this.server.observer.onDrop(this, message, reason);
      return;
    }
    const headers = { ...message.properties.headers, 'x-death': [{ count: 1, reason }] };
    const deadLetter = {
      exchange,
      routingKey: routingKey ?? message.routingKey,
      body: message.body,
      properties: { ...message.properties, headers },
      inheritedDeliveryCount:
        this.type === 'quorum' ? returnCount + Number(reason === 'rejected') : 0,
    };
    if (this.settings.deadLettersAtLeastOnce) {
      this.worker.add(deadLetter);
    } else {
      this.server.route(deadLetter).forEach((target) => target.enqueue(deadLetter, this));
    }
  }

  /** Delivers ready entries to the consumers that have credit. */
  dispatch() {
    while (this.readyCount > 0 && this.server.isRunning) {
      const consumer = this.#selectConsumer();
      if (!consumer) {
        break;
      }
      const entry = this.#takeNext();
      this.#unacknowledged.add(entry);
      consumer.unacknowledgedCount++;
      consumer.lastDeliveryNumber = ++this.#deliveryCount;
      consumer.deliver(entry, consumer);
    }
    if (this.settings.messageTtlMs < Infinity) {
      this.#expireMessages();
    }
  }

  /** Restarts the timer of `expires`. */
  markUsed() {
    this.#lastUsedMs = this.server.loop.nowMs;
  }

  /** Removes every ready entry, as a fast consumer of another program does. */
  purge() {
    this.#returned.drain();
    this.#ready.drain();
    this.updateOverflow();
  }

  /** Call once the node is up again, and its connections have been closed. */
  restart() {
    this.markUsed();
    this.#blockedPublishers.clear();
    this.worker.restart();
    if (this.type === 'classic') {
      for (const entries of [this.#returned, this.#ready]) {
        const persistent = entries
          .drain()
          .filter(({ message }) => message.properties.deliveryMode === PERSISTENT);
        persistent.forEach((entry) => entries.push(entry));
      }
    }
    this.dispatch();
  }

  delete() {
    this.isDeleted = true;
    this.consumers.splice(0).forEach((consumer) => consumer.notifyCancelled());
  }

  get #isOverLimit() {
    return this.readyCount + this.worker.size > this.settings.maxLength;
  }

  /** A quorum queue accepts the message that takes it over its limit. */
  #isFullFor(publisher) {
    if (this.type === 'classic') {
      return this.readyCount >= this.settings.maxLength;
    }
    if (this.#isOverLimit) {
      this.#blockedPublishers.add(publisher);
    }
    return this.#blockedPublishers.has(publisher);
  }

  #takeNext() {
    const entry = this.#returned.shift() ?? this.#ready.shift();
    this.updateOverflow();
    return entry;
  }

  /** Prefers the highest priority, and then the consumer that has waited longest. */
  #selectConsumer() {
    let selected;
    for (const consumer of this.consumers) {
      if (consumer.isCancelled) {
        continue;
      }
      const isPreferred =
        !selected ||
        consumer.priority > selected.priority ||
        (consumer.priority === selected.priority &&
          consumer.lastDeliveryNumber < selected.lastDeliveryNumber);
      if (isPreferred && consumer.unacknowledgedCount < consumer.prefetch) {
        selected = consumer;
      }
      if (this.arguments['x-single-active-consumer']) {
        break;
      }
    }
    return selected;
  }

  #removeConsumer(consumer) {
    this.consumers = this.consumers.filter((other) => other !== consumer);
    this.markUsed();
  }

  /** Only the entry at the head can expire. */
  #expireMessages() {
    const { loop } = this.server;
    const getHead = () => this.#returned.peek() ?? this.#ready.peek();
    while (this.server.isRunning && getHead()?.expiresAtMs <= loop.nowMs + 1e-6) {
      this.deadLetter(this.#takeNext(), 'expired');
    }
    loop.cancel(this.#ttlEvent);
    if (this.server.isRunning && getHead()?.expiresAtMs < Infinity) {
      this.#ttlEvent = loop.schedule(getHead().expiresAtMs - loop.nowMs, () => this.dispatch());
    }
  }

  #scheduleExpiry() {
    const { loop } = this.server;
    const { expiresMs } = this.settings;
    loop.cancel(this.#expiryEvent);
    if (this.isDeleted || expiresMs === Infinity) {
      return;
    }
    if (this.consumers.length > 0 || !this.server.isRunning) {
      this.markUsed();
    }
    const remainingMs = this.#lastUsedMs + expiresMs - loop.nowMs;
    if (remainingMs > 1e-6) {
      this.#expiryEvent = loop.schedule(remainingMs, () => this.#scheduleExpiry());
    } else {
      this.server.deleteQueue(this.name, 'expired');
    }
  }
}
