import { newerFormat } from '../core/errors.js';
import {
  type IncomingMessage,
  type MessageHeaders,
  type MessageProperties,
  type Output,
  PERSISTENT,
} from '../core/message.js';
import { HEADERS } from '../core/names.js';
import { deserialize, serialize } from '../core/serial.js';
import { clip, digest } from '../core/text.js';

const LETTER_FORMAT = 1;
export const PREFIX = 'rmq-stream-dead-';

/** Orders the dead letters that one process writes with the same `failedAt`. */
export const SEQUENCE_HEADER = `${PREFIX}sequence`;

let lastSequence = 0;

export const REASONS = [
  'handler-failed',
  'timeout',
  'undecodable',
  'invalid',
  'forbidden',
  'unmatched',
  'missing-id',
  'id-conflict',
  'crash-loop',
  'late',
  'commit-failed',
  'unpublishable',
  'undeliverable',
  'unknown',
] as const;

export type DeadLetterReason = (typeof REASONS)[number];

export interface DeadLetter {
  /** Names this letter, for replay. The message's own IDs are in `properties`. */
  readonly id: string;
  /** An input; an output that was parked; or a timer or window whose method failed. */
  readonly kind: 'message' | 'output' | 'firing';
  readonly reason: DeadLetterReason;
  readonly error: string;
  readonly stack?: string;
  readonly attempts: number;
  /** How often this message has become a dead letter, replays included. */
  readonly deaths: number;
  /** ISO 8601. */
  readonly failedAt: string;
  /** The source queue. */
  readonly queue: string;
  /** The source's `stream.reader`. */
  readonly reader?: string;
  /** For an input, where it was published. For an output, where it was to go. */
  readonly exchange: string;
  readonly routingKey: string;
  /** For an output whose sink is not on the source's connection. */
  readonly connection?: string;
  readonly body: Buffer;
  readonly properties: MessageProperties;
}

const FIELDS = {
  id: 'id',
  kind: 'kind',
  reason: 'reason',
  error: 'error',
  stack: 'stack',
  attempts: 'attempts',
  deaths: 'deaths',
  failedAt: 'failed-at',
  queue: 'queue',
  reader: 'reader',
  exchange: 'exchange',
  routingKey: 'routing-key',
  connection: 'connection',
} as const;

/** Headers that the broker or this library acts on, or rewrites on the way to a queue. */
const ACTIVE_HEADER =
  /^(B?CC$|x-death$|x-(first|last)-death-|x-(delivery|acquired)-count$|x-stream-offset$|x-opt-delivery-time$|rmq-stream-(dead-|stage$|replay$))/;

/** What must not travel on a republished message: it could expire, be refused, or be copied. */
export type SetAside = Pick<
  MessageProperties,
  'expiration' | 'userId' | 'deliveryMode' | 'headers'
>;

function disarm(original: MessageProperties): { safe: MessageProperties; aside: SetAside } {
  const { expiration, userId, deliveryMode, headers = {}, ...rest } = original;
  const pick = (active: boolean): MessageHeaders =>
    Object.fromEntries(
      Object.entries(headers).filter(([name]) => ACTIVE_HEADER.test(name) === active),
    );
  return {
    safe: { ...rest, deliveryMode: PERSISTENT, headers: pick(false) },
    aside: { expiration, userId, deliveryMode, headers: pick(true) },
  };
}

function restore(carried: MessageProperties, aside: SetAside | undefined): MessageProperties {
  const { safe } = disarm(carried);
  const headers = { ...safe.headers, ...aside?.headers };
  return { ...safe, deliveryMode: undefined, ...aside, headers };
}

export function letterHeaders(letter: DeadLetter): MessageHeaders {
  const headers: MessageHeaders = { [`${PREFIX}format`]: LETTER_FORMAT };
  for (const [field, name] of Object.entries(FIELDS)) {
    headers[PREFIX + name] = letter[field as keyof typeof FIELDS];
  }
  headers[`${PREFIX}error`] = clip(letter.error, 2000);
  headers[`${PREFIX}stack`] = letter.stack && clip(letter.stack, 3000);
  headers[SEQUENCE_HEADER] = ++lastSequence;
  return headers;
}

/** The letter as one message: the original, with the details in headers. */
export function writeLetter(letter: DeadLetter, routingKey: string): Output {
  const { safe, aside } = disarm(letter.properties);
  const headers = { ...safe.headers, ...letterHeaders(letter), [`${PREFIX}original`]: aside };
  return { routingKey, body: letter.body, properties: { ...safe, headers } };
}

/** A message that something else put in the queue reads as a letter with the reason `unknown`. */
export function readLetter(
  { body, properties, envelope }: IncomingMessage,
  sourceQueue: string,
): DeadLetter {
  const { headers = {} } = properties;
  const format = headers[`${PREFIX}format`];
  if (format === undefined) {
    const { exchange, routingKey } = envelope;
    const id = `0.${digest(serialize([properties.messageId, properties.correlationId, body]), 22)}`;
    const blank = { error: '', attempts: 0, deaths: 0, failedAt: '' };
    return {
      id,
      kind: 'message',
      reason: 'unknown',
      ...blank,
      queue: sourceQueue,
      exchange,
      routingKey,
      body,
      properties,
    };
  }
  // The management page sends every header as text.
  if (Number(format) !== LETTER_FORMAT) throw newerFormat('A dead letter', format, LETTER_FORMAT);
  const details = Object.entries(FIELDS).map(([field, name]) => [field, headers[PREFIX + name]]);
  const aside = headers[`${PREFIX}original`] as SetAside | undefined;
  return {
    ...Object.fromEntries(details),
    body,
    properties: restore(properties, aside),
  } as DeadLetter;
}

/** What a replayed message says about the letter that it came from. */
export interface ReplayMark {
  readonly format: number;
  readonly id: string;
  readonly kind: DeadLetter['kind'];
  readonly deaths: number;
  readonly exchange: string;
  readonly routingKey: string;
  readonly reader: string | undefined;
  readonly original: SetAside;
}

/** For a timer that is to run again without having been a letter. */
export function firingMark(id: string): ReplayMark {
  return {
    format: LETTER_FORMAT,
    id,
    kind: 'firing',
    deaths: 0,
    exchange: '',
    routingKey: '',
    reader: undefined,
    original: {},
  };
}

export function writeReplay(letter: DeadLetter): Output {
  const { id, kind, deaths, exchange, routingKey, body } = letter;
  if (kind === 'output') return { routingKey, body, properties: letter.properties };
  const { safe, aside } = disarm(letter.properties);
  const mark: ReplayMark = {
    format: LETTER_FORMAT,
    // Dedup may go by it, and two like messages of another program's have the same one.
    id: deaths === 0 ? (letter.properties.messageId ?? letter.properties.correlationId ?? '') : id,
    kind,
    deaths,
    exchange,
    routingKey,
    reader: letter.reader,
    original: aside,
  };
  // As text, since a stream queue drops headers that are tables and garbles those that are bytes.
  const headers = { ...safe.headers, [HEADERS.replay]: serialize(mark).toString('base64') };
  return { routingKey: letter.queue, body, properties: { ...safe, headers } };
}

const QUEUE_HEADER = `${PREFIX}queue`;

/** Whether it is a whole letter of this queue, which someone has moved back as it is. */
function isMovedBack({ properties: { headers } }: IncomingMessage, queue: string): boolean {
  return (
    headers?.[QUEUE_HEADER] === queue &&
    headers[`${PREFIX}format`] !== undefined &&
    headers[`${PREFIX}part`] === undefined
  );
}

/** Gives a message that was replayed or moved back to `queue` as it first arrived. */
export function readReplay(
  message: IncomingMessage,
  queue: string,
): { message: IncomingMessage; mark: ReplayMark } | undefined {
  if (isMovedBack(message, queue)) {
    const {
      id,
      kind = 'message',
      deaths,
      exchange = '',
      routingKey = queue,
      reader,
      body,
      properties,
    } = readLetter(message, queue);
    const mark = {
      format: LETTER_FORMAT,
      id,
      kind,
      deaths: Number(deaths) || 1,
      exchange,
      routingKey,
      reader,
      original: {},
    };
    return {
      message: {
        body,
        properties,
        envelope: { exchange, routingKey, redelivered: message.envelope.redelivered },
      },
      mark,
    };
  }
  const text = message.properties.headers?.[HEADERS.replay];
  if (typeof text !== 'string') return undefined;
  const mark = deserialize<ReplayMark>(Buffer.from(text, 'base64'));
  if (mark.format !== LETTER_FORMAT)
    throw newerFormat('A replayed message', mark.format, LETTER_FORMAT);
  const { exchange, routingKey } = mark;
  const envelope = { exchange, routingKey, redelivered: message.envelope.redelivered };
  return {
    message: {
      body: message.body,
      properties: restore(message.properties, mark.original),
      envelope,
    },
    mark,
  };
}
