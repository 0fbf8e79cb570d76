import { randomBytes } from 'node:crypto';
import { crc32 } from 'node:zlib';
import { newerFormat } from '../core/errors.js';
import { LIMITS } from '../core/limits.js';
import {
  type AddressedOutput,
  type IncomingMessage,
  type MessageProperties,
  type Output,
  PERSISTENT,
} from '../core/message.js';
import { HEADERS } from '../core/names.js';
import { deserialize, serialize } from '../core/serial.js';
import { digest } from '../core/text.js';
import { inflate, undecodable, withoutCompression } from './content.js';
import { areUsual, causeOf, usualProperties } from './usual-properties.js';

/**
 * A pack is a run of parts, each behind a four-byte big-endian length. The first is a MessagePack
 * index, and the others are the records' bodies. In format 1 the index is an array of each record's
 * properties, IDs included. In format 2 it is an `Index`, and records may take their IDs from the pack.
 */
const PACK_FORMAT = 2;

/** An entry is the record's properties. If it has only the usual ones, it is the ID of its input, or nothing. */
type Index = [
  id: string,
  contentType: string | undefined,
  entries: (MessageProperties | string | undefined)[],
];

/** A pack that is only ever sent again as it is, so that one ID stands for all its records. */
export interface WholePack {
  readonly id: string;
  readonly size: number;
  /** False if the record has an ID of its own in that property. */
  namesRecord(property: 'correlationId' | 'messageId', index: number): boolean;
}

/** The records of a message. Each is made when it is asked for. */
export interface Unpacked {
  readonly size: number;
  readonly at: (index: number) => IncomingMessage;
  readonly pack?: WholePack | undefined;
}

const PACK_BYTES = 64 * 1024;
/** Roughly what a record's IDs and content type add to its body. */
const RECORD_OVERHEAD = 100;

function join(parts: readonly Buffer[]): Buffer {
  const joined = Buffer.allocUnsafe(parts.reduce((size, part) => size + 4 + part.length, 0));
  let offset = 0;
  for (const part of parts) {
    offset = joined.writeUInt32BE(part.length, offset);
    joined.set(part, offset);
    offset += part.length;
  }
  return joined;
}

/** Gives the number of parts, and the way to each. */
function split(joined: Buffer, what: string): [count: number, at: (index: number) => Buffer] {
  const bounds = [0];
  for (let offset = 0; offset < joined.length;) {
    offset = offset + 4 <= joined.length ? offset + 4 + joined.readUInt32BE(offset) : Infinity;
    if (offset > joined.length) throw undecodable(`The ${what} ends in the middle of a record.`);
    if (bounds.push(offset) - 1 > LIMITS.recordsPerMessage) {
      throw undecodable(`The ${what} has more than ${LIMITS.recordsPerMessage} records.`);
    }
  }
  return [bounds.length - 1, (index) => joined.subarray(bounds[index]! + 4, bounds[index + 1])];
}

type Contents = Map<Output, readonly Output[]>;

function entryOf(properties: MessageProperties, contentType: string | undefined): Index[2][number] {
  return properties.correlationId === undefined && areUsual(properties, contentType)
    ? causeOf(properties)
    : properties;
}

function seal(records: readonly Output[], routingKey: string, into: Contents): void {
  const all = records.map((record) => record.properties);
  const wholeId = all.some((it) => it.correlationId === undefined || it.messageId === undefined)
    ? randomBytes(16).toString('base64url')
    : undefined;
  const { contentType } = all[0]!;
  const index = serialize(
    wholeId
      ? ([wholeId, contentType, all.map((it) => entryOf(it, contentType))] satisfies Index)
      : all,
  );
  if (index.length > PACK_BYTES && records.length > 1) {
    const half = records.length >> 1;
    seal(records.slice(0, half), routingKey, into);
    return seal(records.slice(half), routingKey, into);
  }
  const body = join([index, ...records.map((record) => record.body)]);
  const id = wholeId ?? digest(index, 22);
  const properties = {
    contentType: 'application/vnd.rmq-stream.pack',
    deliveryMode: PERSISTENT,
    correlationId: id,
    messageId: id,
    headers: { [HEADERS.pack]: wholeId ? PACK_FORMAT : 1, [HEADERS.packChecksum]: crc32(body) },
  };
  into.set({ routingKey, body, properties, isPack: true }, records);
}

/**
 * Puts outputs into few messages, in order within each routing key. Gives each with its records.
 * Outputs without an ID get one from their pack, which must then be stored before it is sent.
 */
export function pack(outputs: readonly Output[], mostBytes = PACK_BYTES): Contents {
  const packs: Contents = new Map();
  const open = new Map<string, { records: Output[]; bytes: number }>();
  for (const output of outputs) {
    const bytes = output.body.length + RECORD_OVERHEAD;
    let group = open.get(output.routingKey);
    if (output.isPack) {
      if (group) seal(group.records, output.routingKey, packs);
      open.delete(output.routingKey);
      packs.set(output, []);
      continue;
    }
    if (!group || group.bytes + bytes > mostBytes) {
      if (group) seal(group.records, output.routingKey, packs);
      open.set(output.routingKey, (group = { records: [], bytes: 0 }));
    }
    group.records.push(output);
    group.bytes += bytes;
  }
  for (const [routingKey, { records }] of open) seal(records, routingKey, packs);
  return packs;
}

/**
 * Packs outputs ahead of their checkpoint, if they fill packs of their own, so that they need not be
 * kept one by one. The limit is higher here, so that a pack that has grown a little is not cut in two.
 */
export function packEarly(outputs: readonly AddressedOutput[]): readonly AddressedOutput[] {
  const { destination, routingKey } = outputs[0] ?? {};
  if (!destination?.packed) return outputs;
  let bytes = 0;
  for (const output of outputs) {
    if (output.destination !== destination || output.routingKey !== routingKey) return outputs;
    bytes += output.body.length + RECORD_OVERHEAD;
  }
  if (bytes < PACK_BYTES / 2) return outputs;
  return [...pack(outputs, 1.5 * PACK_BYTES).keys()].map((it) => ({ ...it, destination }));
}

function openPack({ body, properties, envelope }: IncomingMessage): Unpacked {
  const version = properties.headers?.[HEADERS.pack];
  if (version !== 1 && version !== PACK_FORMAT) throw newerFormat('The pack', version, PACK_FORMAT);
  if (crc32(body) !== properties.headers?.[HEADERS.packChecksum]) {
    throw undecodable('The pack is damaged: its checksum does not match.');
  }
  const [parts, partAt] = split(body, 'pack');
  const index = parts > 0 && deserialize<unknown>(partAt(0));
  const [id, contentType, entries] = (
    version === 1 ? ['', undefined, index] : Array.isArray(index) ? index : []
  ) as Index;
  const isSound = (it: unknown): boolean =>
    Object(it) === it || (version !== 1 && (it === undefined || typeof it === 'string'));
  if (
    typeof id !== 'string' ||
    !Array.isArray(entries) ||
    entries.length !== parts - 1 ||
    !entries.every(isSound)
  )
    throw undecodable('The pack is damaged: its index does not match its records.');

  const namesRecord: WholePack['namesRecord'] = (property, at) =>
    typeof entries[at] !== 'object' || entries[at][property] === undefined;
  const pack = version === 1 ? undefined : { id, size: entries.length, namesRecord };
  const propertiesOf = (entry: Index[2][number], own: string | undefined): MessageProperties => {
    if (typeof entry === 'object')
      return own
        ? { ...entry, correlationId: entry.correlationId ?? own, messageId: entry.messageId ?? own }
        : entry;
    return usualProperties(contentType, own, entry);
  };
  return {
    pack,
    size: entries.length,
    at: (at) => ({
      body: partAt(at + 1),
      properties: propertiesOf(entries[at], pack && `${id}#${at}`),
      envelope,
    }),
  };
}

/** The pack and the index that a record's ID names, if it is such an ID. */
export function parseRecordId(id: string): { pack: string; index: number } | undefined {
  const [, pack, index] = /^([\w-]{22})#(\d{1,5})$/.exec(id) ?? [];
  return pack === undefined ? undefined : { pack, index: Number(index) };
}

function openSpringBatch({ body, properties, envelope }: IncomingMessage): Unpacked {
  const { springBatchFormat, ...headers } = properties.headers ?? {};
  if (springBatchFormat !== 'lengthHeader4') {
    throw undecodable('Of the Spring batch formats, only lengthHeader4 can be read.');
  }
  const shared = { ...withoutCompression(properties), headers };
  // The records share one set of properties, so each gets its position added to the IDs.
  const numbered = (id: string | undefined, at: number): string | undefined => id && `${id}#${at}`;
  const [size, bodyAt] = split(inflate(body, properties), 'Spring batch');
  const at = (index: number): IncomingMessage => ({
    body: bodyAt(index),
    properties: {
      ...shared,
      correlationId: numbered(shared.correlationId, index),
      messageId: numbered(shared.messageId, index),
    },
    envelope,
  });
  return { size, at };
}

/** Whether `properties` are those of a pack or a Spring batch. */
export function isRecordBatch({ headers }: MessageProperties): boolean {
  return headers?.[HEADERS.pack] !== undefined || headers?.springBatchFormat !== undefined;
}

/** The records of a pack or a Spring AMQP batch. Gives nothing for any other message. */
export function openRecords(message: IncomingMessage): Unpacked | undefined {
  if (!isRecordBatch(message.properties)) return undefined;
  const isPack = message.properties.headers?.[HEADERS.pack] !== undefined;
  const opened = isPack ? openPack(message) : openSpringBatch(message);
  if (opened.size === 0) throw undecodable('The batch has no records.');
  return opened;
}

/** All the records of a message, which may be its own single one. */
export function unpack(message: IncomingMessage): IncomingMessage[] {
  const opened = openRecords(message);
  return opened ? Array.from({ length: opened.size }, (_, index) => opened.at(index)) : [message];
}
