import type { CheckpointStore } from '../core/store.js';
import { describe } from '../core/text.js';
import { atMost } from '../core/waiting.js';
import { adminSecretSchema } from '../options/module-schema.js';
import { invalidOptions } from '../options/validate.js';
import { getSecretStorage, type SecretStorage } from './secret-storage.js';

/** The environment variable that holds the admin secret for the CLI, and for an app without `remoteAdmin.secret`. */
export const SECRET_VARIABLE = 'RMQ_STREAM_ADMIN_SECRET';

/** How long a stored secret is used before it is read again. This limits the reads that unauthenticated peers can cause. */
const CACHE_TTL_MS = 1000;

/** The sources of a {@link Keyring}'s secrets. */
export interface KeyringOptions {
  readonly store: CheckpointStore;
  /** Default: the value of {@link SECRET_VARIABLE}. */
  readonly configuredSecret?: string | undefined;
  /** Whether to create the store's secret if it has none. */
  readonly createsSecret: boolean;
  /** How long `getSecrets` waits for the store before it returns the cached secret. */
  readonly storeTimeoutMs: number;
  /** Is called with the description of each failure to read or create the store's secret. */
  readonly onStoreError?: (description: string) => void;
}

/** The admin secrets that this process knows: the configured one and the store's. Either authenticates a peer. */
export class Keyring {
  readonly #options: KeyringOptions;
  readonly #storage: SecretStorage | undefined;
  readonly #configuredSecret: string | undefined;
  #storedSecret: string | undefined;
  #storeError: string | undefined;
  #cacheExpiresAt = 0;
  #refreshing: Promise<unknown> | undefined;

  /** @throws `INVALID_OPTIONS` if the value of {@link SECRET_VARIABLE} is too short. */
  constructor(options: KeyringOptions) {
    this.#options = options;
    this.#storage = getSecretStorage(options.store);
    this.#configuredSecret = options.configuredSecret ?? readSecretVariable();
  }

  /** Never rejects. While the store fails, the last secret that was read from it stays valid. */
  async getSecrets(): Promise<string[]> {
    if (this.#storage && performance.now() >= this.#cacheExpiresAt) {
      // Callers share one timeout, so a store that hangs delays only the first of them.
      this.#refreshing ??= atMost(this.#options.storeTimeoutMs, this.#refresh(this.#storage));
      await this.#refreshing;
    }
    return [this.#configuredSecret, this.#storedSecret].filter((secret) => secret !== undefined);
  }

  /** Says which secrets this process has, for an error message. The text holds no secret. */
  describeSecrets(): string {
    const configured = this.#configuredSecret ? 'a configured secret' : 'no configured secret';
    const stored = this.#storedSecret ? 'the secret' : 'no secret';
    const cause = this.#refreshing ? 'the read timed out' : this.#storeError;
    const suffix = cause && !this.#storedSecret ? ` (${cause})` : '';
    return `${configured}, and ${stored} from ${this.#options.store.location}${suffix}`;
  }

  async #refresh(storage: SecretStorage): Promise<void> {
    try {
      this.#storedSecret = await storage.read();
      if (this.#storedSecret === undefined && this.#options.createsSecret) {
        await storage.create();
        this.#storedSecret = await storage.read();
      }
      this.#storeError = undefined;
    } catch (error) {
      this.#storeError = describe(error);
      // With a configured secret, a read-only file system is no fault.
      if (!this.#configuredSecret) {
        this.#options.onStoreError?.(this.#storeError);
      }
    } finally {
      // Absence is not cached: another replica may create the secret during the same handshake.
      const isCacheable = (this.#storedSecret ?? this.#storeError) !== undefined;
      this.#cacheExpiresAt = isCacheable ? performance.now() + CACHE_TTL_MS : 0;
      this.#refreshing = undefined;
    }
  }
}

function readSecretVariable(): string | undefined {
  const value = process.env[SECRET_VARIABLE];
  if (!value) {
    return undefined;
  }
  const { error } = adminSecretSchema.safeParse(value);
  if (error) {
    throw invalidOptions(error.issues.map(({ message }) => `${SECRET_VARIABLE}: ${message}`));
  }
  return value;
}
