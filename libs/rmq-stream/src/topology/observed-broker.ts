import type { Broker, ConsumerChannel } from '../core/broker.js';
import { childOf } from '../core/waiting.js';

/** What a process learns about queues in the course of its work. */
export interface QueueObserver {
  /** `queue` has been declared, or found to exist. */
  onQueueFound(queue: string): void;
  /** This process consumes `queue` until `ended` aborts. */
  onConsume(queue: string, ended: AbortSignal): void;
}

/** Returns `broker` with the same behaviour, and reports its use of queues to `observer`. */
export function observeBroker(broker: Broker, observer: QueueObserver): Broker {
  const overrides: Partial<Broker> = {
    async inspectQueue(name) {
      const info = await broker.inspectQueue(name);
      if (info) {
        observer.onQueueFound(name);
      }
      return info;
    },
    async declareQueue(name, spec) {
      await broker.declareQueue(name, spec);
      observer.onQueueFound(name);
    },
    async openConsumer(hook) {
      return observeChannel(await broker.openConsumer(hook), observer);
    },
  };
  return new Proxy(broker, {
    get(target, key: keyof Broker): unknown {
      const member: unknown = overrides[key] ?? Reflect.get(target, key);
      return typeof member === 'function' ? member.bind(target) : member;
    },
  });
}

function observeChannel(channel: ConsumerChannel, observer: QueueObserver): ConsumerChannel {
  let consuming: AbortController | undefined;
  return {
    lost: channel.lost,
    async consume(queue, prefetch, onDelivery, args) {
      await channel.consume(queue, prefetch, onDelivery, args);
      consuming = childOf(channel.lost);
      observer.onConsume(queue, consuming.signal);
    },
    cancel() {
      consuming?.abort();
      return channel.cancel();
    },
    get: channel.get.bind(channel),
    ack: channel.ack.bind(channel),
    reject: channel.reject.bind(channel),
    requeue: channel.requeue.bind(channel),
    ping: channel.ping.bind(channel),
    close: channel.close.bind(channel),
  };
}
