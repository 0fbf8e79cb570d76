import * as zlib from 'node:zlib';
import { type Inflater, unzstd } from '../../core/inflater.js';
import { LIMITS } from '../../core/limits.js';
import type { Chunk, StreamMessage } from '../../core/stream-protocol.js';
import { describe } from '../../core/text.js';
import { ByteReader } from './bytes.js';
import { readMessage } from './read-message.js';

const MAGIC = 0x50;
/** Set in the first byte of an entry that holds several messages. */
const SUB_ENTRIES = 0x80;
const COMPRESSIONS = ['nothing', 'gzip', 'Snappy', 'LZ4', 'Zstandard'];

const INFLATERS: Partial<Record<number, Inflater>> = {
  0: (bytes) => bytes,
  1: zlib.gunzipSync,
  4: unzstd,
};

/** Throws if the chunk is damaged. A message in it that cannot be read is no damage, and comes with its `problem`. */
export function readChunk(frame: ByteReader, stream: string): Chunk {
  if (frame.u8() !== MAGIC) throw new Error('a chunk has an unknown format');
  const isForUsers = frame.u8() === 0;
  const [entries, count] = [frame.u16(), frame.u32()];
  frame.skip(16);
  const [first, checksum, length] = [frame.u64(), frame.u32(), frame.u32()];
  frame.skip(8);
  const data = frame.slice(length);
  if (zlib.crc32(data) !== checksum)
    throw new Error(`the chunk at offset ${first} does not match its checksum`);
  return {
    bytes: length,
    firstOffset: first,
    endOffset: first + count,
    count: isForUsers ? count : 0,
    messages: messagesIn(new ByteReader(data), isForUsers ? entries : 0, first, stream),
  };
}

function* messagesIn(
  data: ByteReader,
  entries: number,
  offset: number,
  stream: string,
): Generator<StreamMessage, void> {
  for (let left = entries; left > 0; left--) {
    if (!(data.bytes[data.at]! & SUB_ENTRIES)) {
      yield messageAt(data, offset++, stream);
      continue;
    }
    const [compression, count] = [(data.u8() >> 4) & 7, data.u16()];
    data.skip(4);
    const packed = data.slice(data.u32());
    let messages: StreamMessage[];
    try {
      const batch = new ByteReader(inflate(packed, compression));
      messages = Array.from({ length: count }, (_, at) => messageAt(batch, offset + at, stream));
    } catch (error) {
      const problem = `This batch of ${count} messages cannot be read: ${describe(error)}.`;
      messages = [unreadable(packed, offset + Math.max(count, 1) - 1, stream, problem)];
    }
    yield* messages;
    offset += count;
  }
}

function inflate(bytes: Buffer, compression: number): Buffer {
  const inflater = INFLATERS[compression];
  if (inflater) return inflater(bytes, { maxOutputLength: LIMITS.inflatedBytes });
  throw new Error(
    `it is compressed with ${COMPRESSIONS[compression] ?? 'an unknown method'}. Have the producer use gzip`,
  );
}

function messageAt(data: ByteReader, offset: number, stream: string): StreamMessage {
  const start = data.skip(data.u32());
  try {
    return readMessage(new ByteReader(data.bytes, start, data.at), offset, stream);
  } catch (error) {
    const problem = `The message is not in AMQP 1.0 encoding, which stream clients use: ${describe(error)}.`;
    return unreadable(data.bytes.subarray(start, data.at), offset, stream, problem);
  }
}

function unreadable(
  body: Buffer,
  offset: number,
  routingKey: string,
  problem: string,
): StreamMessage {
  const envelope = { exchange: '', routingKey, redelivered: false };
  return {
    body,
    properties: { headers: { 'x-stream-offset': offset } },
    envelope,
    offset,
    problem,
  };
}
