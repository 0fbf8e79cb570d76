// A message that the library moves keeps its properties and routing key in one opaque value, on which the broker does not act.
import { newerFormat } from '../core/errors.js';
import {
  type IncomingMessage,
  type MessageProperties,
  type Output,
  PERSISTENT,
} from '../core/message.js';
import { deserialize, serialize } from '../core/serial.js';
import { quote } from '../core/text.js';
import { packProperties } from '../dead-letters/parts.js';

const FORMAT = 1;
const HEADER = {
  format: 'rmq-stream-held',
  original: 'rmq-stream-held-original',
  suspect: 'rmq-stream-held-suspect',
};
/** What fits in a header under the smallest frame size. Larger properties go in front of the body. */
const HEADER_BYTES = 4096;

export interface HeldMessage {
  readonly message: IncomingMessage;
  /** Whether it was set aside in a crash loop. */
  readonly isSuspect: boolean;
}

export function wrap(
  { message: { body, properties, envelope }, isSuspect }: HeldMessage,
  queue: string,
): Output {
  const original = serialize([envelope.exchange, envelope.routingKey, packProperties(properties)]);
  const fits = original.length <= HEADER_BYTES;
  const headers = {
    [HEADER.format]: FORMAT,
    [HEADER.original]: fits ? original : original.length,
    [HEADER.suspect]: isSuspect,
  };
  return {
    routingKey: queue,
    body: fits ? body : Buffer.concat([original, body]),
    properties: { deliveryMode: PERSISTENT, headers },
  };
}

/** A move may have been repeated, so the message counts as redelivered. */
export function unwrap(whole: IncomingMessage, queue: string): HeldMessage {
  const { headers = {} } = whole.properties;
  const { [HEADER.format]: format, [HEADER.original]: original } = headers;
  if (format === undefined) return { message: whole, isSuspect: false };
  if (format !== FORMAT) throw newerFormat(`A message in ${quote(queue)}`, format, FORMAT);
  const length = typeof original === 'number' ? original : 0;
  const bytes = length > 0 ? whole.body.subarray(0, length) : (original as Buffer);
  const [exchange, routingKey, packed] = deserialize<[string, string, Buffer]>(bytes);
  const message = {
    body: whole.body.subarray(length),
    properties: deserialize<MessageProperties>(packed),
    envelope: { exchange, routingKey, redelivered: true },
  };
  return { message, isSuspect: headers[HEADER.suspect] === true };
}
