// Everything that reaches behind amqplib's public API. package.json pins the version, and each
// connection and publishing channel is checked, since a `connect` hook or an override may bring another.
import type { Socket } from 'node:net';
import type { Channel, ChannelModel, ConfirmChannel } from 'amqplib';
import { RmqStreamError } from '../core/errors.js';
import type { MessageProperties, Output } from '../core/message.js';
import { listNames } from '../core/text.js';
import { mayBeMisread, mendProperties } from './exact-properties.js';
import { writable } from './headers.js';

interface Sink {
  write(chunk: Buffer): boolean;
}

interface RawConnection {
  readonly stream: Socket;
  readonly frameMax: number;
  readonly heartbeat: number;
  readonly channels: ({ buffer: Sink } | null)[];
  readonly unparsed?: { readonly bytes: Buffer };
  /** In place of `unparsed`, on a connection that the user opened with an amqplib before 2.4.2. */
  readonly rest: Buffer;
  recvFrame(): { readonly fields: MessageProperties } | false;
}

interface RawChannel {
  readonly ch: number;
  readonly connection: RawConnection;
  sendMessage(fields: object, properties: MessageProperties, content: Buffer): boolean;
  pushConfirmCallback(callback: (error: Error | null) => void): void;
}

const COALESCE_BYTES = 64 * 1024;
/** A frame opens with its type, channel and size. */
const FRAME_HEAD = 7;
const HEADER_FRAME = 2;
/** In a header frame, the class, weight, body size and flags come before the properties. */
const PROPERTIES_START = FRAME_HEAD + 14;

function raw(model: ChannelModel | ConfirmChannel): RawConnection {
  return model.connection as unknown as RawConnection;
}

function assertShape(found: Record<string, unknown>): void {
  const missing = Object.keys(found).filter((name) => !found[name]);
  if (missing.length === 0) return;
  throw new RmqStreamError(
    'UNSUPPORTED_DEPENDENCY',
    `This connection lacks ${listNames(missing)}, which nestjs-rmq-stream needs of amqplib. Use amqplib 2.4.4, ` +
      'and have a "connect" hook return what its connect() resolves with',
  );
}

export function checkConnection(model: ChannelModel): void {
  if (!model)
    throw new RmqStreamError(
      'INVALID_OPTIONS',
      `The "connect" hook returned nothing. Return what amqplib's connect() gives`,
    );
  const it = Object(model.connection) as Partial<RawConnection>;
  assertShape({
    stream: it.stream?.destroy !== undefined,
    frameMax: typeof it.frameMax === 'number',
    heartbeat: typeof it.heartbeat === 'number',
    channels: Array.isArray(it.channels),
    recvFrame: typeof it.recvFrame === 'function',
    unparsed: Buffer.isBuffer(it.unparsed?.bytes ?? it.rest),
  });
}

export function checkPublishingChannel(channel: ConfirmChannel): void {
  const it = channel as unknown as Partial<RawChannel>;
  assertShape({
    sendMessage: typeof it.sendMessage === 'function',
    pushConfirmCallback: typeof it.pushConfirmCallback === 'function',
    buffer: typeof it.connection?.channels[it.ch!]?.buffer?.write === 'function',
  });
}

/** OpenTelemetry's amqplib instrumentation would report each release of a staged output, and each letter that is only read, as an error. */
export function untraced(channel: Channel): Channel['consume'] {
  const consume = Reflect.get(channel, 'consume') as Channel['consume'] & {
    __original?: Channel['consume'];
  };
  return (consume.__original ?? consume).bind(channel);
}

/** What the client and the broker agreed on. */
export function tuning(model: ChannelModel | ConfirmChannel): {
  frameMax: number;
  heartbeat: number;
} {
  const { frameMax, heartbeat } = raw(model);
  return { frameMax, heartbeat };
}

/** amqplib only half-closes its socket, which then stays open if the other side is gone. */
export function destroySocket(model: ChannelModel): void {
  raw(model).stream.destroy(new Error('The connection was closed'));
}

/** For connections that the user opened, where amqplib's default would delay every small write. */
export function disableNagle(model: ChannelModel): void {
  (raw(model).stream as Partial<Socket>).setNoDelay?.(true);
}

/** Gives the IDs and headers of every message on the connection their exact values. */
export function readPropertiesExactly(model: ChannelModel): void {
  const connection = raw(model);
  const recvFrame = connection.recvFrame.bind(connection);
  connection.recvFrame = () => {
    const bytes = connection.unparsed?.bytes ?? connection.rest;
    const frame = recvFrame();
    // With part of a frame in hand, amqplib reads on and calls this again.
    if (frame && bytes[0] === HEADER_FRAME && mayBeMisread(frame.fields) && hasWholeFrame(bytes))
      mendProperties(frame.fields, bytes.subarray(PROPERTIES_START));
    return frame;
  };
}

function hasWholeFrame(bytes: Buffer): boolean {
  return bytes.length > FRAME_HEAD && bytes.length > FRAME_HEAD + bytes.readUInt32BE(3);
}

/**
 * Publishes as mandatory, in few socket writes where amqplib makes one for each message. Going
 * below `publish()` also keeps OpenTelemetry's amqplib instrumentation from replacing each
 * output's trace context with whichever is active now.
 *
 * `prepare` gives an output's confirm callback, or nothing to leave that output out.
 */
export function publishAll(
  channel: ConfirmChannel,
  exchange: string,
  outputs: readonly Output[],
  prepare: (output: Output, index: number) => ((error: Error | null) => void) | undefined,
  onUnencodable: (index: number, error: unknown) => void,
): void {
  const inner = channel as unknown as RawChannel;
  const slot = inner.connection.channels[inner.ch]!;
  const { buffer } = slot;
  let chunks: Buffer[] = [];
  let bytes = 0;
  const flush = (): void => {
    if (bytes > 0) buffer.write(chunks.length === 1 ? chunks[0]! : Buffer.concat(chunks, bytes));
    chunks = [];
    bytes = 0;
  };
  slot.buffer = {
    write(chunk) {
      if (bytes + chunk.length > COALESCE_BYTES) flush();
      chunks.push(chunk);
      bytes += chunk.length;
      return true;
    },
  };
  try {
    outputs.forEach((output, index) => {
      const onConfirm = prepare(output, index);
      if (!onConfirm) return;
      const fields = {
        ticket: 0,
        exchange,
        routingKey: output.routingKey,
        mandatory: true,
        immediate: false,
      };
      try {
        inner.sendMessage(fields, writable(output.properties), output.body);
        inner.pushConfirmCallback(onConfirm);
      } catch (error) {
        onUnencodable(index, error);
      }
    });
  } finally {
    slot.buffer = buffer;
    flush();
  }
}
