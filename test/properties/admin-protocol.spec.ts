import fc from 'fast-check';
import { decodeMessage, encodeMessage } from '../../libs/rmq-stream/src/admin/protocol.js';
import { decodeSecretRecord } from '../../libs/rmq-stream/src/admin/secret-storage.js';
import { SessionCipher } from '../../libs/rmq-stream/src/admin/session-cipher.js';

fc.configureGlobal({ seed: Number(process.env.PROPERTY_SEED ?? 1), numRuns: 200 });

const QUEUE = 'orders.rmq-stream.admin.1';
const text = fc.string();
const handshakes = fc.record({
  clientQueue: text,
  clientNonce: text,
  replicaQueue: text,
  replicaNonce: text,
});
const malformedBytes = fc
  .oneof(fc.uint8Array(), fc.json())
  .map((content) => Buffer.from(content as string));

test('decodeMessage returns what encodeMessage was given', () => {
  const bodies = fc.oneof(
    fc.record({ kind: fc.constant('hello' as const), nonce: text }),
    fc.record({ kind: fc.constant('request' as const), nonce: text, payload: text }),
    fc.record({ kind: fc.constant('response' as const), payload: text }),
  );
  fc.assert(
    fc.property(fc.nat(), bodies, (number, body) => {
      const decoded = decodeMessage(encodeMessage(QUEUE, number, body));
      expect(decoded).toEqual({ format: 2, from: QUEUE, number, kind: body.kind, body });
    }),
  );
});

test('decodeMessage returns undefined if the reply queue is not an admin queue', () => {
  expect(decodeMessage(encodeMessage('orders', 1, { kind: 'hello', nonce: '' }))).toBeUndefined();
});

test('decodeMessage and decodeSecretRecord return undefined for malformed bytes', () => {
  fc.assert(
    fc.property(malformedBytes, (bytes) => {
      expect([decodeMessage(bytes), decodeSecretRecord(bytes, '')]).toEqual([undefined, undefined]);
    }),
  );
});

test('decodeSecretRecord reads format 1, and refuses a newer one without quoting the secret', () => {
  const secret = 's'.repeat(43);
  const decode = (format) =>
    decodeSecretRecord(Buffer.from(JSON.stringify({ format, secret })), 'x');
  expect(decode(1)).toBe(secret);
  expect(() => decode(2)).toThrow(/^The admin secret in x has format version 2, [^"]*stream\.$/);
});

test('SessionCipher accepts a payload only with the same secret, handshake and direction', () => {
  fc.assert(
    fc.property(handshakes, fc.string({ unit: 'grapheme' }), (handshake, plaintext) => {
      const cipher = new SessionCipher('secret', handshake);
      const payload = cipher.encrypt('request', plaintext);
      const others = Object.entries(handshake)
        .map(
          ([field, value]) => new SessionCipher('secret', { ...handshake, [field]: `${value}x` }),
        )
        .concat(new SessionCipher('other', handshake));
      expect(cipher.decrypt('request', payload)).toBe(plaintext);
      expect(cipher.decrypt('response', payload)).toBeUndefined();
      for (const other of others) {
        expect(other.decrypt('request', payload)).toBeUndefined();
        expect(other.verifyProof(cipher.createProof())).toBe(false);
      }
    }),
  );
});

test('SessionCipher rejects a payload that is truncated or has a changed bit', () => {
  fc.assert(
    fc.property(handshakes, text, fc.nat(), (handshake, plaintext, position) => {
      const cipher = new SessionCipher('secret', handshake);
      const bytes = Buffer.from(cipher.encrypt('response', plaintext), 'base64');
      const index = position % bytes.length;
      expect(cipher.decrypt('response', bytes.toString('base64', 0, index))).toBeUndefined();
      bytes[index] ^= 1;
      expect(cipher.decrypt('response', bytes.toString('base64'))).toBeUndefined();
    }),
  );
});
