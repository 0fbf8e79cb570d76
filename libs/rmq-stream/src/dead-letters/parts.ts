// A letter that cannot be one message travels in parts: slices of its body, then its properties.
import type { Delivery } from '../core/broker.js';
import { MIB } from '../core/limits.js';
import { type MessageProperties, type Output, PERSISTENT } from '../core/message.js';
import { checkProperties } from '../core/properties.js';
import { deserialize, serialize } from '../core/serial.js';
import { clip } from '../core/text.js';
import {
  type DeadLetter,
  letterHeaders,
  PREFIX,
  readLetter,
  SEQUENCE_HEADER,
  writeLetter,
} from './letter.js';

const PART = `${PREFIX}part`;
const PARTS = `${PREFIX}parts`;
const BODY_BYTES = `${PREFIX}body-bytes`;
/** The default limit of RabbitMQ 4. */
const PART_BYTES = 16 * MIB;

/** The messages that carry a letter: one, unless its properties cannot be published. */
export function messagesOf(letter: DeadLetter, queue: string): Output[] {
  const whole = writeLetter(letter, queue);
  try {
    checkProperties(whole.properties);
    return [whole];
  } catch {
    return split(letter, queue, PART_BYTES);
  }
}

/** Cuts up a letter that the broker would not take. Gives nothing for what is a part already. */
export function splitRefused(
  { body, properties, routingKey }: Output,
  sizeLimit = PART_BYTES,
): Output[] {
  if (properties.headers?.[PART] !== undefined) return [];
  const envelope = { exchange: '', routingKey, redelivered: false };
  const letter = readLetter({ body, properties, envelope }, '');
  return split(letter, routingKey, sizeLimit, properties.headers?.[SEQUENCE_HEADER]);
}

/** `sequence` is the dead letter's `SEQUENCE_HEADER`, if it has been written before. */
function split(letter: DeadLetter, routingKey: string, size: number, sequence?: unknown): Output[] {
  const slices = [letter.body, packProperties(letter.properties)].flatMap((bytes) =>
    Array.from({ length: Math.ceil(bytes.length / size) }, (_, at) =>
      bytes.subarray(at * size, (at + 1) * size),
    ),
  );
  const details = letterHeaders({ ...letter, error: clip(letter.error, 500), stack: undefined });
  return slices.map((body, index) => {
    const headers = {
      ...details,
      [SEQUENCE_HEADER]: sequence ?? details[SEQUENCE_HEADER],
      [PART]: index,
      [PARTS]: slices.length,
      [BODY_BYTES]: letter.body.length,
    };
    return { routingKey, body, properties: { deliveryMode: PERSISTENT, headers } };
  });
}

export function packProperties(properties: MessageProperties): Buffer {
  try {
    return serialize(properties);
  } catch {
    // Tables nested thousands deep overflow the encoder's stack. The body must be kept regardless.
    return serialize({
      ...properties,
      headers: { [`${PREFIX}headers`]: 'nested too deep to keep' },
    });
  }
}

/** Puts letters together from the deliveries of a dead-letter queue. */
export class Assembler {
  private readonly incomplete = new Map<string, Delivery[]>();

  constructor(private readonly sourceQueue: string) {}

  /** The parts of letters that are not whole. */
  get unfinished(): Delivery[] {
    return [...this.incomplete.values()].flat();
  }

  /** Gives a letter and its deliveries once it is whole. */
  add(delivery: Delivery): { letter: DeadLetter; deliveries: Delivery[] } | undefined {
    const { content: body, properties, fields: envelope } = delivery;
    const letter = readLetter({ body, properties, envelope }, this.sourceQueue);
    const { [PARTS]: count, [BODY_BYTES]: bodyBytes } = properties.headers ?? {};
    if (typeof count !== 'number') return { letter, deliveries: [delivery] };

    const group = `${letter.id} ${count}`;
    const deliveries = [...(this.incomplete.get(group) ?? []), delivery];
    // Parts are published at least once, so one may come twice.
    const slices = new Map(deliveries.map((it) => [it.properties.headers![PART], it.content]));
    this.incomplete.set(group, deliveries);
    if (slices.size < count) return undefined;
    this.incomplete.delete(group);
    const bytes = Buffer.concat(Array.from({ length: count }, (_, index) => slices.get(index)!));
    const original = deserialize<MessageProperties>(bytes.subarray(Number(bodyBytes)));
    return {
      letter: { ...letter, body: bytes.subarray(0, Number(bodyBytes)), properties: original },
      deliveries,
    };
  }
}
