import { RmqStreamError } from './errors.js';
import type { Envelope, MessageProperties, Output } from './message.js';
import type { StreamProtocol } from './stream-protocol.js';

export interface Delivery {
  readonly content: Buffer;
  readonly fields: Envelope & { readonly deliveryTag: number };
  readonly properties: MessageProperties;
}

export interface QueueSpec {
  readonly durable?: boolean;
  readonly arguments?: Readonly<Record<string, unknown>>;
  /** It goes when its connection does. */
  readonly exclusive?: boolean;
  /** Lifts the delivery limit on brokers that have one by default. */
  readonly unlimitedReturns?: boolean;
  /** For a queue that is made because messages are waiting to go there. Its declaration resolves once it would survive a crash. */
  readonly isNeededNow?: boolean;
}

export interface QueueInfo {
  /** Ready messages. Those that a consumer holds are not counted. */
  readonly messages: number;
  readonly consumers: number;
}

export interface ExchangeSpec {
  readonly type: string;
  readonly durable?: boolean;
  /** It goes with its last binding. */
  readonly autoDelete?: boolean;
  readonly arguments?: Readonly<Record<string, unknown>>;
}

export interface Binding {
  readonly exchange: string;
  readonly routingKey: string;
  readonly arguments?: Readonly<Record<string, unknown>>;
}

export interface Refusal {
  readonly output: Output;
  /**
   * `interrupted` may have arrived all the same. `impossible` can never be published as it is.
   * `denied` met a missing permission or a conflicting declaration.
   */
  readonly kind: 'unroutable' | 'full' | 'interrupted' | 'impossible' | 'denied';
  readonly reason: string;
  /** The largest body that the broker takes, when that was the cause. */
  readonly sizeLimit?: number;
}

/** A consuming channel. A delivery is settled only on the channel that gave it. */
export interface ConsumerChannel {
  /** Aborts, with the cause, when the channel closes or the broker cancels its consumer. */
  readonly lost: AbortSignal;
  consume(
    queue: string,
    prefetch: number,
    onDelivery: (delivery: Delivery) => void,
    args?: Record<string, unknown>,
  ): Promise<void>;
  /** Takes the first message, if there is one, without a consumer. */
  get(queue: string): Promise<Delivery | undefined>;
  /** Stops deliveries. Those already made stay unacknowledged. */
  cancel(): Promise<void>;
  ack(delivery: Delivery, multiple: boolean): void;
  /** Rejects without requeue, so that the broker dead-letters. */
  reject(delivery: Delivery, multiple: boolean): void;
  /** Returns one delivery to its queue, which counts towards a delivery limit. */
  requeue(delivery: Delivery): void;
  /** Resolves once the broker has read everything sent before. */
  ping(): Promise<void>;
  /** Returns what is unacknowledged to its queue. Never rejects. */
  close(): Promise<void>;
}

/** A publishing channel. Outputs go out in call order, mandatory and confirmed. */
export interface PublisherChannel {
  readonly lost: AbortSignal;
  /** The broker's reason, while an alarm blocks publishers. */
  readonly blocked: string | undefined;
  /** Resolves with the outputs that the broker did not take, in their order. Never rejects. */
  publish(exchange: string, outputs: readonly Output[]): Promise<Refusal[]>;
  close(): Promise<void>;
}

export function blockedBy(reason: string): string {
  return `a broker alarm blocks publishers (${reason})`;
}

export function blockedError(reason: string): RmqStreamError {
  return new RmqStreamError('BROKER_BLOCKED', `Taking no input, since ${blockedBy(reason)}`);
}

export interface BrokerLock {
  readonly lost: AbortSignal;
  release(): Promise<void>;
}

/** A user's function that gets the adapter's own channel object. */
export type ChannelHook = (channel: never) => unknown;

/** One named connection. Every call connects if it has to, and fails if it cannot. */
export interface Broker {
  /** Absent unless the connection has a `streamPort`. */
  readonly streams?: StreamProtocol | undefined;
  inspectQueue(name: string): Promise<QueueInfo | undefined>;
  declareQueue(name: string, spec: QueueSpec): Promise<void>;
  deleteQueue(name: string): Promise<void>;
  /**
   * The arguments that the queue was declared with, and its type as `x-queue-type`. Those that the
   * broker does not disclose are absent. Rejects with `NOT_FOUND` for a missing queue.
   */
  queueArguments(name: string): Promise<Record<string, unknown>>;
  hasExchange(name: string): Promise<boolean>;
  declareExchange(name: string, spec: ExchangeSpec): Promise<void>;
  /** The exchange's type, unless the user may not ask. It must exist. */
  exchangeType(name: string): Promise<string | undefined>;
  deleteExchange(name: string): Promise<void>;
  bind(queue: string, binding: Binding): Promise<void>;
  bindExchange(destination: string, binding: Binding): Promise<void>;
  runHook(hook: ChannelHook): Promise<void>;
  /** Resolves with nothing while another connection holds the lock. */
  lock(name: string): Promise<BrokerLock | undefined>;
  /** As `lock`, for a short while and with nothing left behind. It does not keep out callers on this connection. */
  claim(name: string): Promise<(() => Promise<void>) | undefined>;
  openConsumer(hook?: ChannelHook): Promise<ConsumerChannel>;
  openPublisher(hook?: ChannelHook): Promise<PublisherChannel>;
  close(): Promise<void>;
}
