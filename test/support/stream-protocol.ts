// Writes and reads a stream's entries byte for byte, as another stream client would.
import { StreamConnection } from '../../libs/rmq-stream/src/rabbitmq/streams/connection.js';
import { COMMAND, frameOf } from '../../libs/rmq-stream/src/rabbitmq/streams/frames.js';
import { until } from './wait.js';

const STORE_OFFSET = 0x0a;
const QUERY_OFFSET = 0x0b;
/** The subscription ID and the chunk header of a deliver frame. */
const DELIVER_HEADER_BYTES = 49;

export const GUEST_LOGIN = {
  host: '127.0.0.1',
  tls: undefined,
  name: 'test',
  vhost: '/',
  username: 'guest',
  password: async () => 'guest',
  auth: 'plain',
  heartbeat: 0,
  timeout: 30_000,
} as const;

async function withConnection(port, work) {
  const address = { host: GUEST_LOGIN.host, port };
  const connection = await StreamConnection.open(
    address,
    GUEST_LOGIN,
    new AbortController().signal,
  );
  try {
    return await work(connection);
  } finally {
    await connection.close();
  }
}

/** Appends `entries`, each of which starts with its size or its sub-entry header. */
export function appendEntries(port, stream, entries, publisherName = '') {
  return withConnection(port, async (connection) => {
    let confirmedCount = 0;
    connection.on(COMMAND.confirm, (frame) => (confirmedCount += (frame.skip(1), frame.u32())));
    await connection.require('publish', COMMAND.declarePublisher, (out) =>
      out.u8(0).string(publisherName).string(stream),
    );
    connection.write(
      frameOf(COMMAND.publish, (out) =>
        entries.reduce((to, entry, id) => to.u64(id).raw(entry), out.u8(0).u32(entries.length)),
      ),
    );
    await until(() => confirmedCount === entries.length);
  });
}

/** Returns the first `count` messages in their AMQP 1.0 encoding. The stream must have no sub-entry batches. */
export function readEntries(port, stream, count) {
  return withConnection(port, async (connection) => {
    const entries = [];
    connection.on(COMMAND.deliver, (frame) => {
      frame.skip(DELIVER_HEADER_BYTES);
      while (frame.at < frame.end) {
        entries.push(frame.slice(frame.u32()));
      }
      connection.write(frameOf(COMMAND.credit, (out) => out.u8(0).u16(1)));
    });
    await connection.require('read', COMMAND.subscribe, (out) =>
      out.u8(0).string(stream).u16(1).u16(1).u32(0),
    );
    await until(() => entries.length >= count);
    return entries;
  });
}

/** Stores a consumer's offset in the stream, which appends a tracking chunk. */
export function storeOffset(port, stream, offset) {
  return withConnection(port, async (connection) => {
    connection.write(
      frameOf(STORE_OFFSET, (out) => out.string('other').string(stream).u64(offset)),
    );
    await until(async () => {
      const response = await connection.require('query an offset', QUERY_OFFSET, (out) =>
        out.string('other').string(stream),
      );
      return response.u64() === offset;
    });
  });
}
