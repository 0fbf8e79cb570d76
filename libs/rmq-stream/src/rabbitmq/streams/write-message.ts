// Encodes an output as the broker itself does when one is published to a stream over AMQP 0-9-1.
import rhea from 'rhea';
import { type MessageProperties, type Output, PERSISTENT } from '../../core/message.js';
import { SECTION, TYPE } from './amqp-values.js';
import type { ByteWriter } from './bytes.js';
import { isCompound, wrapHeaderValue } from './header-types.js';

interface TypedWriter {
  write(typed: unknown): void;
  toBuffer(): Buffer;
}

const { types } = rhea;
const { Writer } = types as unknown as { Writer: new () => TypedWriter };

const UUID_URN = /^urn:uuid:([\da-fA-F]{8}(?:-[\da-fA-F]{4}){3}-[\da-fA-F]{12})$/;

/** Text and nothing are nearly all that messages have. The rest is left to rhea. */
function writeValue(out: ByteWriter, value: unknown, textType: number = TYPE.string): void {
  if (value === undefined) out.u8(TYPE.null);
  else if (typeof value === 'string') {
    const opened = out.u8(textType).open();
    out.text(value).close(opened);
  } else {
    const writer = new Writer();
    writer.write(value);
    out.raw(writer.toBuffer());
  }
}

/** The broker stores an ID of the form `urn:uuid:…` as a UUID. */
function writeId(out: ByteWriter, id: string | undefined): void {
  const uuid = id?.startsWith('urn:uuid:') ? UUID_URN.exec(id)?.[1] : undefined;
  writeValue(out, uuid ? types.wrap_uuid(Buffer.from(uuid.replaceAll('-', ''), 'hex')) : id);
}

/** Percent-encodes all but RFC 3986's unreserved characters, as the broker does. */
function encodeQueueAddress(queue: string): string {
  const encoded = encodeURIComponent(queue.toWellFormed()).replace(
    /[!'()*]/g,
    (character) => `%${character.charCodeAt(0).toString(16).toUpperCase()}`,
  );
  return `/queues/${encoded}`;
}

/** Starts a section's list or map. Its count comes right after the position that this gives. */
function openSection(out: ByteWriter, section: number, type: number, count: number): number {
  const opened = out.u8(TYPE.described).u8(TYPE.smallUlong).u8(section).u8(type).open();
  out.u32(count);
  return opened;
}

/** Headers that start with `x-` are annotations. The others may hold no table or array, so those are left out. */
function writeHeaders(
  out: ByteWriter,
  { headers, type }: MessageProperties,
  section: number,
): void {
  const areAnnotations = section === SECTION.annotations;
  let opened = 0;
  let count = 0;
  const all = areAnnotations && type !== undefined ? { ...headers, 'x-basic-type': type } : headers;
  for (const name in all) {
    const value = all[name];
    if (value === undefined || name.startsWith('x-') !== areAnnotations) continue;
    // The broker replaces these two with the message's route, and readers take the route from them.
    if (name === 'x-exchange' || name === 'x-routing-key') continue;
    if (!areAnnotations && typeof value === 'object' && isCompound(value)) continue;
    opened ||= openSection(out, section, TYPE.map, 0);
    writeValue(out, name, areAnnotations ? TYPE.symbol : TYPE.string);
    writeValue(out, typeof value === 'string' ? value : wrapHeaderValue(value));
    count += 2;
  }
  if (count === 0) return;
  out.patch(opened, count);
  out.close(opened);
}

export function writeMessage(out: ByteWriter, { properties, body }: Output): void {
  const { priority, expiration, replyTo, timestamp, contentEncoding, appId } = properties;
  const header = openSection(out, SECTION.header, TYPE.list, 3);
  out.u8(properties.deliveryMode === PERSISTENT ? TYPE.true : TYPE.false);
  writeValue(out, priority === undefined ? undefined : types.wrap_ubyte(priority));
  writeValue(
    out,
    expiration === undefined
      ? undefined
      : types.wrap_uint(Math.min(Number(expiration), 2 ** 32 - 1)),
  );
  out.close(header);

  writeHeaders(out, properties, SECTION.annotations);

  const hasMore = (contentEncoding ?? timestamp ?? appId) !== undefined;
  const fields = openSection(out, SECTION.properties, TYPE.list, hasMore ? 11 : 7);
  writeId(out, properties.messageId);
  writeValue(out, properties.userId, TYPE.binary);
  out.u8(TYPE.null).u8(TYPE.null);
  writeValue(out, replyTo === undefined ? undefined : encodeQueueAddress(replyTo));
  writeId(out, properties.correlationId);
  writeValue(out, properties.contentType, TYPE.symbol);
  if (hasMore) {
    writeValue(out, contentEncoding, TYPE.symbol);
    out.u8(TYPE.null);
    writeValue(out, timestamp === undefined ? undefined : types.wrap_timestamp(timestamp * 1000));
    writeValue(out, appId);
  }
  out.close(fields);

  writeHeaders(out, properties, SECTION.application);

  // A body of that type is AMQP 1.0 sections already.
  if (properties.type !== 'amqp-1.0')
    out.u8(TYPE.described).u8(TYPE.smallUlong).u8(SECTION.data).u8(TYPE.binary).u32(body.length);
  out.raw(body);
}
