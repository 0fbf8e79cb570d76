// A correlation ID may name a whole conversation. This file finds what identifies one message of it.
import { parseRecordId } from '../codecs/packs.js';
import type { MessageProperties } from '../core/message.js';
import { asText, digest } from '../core/text.js';

/**
 * Distinguishes messages that share a correlation ID and their content. It is a hash of the
 * message's other IDs, or `NO_OWN_ID`.
 */
export type Identity = string;

/** The identity of a message that has no ID other than its correlation ID. */
export const NO_OWN_ID: Identity = '';

/**
 * Marks a message whose sender chose the correlation ID as its only ID, and left `messageId` to this
 * library. The value is that `messageId`, so that a copied header does not apply to another message.
 * It is `true` for a record that takes its `messageId` from its pack.
 */
export const GENERATED_ID_HEADER = 'rmq-stream-generated-id';

const IDENTITY_LENGTH = 11;

/** The headers in which frameworks identify a message. Stored identities depend on these names and their order. */
const ID_HEADERS = [
  'NServiceBus.MessageId',
  // Rebus.
  'rbs2-msg-id',
  // Spring Messaging and Celery.
  'id',
  // CloudEvents in binary mode, with the prefix of each binding. An event's ID is unique within its source.
  'cloudEvents_id',
  'cloudEvents_source',
  'cloudEvents:id',
  'cloudEvents:source',
  'ce-id',
  'ce-source',
  'ce_id',
  'ce_source',
] as const;

/** Returns the identity of a message with these properties. It computes no hash for `NO_OWN_ID`. */
export function computeIdentity(properties: MessageProperties): Identity {
  const { correlationId, messageId, headers } = properties;
  let ownIds = '';
  if (messageId && messageId !== correlationId && !hasGeneratedMessageId(properties)) {
    ownIds += JSON.stringify(['messageId', messageId]);
  }
  if (headers) {
    for (const name of ID_HEADERS) {
      const header = headers[name];
      const value = header === undefined ? undefined : asText(header);
      if (value && value !== correlationId) {
        ownIds += JSON.stringify([name, value]);
      }
    }
  }
  return ownIds === '' ? NO_OWN_ID : digest(ownIds, IDENTITY_LENGTH);
}

function hasGeneratedMessageId({ messageId = '', headers }: MessageProperties): boolean {
  const generatedId = headers?.[GENERATED_ID_HEADER];
  return generatedId === true ? parseRecordId(messageId) !== undefined : generatedId === messageId;
}
