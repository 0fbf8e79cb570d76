export type MessageHeaders = Record<string, unknown>;

/** The AMQP properties of a message. */
export interface MessageProperties {
  contentType?: string;
  contentEncoding?: string;
  /**
   * An integer past 2^53 is a `bigint`, and a string that is not UTF-8 is a `Buffer`. State a
   * value's wire type as `{ '!': 'long', value: 1 }`.
   */
  headers?: MessageHeaders;
  deliveryMode?: number;
  priority?: number;
  /** A binary one arrives as `base64:` and its bytes in Base64, and so does a binary `messageId`. */
  correlationId?: string;
  replyTo?: string;
  /** Milliseconds, as digits. */
  expiration?: string;
  messageId?: string;
  /** Seconds since 1970. */
  timestamp?: number;
  type?: string;
  userId?: string;
  appId?: string;
}

/** How a message reached its queue. */
export interface Envelope {
  readonly exchange: string;
  readonly routingKey: string;
  readonly redelivered: boolean;
}

export interface IncomingMessage {
  readonly body: Buffer;
  readonly properties: MessageProperties;
  readonly envelope: Envelope;
}

/** An encoded message on its way to an exchange. */
export interface Output {
  readonly routingKey: string;
  readonly body: Buffer;
  readonly properties: MessageProperties;
  readonly isPack?: true;
}

/** Where outputs go. It is stored with them, so they arrive even if their sink is renamed. */
export interface Destination {
  readonly sink: string;
  readonly connection: string;
  /** Empty for queues, where the routing key is the queue's name. */
  readonly exchange: string;
  /** The queue, or the base name of the partitions. */
  readonly queue: string | undefined;
  readonly partitions: number | undefined;
  readonly staged: boolean;
  readonly packed: boolean;
  /** Set on a staged exchange whose unroutable outputs are dropped. */
  readonly drops?: true;
  /** Set on a stream that is written over the stream protocol, whose dedup takes the place of staging. */
  readonly streamed?: true;
  /** Set on a queue of the library's whose messages move on to another after a wait. */
  readonly delay?: { readonly ms: number; readonly then: string };
}

export interface AddressedOutput extends Output {
  readonly destination: Destination;
}

export interface Codec<Value = unknown> {
  /** Set on every output that does not state its own. */
  readonly contentType?: string;
  /** `body` is already inflated. Throwing dead-letters the message. */
  decode?(body: Buffer, message: IncomingMessage): Value;
  encode?(value: Value, properties: MessageProperties): Uint8Array;
}

export const PERSISTENT = 2;

/** The library's own queues belong to no sink. */
export const DEAD_LETTER_SINK = '';
export const HOLDING_SINK = '\0holding';

export const DELAY_SINK = '\0delay';

export function ownQueue(
  sink: string,
  connection: string,
  queue: string,
  staged = false,
): Destination {
  return { sink, connection, exchange: '', queue, partitions: undefined, staged, packed: false };
}

export function isOwnQueue({ sink }: Destination): boolean {
  return sink === DEAD_LETTER_SINK || sink === HOLDING_SINK || sink === DELAY_SINK;
}
