// Keeps the admin secret in the checkpoint store, so that knowing it proves access to the store.
import { randomBytes } from 'node:crypto';
import { mkdirSync, readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { z } from 'zod';
import { newerFormat } from '../core/errors.js';
import type { CheckpointStore } from '../core/store.js';
import { EmbeddedStore } from '../stores/embedded-store.js';
import { write } from './store-access.js';

const RECORD_FORMAT = 1;
const SECRET_BYTES = 32;
/** No queue's directory in an embedded store starts with a dot. */
const SECRET_FILE_NAME = '.admin-secret';
const OWNER_ONLY_MODE = 0o600;
/** The queue name and the key under which a shared store holds the record. */
const SECRET_QUEUE = '\u0001admin';
const SECRET_KEY = 'secret';

const versionSchema = z.object({ format: z.int() });
const recordSchema = z.object({ secret: z.string().min(SECRET_BYTES) });

/** The location of one store's admin secret. */
export interface SecretStorage {
  /** Returns `undefined` if the store has no valid secret. Writes nothing. */
  read(): Promise<string | undefined>;
  /** Stores a random secret. Replicas may race, so call `read` for the result. */
  create(): Promise<void>;
}

/** Returns `undefined` for a custom store that is not shared, since no other process can read it. */
export function getSecretStorage(store: CheckpointStore): SecretStorage | undefined {
  if (store instanceof EmbeddedStore) {
    return new FileSecretStorage(join(store.location, SECRET_FILE_NAME));
  }
  return store.sharing ? new SharedSecretStorage(store) : undefined;
}

/**
 * Returns the secret in `record`, or `undefined` if `record` is malformed.
 * @throws `NEWER_FORMAT` if a later release wrote it.
 */
export function decodeSecretRecord(record: Buffer, location: string): string | undefined {
  let json: unknown;
  try {
    json = JSON.parse(record.toString());
  } catch {
    // The parser's error quotes its input, so it must not propagate.
    return undefined;
  }
  const format = versionSchema.safeParse(json).data?.format;
  if (format !== undefined && format > RECORD_FORMAT) {
    throw newerFormat(`The admin secret in ${location}`, format, RECORD_FORMAT);
  }
  return recordSchema.safeParse(json).data?.secret;
}

function generateSecretRecord(): Buffer {
  const secret = randomBytes(SECRET_BYTES).toString('base64url');
  return Buffer.from(JSON.stringify({ format: RECORD_FORMAT, secret }));
}

/**
 * A file beside the LevelDB directories, which the CLI can read while the app holds their locks.
 * I/O is synchronous, so that a thread pool that is busy with commits cannot delay a handshake.
 */
class FileSecretStorage implements SecretStorage {
  constructor(private readonly path: string) {}

  read(): Promise<string | undefined> {
    return Promise.resolve().then(() => this.readFile());
  }

  create(): Promise<void> {
    return Promise.resolve().then(() => this.writeFile());
  }

  private readFile(): string | undefined {
    try {
      return decodeSecretRecord(readFileSync(this.path), this.path);
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code === 'ENOENT') {
        return undefined;
      }
      throw error;
    }
  }

  private writeFile(): void {
    const temporaryPath = `${this.path}.${randomBytes(6).toString('hex')}`;
    mkdirSync(dirname(this.path), { recursive: true });
    try {
      writeFileSync(temporaryPath, generateSecretRecord(), { mode: OWNER_ONLY_MODE, flag: 'wx' });
      renameSync(temporaryPath, this.path);
    } finally {
      rmSync(temporaryPath, { force: true });
    }
  }
}

/** An ordinary entry of a shared store, under a reserved queue name. */
class SharedSecretStorage implements SecretStorage {
  constructor(private readonly store: CheckpointStore) {}

  async read(): Promise<string | undefined> {
    const record = await this.store.peek(SECRET_QUEUE, SECRET_KEY);
    return record && decodeSecretRecord(record, this.store.location);
  }

  async create(): Promise<void> {
    const lease = await this.store.acquire(SECRET_QUEUE, 0);
    if (!lease) {
      // Another replica is creating it.
      return;
    }
    try {
      if ((await this.read()) === undefined) {
        await write(lease, [[SECRET_KEY, generateSecretRecord()]]);
      }
    } finally {
      await lease.release(true);
    }
  }
}
