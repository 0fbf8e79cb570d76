import { crc32 } from 'node:zlib';
import type { ClassicLevel } from 'classic-level';
import { newerFormat, RmqStreamError } from '../core/errors.js';
import { MIB } from '../core/limits.js';
import type { Commit, Entry, Lease } from '../core/store.js';
import { clip, describe, quote, sortable } from '../core/text.js';
import { ignore, stopped } from '../core/waiting.js';
import { BINARY, EmbeddedIds } from './embedded-ids.js';
import { damaged, type TableCheck } from './table-check.js';

const EMBEDDED_FORMAT = 2;
const FORMAT = '!format';
/** Present if the store began in format 1, whose values have no checksum. */
const UPGRADED = '!upgraded';
/** Each commit writes the next link and deletes the last. LevelDB skips a damaged part of its log, which leaves two. */
const CHAIN = { gt: '!chain/', lt: '!chain0' };
/** A value is this byte, which starts none in format 1, then the CRC-32 of the rest. */
const CHECKED = 0xc1;
const HEAD = 5;
const CLOCK = '!clock';
const DATA = 'k';

export function isLocked(error: unknown): boolean {
  return (error as { cause?: { code?: string } }).cause?.code === 'LEVEL_LOCKED';
}

export function storeFailure(folder: string, error: unknown): RmqStreamError {
  if (error instanceof RmqStreamError) return error;
  const text = describe((error as Error).cause ?? error);
  if (/corruption/i.test(text)) return damaged(folder, text);
  return new RmqStreamError(
    'STORE_UNAVAILABLE',
    `The checkpoint store in ${folder} cannot be used: ${text}`,
  );
}

function withChecksum(value: Buffer): Buffer {
  const stored = Buffer.allocUnsafe(HEAD + value.length);
  stored.writeUInt32BE(crc32(value), stored.writeUInt8(CHECKED));
  stored.set(value, HEAD);
  return stored;
}

export class EmbeddedLease implements Lease {
  clock = 0;
  private readonly loss = new AbortController();
  readonly lost: AbortSignal = this.loss.signal;
  private db!: ClassicLevel;
  private ids!: EmbeddedIds;
  private isUpgraded = false;
  private link = 0;
  private failed = false;
  private released = false;
  private reopening: Promise<void> | undefined;

  constructor(
    private readonly folder: string,
    private readonly tables: TableCheck,
    private readonly onRelease: () => void,
  ) {}

  async open(): Promise<void> {
    await this.tables.beforeOpening();
    const { ClassicLevel } = await import('classic-level').catch((error: unknown) => {
      const text = `The embedded store cannot load classic-level (${clip(describe(error), 200)}). If the app is bundled, mark that package as external`;
      throw new RmqStreamError('UNSUPPORTED_DEPENDENCY', text);
    });
    // IDs are random, so compressing them costs time and saves little.
    this.db = new ClassicLevel(this.folder, { writeBufferSize: 16 * MIB, compression: false });
    await this.load(true);
    this.tables.watch(this.lost).catch((error: unknown) => this.loss.abort(error));
  }

  private async load(createIfMissing: boolean): Promise<void> {
    await this.db.open({ createIfMissing });
    const [format, upgraded, clock] = await this.db.getMany([FORMAT, UPGRADED, CLOCK]);
    if (Number(format) > EMBEDDED_FORMAT)
      throw newerFormat(`The checkpoint store in ${this.folder}`, format, EMBEDDED_FORMAT);
    const links = await this.db.keys({ ...CHAIN, limit: 2 }).all();
    const isNew = format === undefined && clock === undefined;
    if (format !== '1' && links.length !== (isNew ? 0 : 1))
      throw damaged(this.folder, 'a commit is missing from its log');
    this.link = Number(links[0]?.slice(CHAIN.gt.length) ?? 0);
    this.isUpgraded = format === '1' || upgraded !== undefined;
    if (links.length === 0) {
      const batch = this.db
        .batch()
        .put(FORMAT, String(EMBEDDED_FORMAT))
        .put(CHAIN.gt + sortable(0), '');
      await (this.isUpgraded ? batch.put(UPGRADED, '') : batch).write({ sync: true });
    }
    this.clock = Number(clock ?? 0);
    this.ids = await EmbeddedIds.load(this.db);
  }

  readIds(keys: string[]): Promise<(string | undefined)[]> {
    return this.use(() => this.ids.read(keys));
  }

  scanIds(after: string, limit: number): Promise<[string, string][]> {
    return this.use(() => this.ids.scan(after, limit));
  }

  async read(keys: string[]): Promise<(Buffer | undefined)[]> {
    const found = await this.use(() =>
      this.db.getMany<string, Buffer>(
        keys.map((key) => DATA + key),
        BINARY,
      ),
    );
    return found.map((stored, index) => stored && this.checked(keys[index]!, stored));
  }

  async scan(after: string, before: string, limit: number): Promise<Entry[]> {
    const range = { gt: DATA + after, lt: DATA + before, limit, ...BINARY };
    const found = await this.use(() => this.db.iterator<string, Buffer>(range).all());
    return found.map(([key, value]) => [key.slice(1), this.checked(key.slice(1), value)]);
  }

  commit({ clock, ids, writes }: Commit): Promise<undefined> {
    return this.use(async () => {
      const now = Math.max(clock, this.clock);
      const batch = this.db.batch().put(CLOCK, String(now));
      batch.del(CHAIN.gt + sortable(this.link)).put(CHAIN.gt + sortable(this.link + 1), '');
      this.ids.write(batch, ids, now);
      for (const [key, value] of writes) {
        if (value) batch.put<string, Buffer>(DATA + key, withChecksum(value), BINARY);
        else batch.del(DATA + key);
      }
      await batch.write({ sync: true });
      this.clock = now;
      this.link++;
      return undefined;
    });
  }

  prune(clock: number): Promise<boolean> {
    return this.use(() => this.ids.prune(Math.min(clock, this.clock)));
  }

  async release(): Promise<void> {
    if (this.released) return;
    this.released = true;
    this.loss.abort(stopped());
    await this.reopening?.catch(ignore);
    await this.db?.close().catch(ignore);
    this.onRelease();
  }

  private checked(key: string, stored: Buffer): Buffer {
    if (this.isUpgraded && stored[0] !== CHECKED) return stored;
    const value = stored.subarray(HEAD);
    if (stored.length >= HEAD && stored.readUInt32BE(1) === crc32(value)) return value;
    throw damaged(this.folder, `the value of ${quote(key)} does not match its checksum`);
  }

  private async use<T>(operation: () => Promise<T>): Promise<T> {
    if (this.released) throw stopped();
    try {
      if (this.failed) await (this.reopening ??= this.reopen());
      return await operation();
    } catch (error) {
      this.failed = true;
      if (!isLocked(error)) throw storeFailure(this.folder, error);
      this.loss.abort(
        new RmqStreamError('STORE_FENCED', `Another process has opened ${this.folder}`),
      );
      throw this.lost.reason;
    }
  }

  /** After a failed write LevelDB's log may end in half a record, and only reopening mends it. */
  private async reopen(): Promise<void> {
    try {
      await this.db.close();
      await this.load(false);
      this.failed = false;
    } finally {
      this.reopening = undefined;
    }
  }
}
