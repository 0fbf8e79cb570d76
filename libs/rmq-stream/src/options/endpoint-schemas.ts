/* eslint-disable @typescript-eslint/no-explicit-any -- users' callbacks state their own value types */
import type { Channel } from 'amqplib';
import { z } from 'zod';
import { LIMITS } from '../core/limits.js';
import type { Codec, IncomingMessage, MessageProperties, Output } from '../core/message.js';
import { brokerName, callback, duration, section, shortString, table, wait } from './validate.js';

export const DEFAULT_CONNECTION = 'default';
export const DEFAULT_RETENTION = 24 * 60 * 60 * 1000;

const exchangeType = z.union([
  z.enum(['direct', 'fanout', 'topic', 'headers']),
  z.templateLiteral(['x-', z.string()]),
]);
const queueType = z.enum(['classic', 'quorum', 'stream']);
const declaration = {
  /** Default: true. */
  durable: z.boolean().optional(),
  arguments: table.optional(),
};
const queueDeclaration = z.union([
  z.literal(false),
  section({ type: queueType.optional(), ...declaration }),
]);
const sinkGuarantee = z.enum(['exactly-once', 'at-least-once']);
const partitionCount = z.int().min(1).max(LIMITS.partitions);

const shared = {
  /** A name from `connections`. */
  connection: z.string().default(DEFAULT_CONNECTION),
  /** Default: the name of the source or sink. */
  queue: brokerName.optional(),
  codec: z
    .union([
      z.enum(['json', 'text', 'bytes', 'nest']),
      z.custom<Codec<any>>((it) => Object(it) === it, 'an object with decode or encode'),
    ])
    .default('json'),
  /** Runs on a channel of its own before the library declares anything, and after reconnecting. */
  setupTopology: callback<(channel: Channel) => unknown>().optional(),
  /** Runs on each channel that the library opens to consume or publish. */
  setupChannel: callback<(channel: Channel) => unknown>().optional(),
};

export const sourceSchema = section({
  ...shared,
  /** Default: `at-least-once`. A source with state must state it. */
  guarantee: z.enum(['exactly-once', 'at-least-once', 'none']).optional(),
  /** Unacknowledged messages at most. Default: adapts to handler time and message size. */
  prefetch: z.int().min(1).max(LIMITS.prefetch).optional(),
  /** Default: use the queue as it is, or create it durable. `false` never creates. */
  declare: queueDeclaration.optional(),
  bindings: z
    .array(
      section({
        exchange: brokerName,
        routingKey: shortString.default(''),
        arguments: table.optional(),
        /** Declares the exchange. Without it the exchange must exist. */
        type: exchangeType.optional(),
      }),
    )
    .default([]),
  dedup: section({
    /** Default: the correlation ID, and a known one with another message ID is a conflict. */
    id: z
      .union([
        z.enum(['correlationId', 'messageId']),
        callback<
          (value: any, message: IncomingMessage) => string | number | bigint | Buffer | undefined
        >(),
      ])
      .optional(),
    /** Milliseconds of consuming for which an ID is kept. Default: 24 hours. */
    retention: duration.min(1000).optional(),
    /** For a known ID with other content or, without `id`, another message ID. Default: `dead-letter`. */
    onConflict: z.enum(['dead-letter', 'drop', 'handle']).optional(),
  }).optional(),
  deadLetter: section({
    /** Default: `<queue>.dead-letter`. */
    queue: brokerName.optional(),
    /** Default: use the queue as it is, or create a quorum queue. */
    declare: queueDeclaration.optional(),
    /** Default: as the handlers' sinks. */
    guarantee: sinkGuarantee.optional(),
  }).prefault({}),
  /** A quorum queue's delivery limit, if a policy sets it. Default: its argument, or 20. */
  deliveryLimit: z.int().min(1).optional(),
  /** Ends the stream at the first message for which it is true. That one is not handled. */
  endOfStream: callback<(value: any, message: IncomingMessage) => boolean>().optional(),
  /** Reads the queues `<queue>.0` to `<queue>.<partitions - 1>`, each with one owner. */
  partitions: partitionCount.optional(),
  /** Reads a stream queue. */
  stream: section({
    /** Each app that reads the stream for itself needs a name. Its replicas share that name. */
    reader: brokerName.optional(),
    /** Where to start while the store has no offset. */
    from: z.union([z.enum(['first', 'last', 'next']), z.int().min(0), z.date()]).default('first'),
    /** When retention has deleted unread messages. */
    onGap: z.enum(['stop', 'continue']).default('stop'),
  }).optional(),
});

export const sinkSchema = section({
  ...shared,
  exchange: brokerName.optional(),
  routingKey: z.union([shortString, callback<(value: any) => string>()]).optional(),
  /** Default for a queue: that of the source that feeds it. */
  guarantee: sinkGuarantee.optional(),
  properties: z
    .union([
      z.custom<MessageProperties>((it) => typeof it === 'object' && it !== null, 'an object'),
      callback<(value: any) => MessageProperties>(),
    ])
    .optional(),
  /** Default: use what exists, and create a missing queue durable. `false` never creates. */
  declare: z
    .union([
      z.literal(false),
      section({ type: z.union([queueType, exchangeType]).optional(), ...declaration }),
    ])
    .optional(),
  /** With `codec: 'nest'`: the `@EventPattern` that receives the outputs. */
  pattern: z.union([z.string(), table, callback<(value: any) => string | object>()]).optional(),
  /** Puts many outputs into each message. Only this library's sources can read them. */
  pack: z.boolean().default(false),
  /** Spreads outputs by key over the queues `<queue>.0` to `<queue>.<count - 1>`. */
  partitions: section({
    count: partitionCount,
    key: callback<(value: any) => string | number | bigint>(),
  }).optional(),
  /** The queue's `max-length`, if a policy sets it with `reject-publish`. Default: its argument. */
  maxLength: z.int().min(1).optional(),
  /** Default: `wait`, which holds the input until a binding exists. */
  onUnroutable: z.enum(['wait', 'drop']).optional(),
  /** Milliseconds after which an unroutable output becomes a dead letter. Default: never. */
  parkAfter: wait.optional(),
  /** Called for each output that the broker returns as unroutable. */
  onReturn: callback<(output: Output & { exchange: string }) => unknown>().optional(),
  /** Logs and drops outputs that the broker refuses, instead of holding the input. */
  logFailuresOnly: z.boolean().default(false),
  /** Milliseconds that `send()` waits for its confirm. */
  sendTimeout: wait.min(1).default(30_000),
});

export type SourceOptions = z.input<typeof sourceSchema>;
export type SinkOptions = z.input<typeof sinkSchema>;
export type SourceConfig = z.output<typeof sourceSchema> & { name: string; queue: string };
export type SinkConfig = z.output<typeof sinkSchema> & {
  name: string;
  /** Whether it is declared as a stream, on a connection with a `streamPort`. */
  streamed: boolean;
};
export type Declaration = SinkConfig['declare'];
