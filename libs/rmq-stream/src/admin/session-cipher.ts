import {
  createCipheriv,
  createDecipheriv,
  hash,
  hkdfSync,
  randomBytes,
  timingSafeEqual,
} from 'node:crypto';

const ALGORITHM = 'aes-256-gcm';
const KEY_BYTES = 32;
const IV_BYTES = 12;
const TAG_BYTES = 16;

/** The public values of one handshake. Each side contributes a random nonce, so neither accepts a replay. */
export interface Handshake {
  readonly clientQueue: string;
  readonly clientNonce: string;
  readonly replicaQueue: string;
  readonly replicaNonce: string;
}

/** Each direction has its own key, so that a request cannot be reflected as a response. */
export type Direction = 'request' | 'response';

/** Authenticated encryption for one request and its response, with keys that HKDF derives from a secret and a handshake. */
export class SessionCipher {
  readonly #secret: string;
  readonly #salt: Buffer;

  constructor(secret: string, { clientQueue, clientNonce, replicaQueue, replicaNonce }: Handshake) {
    const transcript = JSON.stringify([clientQueue, clientNonce, replicaQueue, replicaNonce]);
    this.#secret = secret;
    this.#salt = hash('sha256', transcript, 'buffer');
  }

  /** Returns the value with which the replica proves that it knows the secret. */
  createProof(): string {
    return this.#deriveKey('proof').toString('base64');
  }

  /** Returns whether `proof` was created with the same secret and handshake. */
  verifyProof(proof: string): boolean {
    const expected = this.#deriveKey('proof');
    const actual = Buffer.from(proof, 'base64');
    return actual.length === expected.length && timingSafeEqual(actual, expected);
  }

  /** Returns the IV, the authentication tag and the ciphertext, as one base64 string. */
  encrypt(direction: Direction, plaintext: string): string {
    const iv = randomBytes(IV_BYTES);
    const cipher = createCipheriv(ALGORITHM, this.#deriveKey(direction), iv);
    const ciphertext = Buffer.concat([cipher.update(plaintext), cipher.final()]);
    return Buffer.concat([iv, cipher.getAuthTag(), ciphertext]).toString('base64');
  }

  /** Returns `undefined` unless `payload` is an unchanged result of `encrypt` for this session and `direction`. */
  decrypt(direction: Direction, payload: string): string | undefined {
    const bytes = Buffer.from(payload, 'base64');
    try {
      const iv = bytes.subarray(0, IV_BYTES);
      const options = { authTagLength: TAG_BYTES };
      const decipher = createDecipheriv(ALGORITHM, this.#deriveKey(direction), iv, options);
      decipher.setAuthTag(bytes.subarray(IV_BYTES, IV_BYTES + TAG_BYTES));
      const plaintext = decipher.update(bytes.subarray(IV_BYTES + TAG_BYTES));
      return Buffer.concat([plaintext, decipher.final()]).toString();
    } catch {
      return undefined;
    }
  }

  #deriveKey(purpose: Direction | 'proof'): Buffer {
    const info = `rmq-stream admin ${purpose}`;
    return Buffer.from(hkdfSync('sha256', this.#secret, this.#salt, info, KEY_BYTES));
  }
}

/** Returns 128 random bits as text. */
export function createNonce(): string {
  return randomBytes(16).toString('base64url');
}
