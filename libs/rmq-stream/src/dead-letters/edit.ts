// Replaces the body of a dead letter with one that its source can read.
import { contentTypeOf, decoderOf, encoderOf, readNestPattern } from '../codecs/codecs.js';
import { withPlainBody } from '../codecs/content.js';
import { isRecordBatch } from '../codecs/packs.js';
import { misuse, type RmqStreamError } from '../core/errors.js';
import type { IncomingMessage, MessageProperties } from '../core/message.js';
import { describe, quote } from '../core/text.js';
import type { SourceConfig } from '../options/endpoint-schemas.js';
import type { DeadLetter } from './letter.js';

/** The new content of a dead letter: a value for the source's codec, or bytes. */
export type Replacement = { readonly value: unknown } | { readonly body: Uint8Array };

/** What an edit replaces. */
export type DeadLetterContent = Pick<DeadLetter, 'body' | 'properties'>;

/** Throws `INVALID_USE` if the body of `deadLetter` has one of the library's own formats. */
export function assertEditable(deadLetter: DeadLetter): void {
  if (deadLetter.kind === 'firing') {
    throw refuseEdit(deadLetter, 'it is a timer or a window. Replay it without "value" or "body"');
  }
  if (isRecordBatch(deadLetter.properties)) {
    throw refuseEdit(
      deadLetter,
      'it is a pack or a Spring batch of several records. Publish the corrected records, and discard it',
    );
  }
}

/** Returns `body` with properties that describe it as plain, whatever the original body was. */
export function replaceBody({ properties }: DeadLetter, body: Uint8Array): DeadLetterContent {
  return { body: Buffer.from(body), properties: withPlainBody(properties) };
}

/** Returns the body and properties to replay. Throws `INVALID_USE` if `source` could not read them. */
export function editDeadLetter(
  deadLetter: DeadLetter,
  replacement: Replacement,
  source: SourceConfig,
): DeadLetterContent {
  const content =
    'body' in replacement
      ? replaceBody(deadLetter, replacement.body)
      : encodeValue(deadLetter, replacement.value, withPlainBody(deadLetter.properties), source);
  // An output is replayed to its sink, whose consumers are unknown here.
  if (deadLetter.kind === 'message') {
    assertDecodable({ ...deadLetter, ...content }, source);
  }
  return content;
}

function encodeValue(
  deadLetter: DeadLetter,
  value: unknown,
  plainProperties: MessageProperties,
  { name, codec }: SourceConfig,
): DeadLetterContent {
  if (deadLetter.kind === 'output') {
    throw refuseEdit(
      deadLetter,
      `it is an output, and "value" is encoded with the source's codec. Pass the bytes as "body"`,
    );
  }
  if (typeof codec !== 'string' && !codec.encode) {
    throw refuseEdit(deadLetter, `sources.${name}.codec has no encode(). Pass the bytes as "body"`);
  }
  const pattern = codec === 'nest' ? readNestPattern(toMessage(deadLetter)) : undefined;
  if (codec === 'nest' && pattern === undefined) {
    throw refuseEdit(
      deadLetter,
      'its body has no Nest pattern to keep. Pass the JSON of { pattern, data } as "body"',
    );
  }
  // These two codecs write any media type, so the original one is the more specific.
  const keepsMediaType = codec === 'text' || codec === 'bytes';
  const contentType = keepsMediaType
    ? (plainProperties.contentType ?? contentTypeOf({ codec }))
    : (contentTypeOf({ codec }) ?? plainProperties.contentType);
  const properties = { ...plainProperties, contentType };
  try {
    const payload = codec === 'nest' ? { pattern, data: value } : value;
    return { body: encoderOf({ codec })(payload, properties), properties };
  } catch (error) {
    throw refuseEdit(deadLetter, `"value" cannot be encoded (${describe(error)})`);
  }
}

function assertDecodable(deadLetter: DeadLetter, source: SourceConfig): void {
  try {
    decoderOf(source)(toMessage(deadLetter));
  } catch (error) {
    throw refuseEdit(
      deadLetter,
      `source ${quote(source.name)} could not decode the new body (${describe(error)})`,
    );
  }
}

function toMessage({ body, properties, exchange, routingKey }: DeadLetter): IncomingMessage {
  return { body, properties, envelope: { exchange, routingKey, redelivered: false } };
}

function refuseEdit({ id }: DeadLetter, reason: string): RmqStreamError {
  return misuse(`The dead letter ${quote(id)} was not replayed and is unchanged: ${reason}.`);
}
