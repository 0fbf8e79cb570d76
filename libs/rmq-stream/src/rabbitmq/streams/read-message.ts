// Gives a stream's message as the broker itself would give it over AMQP 0-9-1, so that a handler sees no difference.
import type { MessageHeaders, MessageProperties } from '../../core/message.js';
import { isShortString } from '../../core/properties.js';
import type { StreamMessage } from '../../core/stream-protocol.js';
import { countOf, lengthOf, readValue, SECTION, TYPE } from './amqp-values.js';
import type { ByteReader } from './bytes.js';

type Properties = MessageProperties & { headers: MessageHeaders };
type Route = { exchange: string; routingKey: string; redelivered: boolean };

const EMPTY = Buffer.alloc(0);
const QUEUE_ADDRESS_PREFIX = '/queues/';

const short = (value: unknown): string | undefined => (isShortString(value) ? value : undefined);

export function readMessage(from: ByteReader, offset: number, stream: string): StreamMessage {
  const properties: Properties = {
    contentType: undefined,
    headers: { 'x-stream-offset': offset },
    deliveryMode: undefined,
    correlationId: undefined,
    messageId: undefined,
  };
  const envelope = { exchange: '', routingKey: stream, redelivered: false };
  let body: Buffer | undefined;
  let more: Buffer[] | undefined;
  while (from.at < from.end) {
    const start = from.at;
    if (from.u8() !== TYPE.described) throw new Error('it has no sections');
    const section = readValue(from);
    if (section === SECTION.data) {
      const code = from.u8();
      if ((code | 0x10) !== TYPE.binary) throw new Error('its data section holds no bytes');
      const data = from.slice(lengthOf(from, code));
      if (body) (more ??= [body]).push(data);
      body = data;
    } else if (section === SECTION.value || section === SECTION.sequence) {
      body = from.bytes.subarray(start, from.end);
      properties.type = 'amqp-1.0';
      break;
    } else if (section === SECTION.header) readHeader(from, properties);
    else if (section === SECTION.annotations) readAnnotations(from, properties, envelope);
    else if (section === SECTION.properties) readProperties(from, properties);
    else if (section === SECTION.application) readApplicationProperties(from, properties.headers);
    else readValue(from);
  }
  properties.headers['x-stream-offset'] = offset;
  return { body: more ? Buffer.concat(more) : (body ?? EMPTY), properties, envelope, offset };
}

function readHeader(from: ByteReader, properties: Properties): void {
  for (let field = 0, count = countOf(from); field < count; field++) {
    const value = readValue(from);
    if (field === 0 && value !== null) properties.deliveryMode = value ? 2 : 1;
    if (typeof value !== 'number') continue;
    if (field === 1) properties.priority = value;
    if (field === 2) properties.expiration = String(value);
  }
}

function readAnnotations(from: ByteReader, properties: Properties, envelope: Route): void {
  const { headers } = properties;
  for (let left = countOf(from); left > 0; left -= 2) {
    const name = readValue(from);
    const code = from.u8();
    if (name === 'x-opt-rabbitmq-received-time' && code === TYPE.timestamp) {
      headers.timestamp_in_ms = from.u64();
      continue;
    }
    const value = readValue(from, 0, code);
    if (name === 'x-exchange') envelope.exchange = short(value) ?? '';
    else if (name === 'x-routing-key') envelope.routingKey = short(value) ?? '';
    else if (name === 'x-cc') headers.CC = value;
    else if (name === 'x-opt-deaths') {
      // The broker writes an array. A list is a publisher's header of the same name, which it drops.
      if ((code | 0x10) === TYPE.array) headers['x-death'] = (value as unknown[]).map(convertDeath);
    } else if (!isShortString(name) || name === 'x-death') continue;
    else if (name.startsWith('x-basic-')) readBasicProperty(name, value, properties);
    else if (name.startsWith('x-')) headers[name] = value;
  }
}

/** RabbitMQ 3.12 and earlier wrote all of these. A header section, which comes first, takes precedence. */
function readBasicProperty(name: string, value: unknown, properties: Properties): void {
  if (name === 'x-basic-type') {
    properties.type = short(value);
  } else if (name === 'x-basic-expiration') {
    properties.expiration ??= short(value);
  } else if (name === 'x-basic-priority' && typeof value === 'number') {
    properties.priority ??= value;
  } else if (name === 'x-basic-delivery-mode' && (value === 1 || value === 2)) {
    properties.deliveryMode ??= value;
  }
}

/** Converts an element of the annotation `x-opt-deaths` to one of the header `x-death`. */
function convertDeath(element: unknown): MessageHeaders {
  const death = Object(element) as Record<string, unknown>;
  return {
    count: death.count,
    reason: death.reason,
    queue: death.queue,
    time: death['first-time'],
    exchange: death.exchange,
    'routing-keys': death['routing-keys'],
    ...(typeof death.ttl === 'number' && { 'original-expiration': String(death.ttl) }),
  };
}

/** Returns the queue that `address` names, any other address as it is, and undefined for a malformed one. */
function decodeReplyTo(address: string | undefined): string | undefined {
  if (!address?.startsWith(QUEUE_ADDRESS_PREFIX)) {
    return address;
  }
  try {
    return decodeURIComponent(address.slice(QUEUE_ADDRESS_PREFIX.length));
  } catch {
    return undefined;
  }
}

function readProperties(from: ByteReader, properties: Properties): void {
  for (let field = 0, count = countOf(from); field < count; field++) {
    const code = from.u8();
    if (code === TYPE.null) continue;
    const isBinary = (code | 0x10) === TYPE.binary;
    if (field === 0 || field === 5) {
      const given = isBinary
        ? Buffer.from(from.slice(lengthOf(from, code)))
        : readValue(from, 0, code);
      const id = short(
        typeof given === 'number' || typeof given === 'bigint' ? String(given) : given,
      );
      if (id === undefined) properties.headers[field ? 'x-correlation-id' : 'x-message-id'] = given;
      else if (field) properties.correlationId = id;
      else properties.messageId = id;
      continue;
    }
    const value = readValue(from, 0, code);
    if (field === 6) properties.contentType = short(value);
    else if (field === 1) properties.userId = short(value);
    else if (field === 4) properties.replyTo = decodeReplyTo(short(value));
    else if (field === 7) properties.contentEncoding = short(value);
    else if (field === 9)
      properties.timestamp = Number((Object(value) as { value?: unknown }).value) || 0;
    else if (field === 10) properties.appId = short(value);
  }
}

function readApplicationProperties(from: ByteReader, headers: MessageHeaders): void {
  for (let left = countOf(from); left > 0; left -= 2) {
    const name = readValue(from);
    const value = readValue(from);
    // An annotation of the same name takes precedence.
    if (isShortString(name) && name !== '__proto__' && !Object.hasOwn(headers, name))
      headers[name] = value;
  }
}
