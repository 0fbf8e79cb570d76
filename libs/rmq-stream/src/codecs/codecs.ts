import { isUint8Array } from 'node:util/types';
import { RmqStreamError } from '../core/errors.js';
import type { Codec, IncomingMessage, MessageProperties } from '../core/message.js';
import type { SinkConfig, SourceConfig } from '../options/endpoint-schemas.js';
import { patternText } from '../options/handler-schema.js';
import { decodeText, inflate, undecodable } from './content.js';
import { parseJson, stringifyJson } from './json.js';

function wrongType(codec: string, expected: string, value: unknown): RmqStreamError {
  return new RmqStreamError(
    'INVALID_OUTPUT',
    `The ${codec} codec needs ${expected}, and got a value of type ${typeof value}.`,
  );
}

const json: Required<Codec> = {
  contentType: 'application/json',
  decode: (body, { properties }) => parseJson(decodeText(body, properties)),
  encode: (value) => Buffer.from(stringifyJson(value)),
};

const text: Required<Codec> = {
  contentType: 'text/plain; charset=utf-8',
  decode: (body, { properties }) => decodeText(body, properties),
  encode(value) {
    if (typeof value !== 'string') throw wrongType('text', 'a string', value);
    return Buffer.from(value);
  },
};

const bytes: Required<Codec> = {
  contentType: 'application/octet-stream',
  // Both are copies: a retry or dead letter needs the input as it came, and a caller may reuse
  // its buffer before the checkpoint publishes it.
  decode: (body) => Buffer.from(body),
  encode(value) {
    if (!isUint8Array(value)) throw wrongType('bytes', 'a Buffer or Uint8Array', value);
    return Buffer.from(value);
  },
};

const BUILT_IN = { json, text, bytes, nest: json };

export interface Decoded {
  readonly value: unknown;
  /** What `match` is compared with: the Nest pattern, or else the routing key. */
  readonly subject: string;
}

export type Decoder = (message: IncomingMessage) => Decoded;
export type Encoder = (value: unknown, properties: MessageProperties) => Buffer;

function openNestPacket(packet: unknown): Decoded {
  const { pattern, data, id } = Object(packet) as Record<string, unknown>;
  if (pattern === undefined) {
    throw undecodable(`The body has no "pattern". For bare JSON, use codec: 'json'.`);
  }
  if (id !== undefined) {
    throw undecodable(
      'This is a request from ClientProxy.send(). Streams do not reply; use emit().',
    );
  }
  return { value: data, subject: patternText(pattern) };
}

/** Returns the `pattern` of a Nest message, or `undefined` if it has none or is not JSON. */
export function readNestPattern(message: IncomingMessage): unknown {
  try {
    const packet = json.decode(inflate(message.body, message.properties), message);
    return (Object(packet) as Record<string, unknown>).pattern;
  } catch {
    return undefined;
  }
}

function codecOf({ codec }: Pick<SourceConfig, 'codec'>): Required<Codec> {
  return typeof codec === 'string' ? BUILT_IN[codec] : (codec as Required<Codec>);
}

export function decoderOf(source: Pick<SourceConfig, 'codec'>): Decoder {
  const codec = codecOf(source);
  return (message) => {
    const value = codec.decode(inflate(message.body, message.properties), message);
    if (source.codec === 'nest') return openNestPacket(value);
    if (value instanceof Promise) throw undecodable('A codec must decode without a promise.');
    return { value, subject: message.envelope.routingKey };
  };
}

export function contentTypeOf(sink: Pick<SinkConfig, 'codec'>): string | undefined {
  return codecOf(sink).contentType;
}

export function encoderOf(sink: Pick<SinkConfig, 'codec' | 'pattern'>): Encoder {
  const codec = codecOf(sink);
  const { pattern } = sink;
  return (value, properties) => {
    const payload =
      pattern === undefined
        ? value
        : { pattern: typeof pattern === 'function' ? pattern(value) : pattern, data: value };
    const body: unknown = codec.encode(payload, properties);
    if (!isUint8Array(body)) throw wrongType('custom', 'to return a Buffer or Uint8Array', body);
    return typeof sink.codec === 'string' ? (body as Buffer) : Buffer.from(body);
  };
}
