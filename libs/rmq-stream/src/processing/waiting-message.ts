// A message that waits for a delayed retry is one opaque value, in the broker or in the store.
import { newerFormat } from '../core/errors.js';
import type { IncomingMessage, MessageProperties } from '../core/message.js';
import { deserialize, serialize } from '../core/serial.js';
import type { ReplayMark } from '../dead-letters/letter.js';
import { packProperties } from '../dead-letters/parts.js';

const FORMAT = 1;

/** How far a waiting message has come. */
export interface Wait {
  /** How many delays it has had. It is 0 for one that only waits behind another of its key. */
  readonly round: number;
  readonly attempts: number;
  readonly deaths: number;
  readonly dueAt: number;
  /** For one from the broker: the part of its delay that is left when it returns. */
  readonly remainingMs?: number;
  readonly id: string | undefined;
  /** When it first had to wait, and why it last did. */
  readonly since?: number;
  readonly error?: string | undefined;
  /** That of the source that it came from. */
  readonly scope?: string;
  /** For one from the store: its key, and its place in that key's line. */
  readonly line?: { readonly key: string; readonly index: number; readonly isLast: boolean };
}

export interface WaitingMessage {
  readonly message: IncomingMessage;
  readonly replay: ReplayMark | undefined;
  readonly wait: Wait;
}

type Stored = [
  format: number,
  exchange: string,
  routingKey: string,
  properties: Buffer,
  body: Buffer,
  replay: ReplayMark | undefined,
  wait: Wait,
];

/** Returns when the message is due. `remainingMs` corrects a `dueAt` from a clock that was ahead. */
export function getDueTime({ dueAt, remainingMs = Infinity }: Wait, now: number): number {
  return Math.min(dueAt, now + remainingMs);
}

export function encodeWaiting({
  message: { envelope, properties, body },
  replay,
  wait,
}: WaitingMessage): Buffer {
  return serialize([
    FORMAT,
    envelope.exchange,
    envelope.routingKey,
    packProperties(properties),
    body,
    replay,
    wait,
  ] satisfies Stored);
}

export function decodeWaiting(bytes: Buffer): WaitingMessage {
  const [format, exchange, routingKey, properties, body, replay, wait] = deserialize<Stored>(bytes);
  if (format !== FORMAT) throw newerFormat('A message that waits for a retry', format, FORMAT);
  const envelope = { exchange, routingKey, redelivered: false };
  return {
    message: { body, properties: deserialize<MessageProperties>(properties), envelope },
    replay,
    wait,
  };
}
