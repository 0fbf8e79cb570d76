// Most outputs have the same few properties. Packs and the outbox store only what differs between those.
import { type MessageProperties, PERSISTENT } from '../core/message.js';
import { causedBy, HEADERS } from '../core/names.js';

/** `cause` is the correlation ID of the output's input. */
export function usualProperties(
  contentType: string | undefined,
  id: string | undefined,
  cause: string | undefined,
): MessageProperties {
  const headers = cause === undefined ? undefined : causedBy(cause);
  return { contentType, deliveryMode: PERSISTENT, correlationId: id, messageId: id, headers };
}

export function causeOf({ headers }: MessageProperties): string | undefined {
  return headers?.[HEADERS.inputCorrelationId] as string | undefined;
}

/** Whether `usualProperties` can make these again. */
export function areUsual(properties: MessageProperties, contentType: string | undefined): boolean {
  const { headers } = properties;
  for (const name in properties)
    if (
      name !== 'contentType' &&
      name !== 'deliveryMode' &&
      name !== 'correlationId' &&
      name !== 'messageId' &&
      name !== 'headers'
    )
      return false;
  for (const name in headers) if (name !== HEADERS.inputCorrelationId) return false;
  return (
    properties.contentType === contentType &&
    properties.deliveryMode === PERSISTENT &&
    properties.correlationId === properties.messageId &&
    (!headers || typeof causeOf(properties) === 'string')
  );
}
