import * as zlib from 'node:zlib';
import rhea from 'rhea';
import { RmqStreamError } from '../core/errors.js';
import { type Inflater, unzstd } from '../core/inflater.js';
import { LIMITS, MIB } from '../core/limits.js';
import type { MessageProperties } from '../core/message.js';
import { describe, isGarbled, quote } from '../core/text.js';

/** `unzipSync` reads both gzip and zlib. */
const INFLATERS = new Map<string, Inflater | undefined>([
  ['gzip', zlib.unzipSync],
  ['x-gzip', zlib.unzipSync],
  ['deflate', zlib.unzipSync],
  ['br', zlib.brotliDecompressSync],
]);
/** What the text codecs read besides. A custom codec may be undoing these itself. */
const TEXT_INFLATERS = new Map<string, Inflater | undefined>([
  ['application/x-gzip', zlib.unzipSync],
  ['application/x-brotli', zlib.brotliDecompressSync],
  ...['zstd', 'application/zstd'].map((name) => [name, unzstd] as const),
  ...['zip', 'bzip2', 'compress', 'lz4', 'snappy', 'xz'].map((name) => [name, undefined] as const),
]);
/** Charsets that `TextDecoder` lacks, and whose bytes can be valid UTF-8 with another meaning. */
const UNSUPPORTED_CHARSET = /^(utf-?(7|32)|ucs-?4|iso-?2022|hz-?gb)/;
const MAX_CACHED_LABELS = 256;
/** The result of `findCharset` by label, since `TextDecoder` reports an unknown label by a slow exception. */
const charsetCache = new Map<string, string | undefined>();

/** How Python, Java and .NET spell the charsets that have another label on the web. */
const SPELLINGS: readonly (readonly [RegExp, string])[] = [
  [/^(utf-?8(-sig)?|cp65001)$/, 'utf-8'],
  [/^utf-?16-?([lb]e)?$/, 'utf-16$1'],
  [/^latin-(\d)$/, 'latin$1'],
  [/^(?:cp|ms)-?(125\d|874)$/, 'windows-$1'],
  [/^(cp|ms)932$/, 'shift-jis'],
];

const utf8 = new TextDecoder('utf-8', { fatal: true });

export function undecodable(text: string): RmqStreamError {
  return new RmqStreamError('UNDECODABLE', text);
}

/** Spring and Celery put a charset in `contentEncoding`, alone or as in `gzip:UTF-8`. */
function encodings({ contentEncoding = '' }: MessageProperties): string[] {
  return contentEncoding.toLowerCase().split(/\s*[,:]\s*/);
}

function inflateWith(inflater: Inflater | undefined, name: string, bytes: Buffer): Buffer {
  if (!inflater) {
    const newer = name.endsWith('zstd') ? 'Use Node 22.15 or later, have' : 'Have';
    throw undecodable(
      `The body is compressed with ${quote(name)}, which cannot be read here. ${newer} the producer use gzip, or give the source a codec of your own.`,
    );
  }
  try {
    return inflater(bytes, { maxOutputLength: LIMITS.inflatedBytes });
  } catch (error) {
    throw undecodable(
      (error as NodeJS.ErrnoException).code === 'ERR_BUFFER_TOO_LARGE'
        ? `The body inflates past the limit of ${LIMITS.inflatedBytes / MIB} MiB. Send less in one message.`
        : `The body is declared as ${name}, but is not: ${describe(error)}.`,
    );
  }
}

/** Undoes the compression that the properties declare. */
export function inflate(
  body: Buffer,
  properties: MessageProperties,
  inflaters = INFLATERS,
): Buffer {
  if (!properties.contentEncoding) return body;
  return encodings(properties).reduceRight(
    (bytes, name) => (inflaters.has(name) ? inflateWith(inflaters.get(name), name, bytes) : bytes),
    body,
  );
}

/** The properties that describe a body once it is inflated. */
export function withoutCompression(properties: MessageProperties): MessageProperties {
  const rest = encodings(properties).filter((name) => !INFLATERS.has(name));
  return { ...properties, contentEncoding: rest.join(',') || undefined };
}

/** Returns `properties` without the charset, compression and AMQP 1.0 framing of the original body. */
export function withPlainBody(properties: MessageProperties): MessageProperties {
  const { contentType, headers, type } = properties;
  return {
    ...properties,
    contentType: contentType?.replace(/\s*;\s*charset\s*=[^;]*/gi, ''),
    contentEncoding: undefined,
    type: type === 'amqp-1.0' ? undefined : type,
    headers: { ...headers, compression: undefined },
  };
}

/** The broker passes an AMQP 1.0 body on in that protocol's own encoding, unless it is one section of bytes. */
function openAmqpValue(body: Buffer): Buffer | string {
  let value: unknown;
  try {
    value = rhea.message.decode(body).body;
  } catch (error) {
    throw undecodable(`The body is declared as AMQP 1.0, but is not: ${describe(error)}.`);
  }
  if (typeof value === 'string' && !isGarbled(value)) return value;
  if (Buffer.isBuffer(value)) return value;
  throw undecodable(
    'The body is an AMQP 1.0 value that is neither text nor bytes. Have the producer send a string or one data section, or give the source a codec of your own.',
  );
}

function isCompression(label: string): boolean {
  return INFLATERS.has(label) || TEXT_INFLATERS.has(label);
}

/** The labels that may name a charset, in order of precedence. */
function getCharsetLabels(properties: MessageProperties): string[] {
  const { contentType, contentEncoding } = properties;
  const declared = contentType?.includes(';')
    ? /;\s*charset\s*=\s*"?([^\s";]+)/i.exec(contentType)?.[1]
    : undefined;
  const labels = contentEncoding
    ? encodings(properties).filter((name) => !isCompression(name))
    : [];
  return declared === undefined ? labels : [declared, ...labels];
}

function resolveCharset(label: string): string | undefined {
  const name = SPELLINGS.reduce(
    (text, [spelling, meant]) => text.replace(spelling, meant),
    label.toLowerCase().replaceAll('_', '-'),
  );
  try {
    const { encoding } = new TextDecoder(name);
    // `TextDecoder` assumes little-endian, which the label does not state.
    return name === 'utf-16' ? name : encoding;
  } catch {
    return UNSUPPORTED_CHARSET.test(name) ? name : undefined;
  }
}

/** Returns the canonical name of the charset that `label` names, or `undefined` if it names none. */
function findCharset(label: string): string | undefined {
  if (!charsetCache.has(label)) {
    if (charsetCache.size >= MAX_CACHED_LABELS) {
      charsetCache.clear();
    }
    charsetCache.set(label, resolveCharset(label));
  }
  return charsetCache.get(label);
}

/** Returns the first label in `properties` that names a compression, or a charset other than UTF-8. */
export function findNonUtf8Label(properties: MessageProperties): string | undefined {
  const isOtherCharset = (label: string): boolean => (findCharset(label) ?? 'utf-8') !== 'utf-8';
  return (
    encodings(properties).find(isCompression) ?? getCharsetLabels(properties).find(isOtherCharset)
  );
}

function createDecoder(charset: string, bytes: Buffer): InstanceType<typeof TextDecoder> {
  let label = charset;
  if (label === 'utf-16' && bytes.length > 0) {
    const order = { fffe: 'le', feff: 'be' }[bytes.toString('hex', 0, 2)];
    if (!order)
      throw undecodable(
        `The body is declared as UTF-16 and has no byte order mark, so it can be read in two ways. Have the producer state "utf-16le" or "utf-16be".`,
      );
    label += order;
  }
  try {
    return new TextDecoder(label, { fatal: true });
  } catch {
    throw undecodable(
      `The message's charset ${quote(charset)} is not supported. Have the producer send UTF-8, or use codec: 'bytes'.`,
    );
  }
}

/** Decodes in the first charset that a label names, or else as UTF-8, and drops a byte order mark. */
export function decodeText(body: Buffer, properties: MessageProperties): string {
  const opened = properties.type === 'amqp-1.0' ? openAmqpValue(body) : body;
  if (typeof opened === 'string') return opened;
  let bytes = inflate(opened, properties, TEXT_INFLATERS);
  // This is where kombu states it.
  const compression = properties.headers?.compression;
  if (typeof compression === 'string' && compression.startsWith('application/'))
    bytes = inflateWith(TEXT_INFLATERS.get(compression), compression, bytes);

  const labels = getCharsetLabels(properties);
  const declaredCharset = labels.map(findCharset).find((name) => name !== undefined);
  const charset = declaredCharset ?? 'utf-8';
  const decoder = charset === 'utf-8' ? utf8 : createDecoder(charset, bytes);
  try {
    // Without `stream`, some Node releases read windows-1252 as Latin-1 and garble the euro sign.
    return decoder === utf8
      ? utf8.decode(bytes)
      : decoder.decode(bytes, { stream: true }) + decoder.decode();
  } catch (error) {
    const [unknownLabel] = declaredCharset ? [] : labels;
    const hint = unknownLabel
      ? `, and its label ${quote(unknownLabel)} is no known charset or compression`
      : '';
    throw undecodable(
      `The body cannot be read as ${quote(charset)} text (${describe(error)})${hint}. Have the producer ` +
        `state the charset in contentType, or use codec: 'bytes'.`,
    );
  }
}
