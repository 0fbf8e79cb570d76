import { crc32 } from 'node:zlib';
import { contentTypeOf, type Encoder, encoderOf } from '../codecs/codecs.js';
import { RmqStreamError } from '../core/errors.js';
import { findNonUtf8Label } from '../codecs/content.js';
import { asDelivered } from '../core/header-values.js';
import {
  type AddressedOutput,
  type Destination,
  type MessageHeaders,
  type MessageProperties,
  PERSISTENT,
} from '../core/message.js';
import { HEADERS, queuesOf } from '../core/names.js';
import { checkProperties, isShortString } from '../core/properties.js';
import { asText, digest, quote } from '../core/text.js';
import type { SinkConfig } from '../options/endpoint-schemas.js';
import { GENERATED_ID_HEADER } from '../state/identity.js';

const MAX_FILTER_VALUE_BYTES = 4096;

/** CRC-32 of the key's UTF-8 bytes, so that a producer in any language can pick the same queue. */
export function partitionOf(key: string, count: number): number {
  return crc32(key) % count;
}

/** Turns values into addressed messages for one sink. */
export class Route {
  readonly destination: Destination;
  /** Stands for the sink in derived IDs. */
  readonly tag: string;
  /** Whether each output is in one pack for good, so that its place there can be its ID. */
  readonly takesIdsFromPacks: boolean;
  encoded = 0;
  private readonly encoder: Encoder;
  private readonly contentType: string | undefined;
  private readonly queues: string[];

  constructor(
    readonly sink: SinkConfig,
    staged: boolean,
    isCheckpointedOnce = false,
  ) {
    // A codec of the user's may put the ID in the body.
    this.takesIdsFromPacks = sink.pack && isCheckpointedOnce && typeof sink.codec === 'string';
    const { name, connection, queue, exchange = '', pack } = sink;
    const partitions = sink.partitions?.count;
    this.destination = {
      sink: name,
      connection,
      exchange,
      queue,
      partitions,
      staged,
      packed: pack,
      ...(staged && exchange && sink.onUnroutable === 'drop' ? { drops: true } : {}),
      ...(sink.streamed ? { streamed: true } : {}),
    };
    this.tag = digest(name, 6);
    this.encoder = encoderOf(sink);
    this.contentType = contentTypeOf(sink);
    this.queues = queue === undefined ? [] : queuesOf(queue, partitions);
  }

  /** `headers` are the library's. The sink's properties win over them, and `own` over both. */
  encode(
    value: unknown,
    id: string | undefined,
    headers: MessageHeaders | undefined,
    own: MessageProperties | undefined,
  ): AddressedOutput {
    const properties: MessageProperties = {
      contentType: this.contentType,
      deliveryMode: PERSISTENT,
      correlationId: id,
      messageId: id,
      headers,
    };
    const configured = this.sink.properties;
    if (configured ?? own) {
      overlay(properties, typeof configured === 'function' ? configured(value) : configured);
      overlay(properties, own);
      markGeneratedMessageId(properties, id, headers?.[HEADERS.inputCorrelationId]);
      this.check(properties);
      if (this.destination.packed) properties.headers &&= asDelivered(properties.headers);
    }
    const body = this.encoder(value, properties);
    this.encoded++;
    return {
      destination: this.destination,
      routingKey: this.routingKeyOf(value),
      body,
      properties,
    };
  }

  private routingKeyOf(value: unknown): string {
    const { partitions, routingKey = '' } = this.sink;
    if (partitions) {
      const key = asText(partitions.key(value));
      if (key === undefined) throw this.invalid('partitions.key gave no string or number');
      return this.queues[partitionOf(key, partitions.count)]!;
    }
    if (typeof routingKey === 'string') return this.queues[0] ?? routingKey;
    const computed = routingKey(value);
    if (isShortString(computed)) return computed;
    throw this.invalid('routingKey must give a string of at most 255 bytes');
  }

  private check(properties: MessageProperties): void {
    checkProperties(properties);
    const { staged, packed } = this.destination;
    const { expiration, priority, headers } = properties;
    const routed = headers?.CC ?? headers?.BCC;
    const deliveryTime = headers?.['x-opt-delivery-time'];
    // The staging queue would act on these in the sink's place.
    if (staged && (expiration ?? routed ?? deliveryTime)) {
      throw this.invalid(
        `an exactly-once sink cannot carry expiration, CC, BCC or x-opt-delivery-time. Set the sink's guarantee to 'at-least-once'`,
      );
    }
    if (this.destination.streamed && routed)
      throw this.invalid('the stream protocol cannot carry CC or BCC');
    if (packed && (expiration ?? routed ?? priority ?? deliveryTime)) {
      throw this.invalid(
        'the broker cannot see expiration, priority, CC, BCC or x-opt-delivery-time inside a pack',
      );
    }
    if (!isValidFilterValue(headers?.['x-stream-filter-value'])) {
      throw this.invalid(
        `the header x-stream-filter-value must be a string of at most ${MAX_FILTER_VALUE_BYTES} bytes`,
      );
    }
    const writesText = this.sink.codec !== 'bytes' && typeof this.sink.codec === 'string';
    const other = writesText ? findNonUtf8Label(properties) : undefined;
    if (other !== undefined) {
      throw this.invalid(
        `its codec writes plain UTF-8, but the properties declare ${quote(other)}`,
      );
    }
  }

  private invalid(text: string): RmqStreamError {
    return new RmqStreamError('INVALID_OUTPUT', `Sink ${quote(this.sink.name)}: ${text}.`);
  }
}

/**
 * A caller who states only the correlation ID makes it the message's identity, so the next source must
 * ignore the `generatedId` in `messageId`. A correlation ID that is forwarded from the input is
 * different: it may name a conversation, in which only `messageId` distinguishes the messages.
 */
function markGeneratedMessageId(
  properties: MessageProperties,
  generatedId: string | undefined,
  inputCorrelationId: unknown,
): void {
  const { correlationId, messageId } = properties;
  const isOnlyStatedId = correlationId !== generatedId && messageId === generatedId;
  const isForwarded = correlationId === inputCorrelationId;
  if (isOnlyStatedId && !isForwarded) {
    overlay(properties, { headers: { [GENERATED_ID_HEADER]: generatedId ?? true } });
  }
}

/** A stream closes the publishing channel for any other value, each time that the output is sent again. */
function isValidFilterValue(value: unknown): boolean {
  return (
    value === undefined ||
    (typeof value === 'string' && Buffer.byteLength(value) <= MAX_FILTER_VALUE_BYTES)
  );
}

function overlay(base: MessageProperties, over: MessageProperties | undefined): void {
  for (const [name, value] of Object.entries(over ?? {}) as [string, unknown][]) {
    if (value === undefined) continue;
    const merges = name === 'headers' && typeof value === 'object' && !Array.isArray(value);
    Reflect.set(base, name, merges ? { ...base.headers, ...value } : value);
  }
}
