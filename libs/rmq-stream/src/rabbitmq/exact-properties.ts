// amqplib reads every ID as UTF-8, so two binary ones can come out as the same text. Those, and the
// headers that it misreads, are read again from the frame's bytes.
import type { MessageProperties } from '../core/message.js';
import { isGarbled, textOf } from '../core/text.js';
import { holdsMisreading, mendHeaders } from './headers.js';

/** The properties in their order on the wire, with the bytes of each one's length. At 0, it is one byte itself. */
const LAYOUT = [
  ['contentType', 1],
  ['contentEncoding', 1],
  ['headers', 4],
  ['deliveryMode', 0],
  ['priority', 0],
  ['correlationId', 1],
  ['replyTo', 1],
  ['expiration', 1],
  ['messageId', 1],
] as const;

export function mayBeMisread({ correlationId, messageId, headers }: MessageProperties): boolean {
  return isGarbled(correlationId) || isGarbled(messageId) || holdsMisreading(headers);
}

/** Corrects what amqplib has read from `list`, in place. */
export function mendProperties(properties: MessageProperties, list: Buffer): void {
  let offset = 0;
  for (const [name, prefix] of LAYOUT) {
    if (properties[name] === undefined) continue;
    const start = offset + prefix;
    offset = start + (prefix ? list.readUIntBE(offset, prefix) : 1);
    const bytes = list.subarray(start, offset);
    if (name === 'headers') mendHeaders(properties.headers!, bytes);
    else if (name === 'correlationId' || name === 'messageId') properties[name] = textOf(bytes);
  }
}
