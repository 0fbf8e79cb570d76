import { crc32 } from 'node:zlib';
import { createHash } from 'node:crypto';
import type { IncomingMessage } from '../core/message.js';
import { digest } from '../core/text.js';

/** The number of characters that `digestOf` returns. */
export const DIGEST_LENGTH = 22;
const scratch = Buffer.allocUnsafeSlow(16 * 1024);

/** Hashes an input's queue, ID and content. Outputs take their IDs from it, and from the input's identity. */
export function digestOf(
  queue: string,
  id: string,
  { body, envelope, properties }: IncomingMessage,
): string {
  const { routingKey } = envelope;
  const type = properties.type ?? '';
  const idText = id.isWellFormed() ? id : JSON.stringify(id);
  const lengths = `${queue.length},${routingKey.length},${type.length},${id.length}`;
  const head = `${lengths},${queue}${routingKey}${type}${idText}`;
  // One call into the hash costs more than copying a small body behind the head.
  if (3 * head.length + body.length > scratch.length) {
    const hash = createHash('sha256').update(head).update(body);
    return hash.digest('base64url').slice(0, DIGEST_LENGTH);
  }
  const offset = scratch.write(head);
  scratch.set(body, offset);
  return digest(new Uint8Array(scratch.buffer, 0, offset + body.length), DIGEST_LENGTH);
}

/** The same for a record of a stream. Its place names it, and the checksum tells it from one of an earlier stream of that name. */
export function digestAt(scopeDigest: string, offset: number, index: number, body: Buffer): string {
  return `${scopeDigest}-${offset}-${index}-${crc32(body) >>> 1}`;
}
