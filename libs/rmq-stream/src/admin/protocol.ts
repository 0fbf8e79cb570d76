// The admin messages that replicas and the CLI exchange through the broker. Any broker user may read or publish them.
//
//   client  -> all replicas  hello      the client's nonce
//   replica -> client        challenge  the replica's nonce, and a proof for each secret that it knows
//   client  -> replica       request    encrypted, and sent only if a proof is valid
//   replica -> client        response   encrypted
import { z } from 'zod';

/** The version of the admin messages. Version 1 has no authentication. */
export const ADMIN_FORMAT = 2;

/** A source is identified by its scope: its queue, with the reader's name for a stream. */
export const questionSchema = z.discriminatedUnion('about', [
  z.object({ about: z.literal('sources'), scopes: z.array(z.string()), withDetails: z.boolean() }),
  z.object({ about: z.literal('key'), scope: z.string(), key: z.string() }),
  z.object({ about: z.literal('store'), home: z.string() }),
  z.object({ about: z.literal('pause'), scope: z.string(), isPaused: z.boolean() }),
]);

/** The plaintext of a request. */
export type Question = z.output<typeof questionSchema>;

/** The plaintext of a response, or the reason why a replica gave none. */
export interface Answer<T> {
  readonly value?: T | undefined;
  readonly error?: string | undefined;
  /** Set if the replica was not sent the request, since it could not be authenticated. */
  readonly isUnauthenticated?: boolean;
}

/** The fields that every version has. */
const envelopeSchema = z.object({
  format: z.int(),
  /** Replies go only to an admin queue, so that no message can make a replica publish to a user's queue. */
  from: z.string().max(255).includes('.rmq-stream.admin.'),
  /** Correlates the messages of one request. */
  number: z.int(),
  kind: z.string(),
  /** Marks the version 1 message with which a client detects replicas that ignore later versions. */
  isVersionProbe: z.boolean().optional(),
});

const nonce = z.string().max(64);
const bodySchema = z.discriminatedUnion('kind', [
  z.object({ kind: z.literal('hello'), nonce }),
  z.object({ kind: z.literal('challenge'), nonce, proofs: z.array(z.string()).max(8) }),
  z.object({ kind: z.literal('request'), nonce, payload: z.string() }),
  z.object({ kind: z.literal('response'), payload: z.string() }),
  z.object({ kind: z.literal('unsupported-format') }),
]);

/** The fields of a message that depend on its kind. */
export type MessageBody = z.output<typeof bodySchema>;

/** A received message. */
export interface AdminMessage extends z.output<typeof envelopeSchema> {
  /** `undefined` if `format` is not {@link ADMIN_FORMAT}. */
  readonly body: MessageBody | undefined;
}

/** Publishes a message to the admin queue `queue`. */
export type SendMessage = (queue: string, number: number, fields: MessageFields) => Promise<void>;

/** What a sender states: a body of this version, or the fields of a version 1 message. */
export type MessageFields = MessageBody | { readonly format: 1; readonly [field: string]: unknown };

/** Returns `undefined` if `content` is not a well-formed admin message. Never throws. */
export function decodeMessage(content: Buffer): AdminMessage | undefined {
  try {
    const json: unknown = JSON.parse(content.toString());
    const envelope = envelopeSchema.parse(json);
    const body = envelope.format === ADMIN_FORMAT ? bodySchema.parse(json) : undefined;
    return { ...envelope, body };
  } catch {
    return undefined;
  }
}

/** Returns the message's bytes. `from` is the sender's queue. */
export function encodeMessage(from: string, number: number, fields: MessageFields): Buffer {
  return Buffer.from(JSON.stringify({ format: ADMIN_FORMAT, from, number, ...fields }));
}
