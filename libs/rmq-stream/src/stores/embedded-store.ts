import { existsSync } from 'node:fs';
import { rename, rm } from 'node:fs/promises';
import { join, resolve } from 'node:path';

import { RmqStreamError } from '../core/errors.js';
import type { CheckpointStore, Lease } from '../core/store.js';
import { digest, quote, shellWord } from '../core/text.js';
import { ignore } from '../core/waiting.js';
import { EmbeddedLease, isLocked, storeFailure } from './embedded-lease.js';
import { TableCheck } from './table-check.js';

/** A name that is safe on any file system, those that ignore case included. */
function folderName(queue: string): string {
  if (/^[a-z0-9][a-z0-9._-]{0,100}$/.test(queue)) return queue;
  return `${queue.replace(/[^\w-]/g, '_').slice(0, 60)}~${digest(queue, 10)}`;
}

/**
 * POSIX drops a process's file lock when any of its handles on that file closes. LevelDB guards
 * against that only for equal paths, so every path is resolved, and open ones are kept here.
 */
const open = new Map<string, EmbeddedLease>();

/** The default store: LevelDB, in one folder for each source queue. It serves one process. */
export class EmbeddedStore implements CheckpointStore {
  readonly transactional = false;
  readonly location: string;
  readonly cliFlags: string;
  private readonly checks = new Map<string, TableCheck>();

  constructor(options: { directory?: string } = {}) {
    this.location = resolve(options.directory ?? '.rmq-stream');
    this.cliFlags = `--directory ${shellWord(this.location)}`;
  }

  async acquire(queue: string, lane: number): Promise<Lease | undefined> {
    const folder = this.folderOf(queue);
    if (lane !== 0 || open.has(folder)) return undefined;
    if (!this.checks.has(folder)) this.checks.set(folder, new TableCheck(folder));
    const lease = new EmbeddedLease(folder, this.checks.get(folder)!, () => open.delete(folder));
    open.set(folder, lease);
    try {
      await lease.open();
      return lease;
    } catch (error) {
      await lease.release();
      if (isLocked(error)) return undefined;
      throw storeFailure(folder, error);
    }
  }

  lanes(queue: string): Promise<number[]> {
    return Promise.resolve(existsSync(join(this.folderOf(queue), 'CURRENT')) ? [0] : []);
  }

  async peek(queue: string, key: string): Promise<Buffer | undefined> {
    return (await this.peekMany(queue, [key]))[0];
  }

  async peekMany(queue: string, keys: string[]): Promise<(Buffer | undefined)[]> {
    const lease = open.get(this.folderOf(queue));
    if (lease) return lease.read(keys);
    throw new RmqStreamError(
      'STORE_UNAVAILABLE',
      `This instance is not consuming ${quote(queue)}, and only the one that is can read its embedded store.`,
    );
  }

  async erase(queue: string): Promise<void> {
    const folder = this.folderOf(queue);
    try {
      if (!existsSync(folder)) return;
      // One that is damaged does not open, and so is not in use either.
      const release = await this.acquire(queue, 0).then(
        (lease) => lease && (() => lease.release(false)),
        () => ignore,
      );
      if (!release) throw new Error('it is in use');
      await release();
      // In one step first, since half a store could open and be taken for a whole one.
      const erased = `${folder}~erased`;
      await rm(erased, { recursive: true, force: true });
      await rename(folder, erased);
      await rm(erased, { recursive: true });
    } catch (error) {
      throw storeFailure(folder, error);
    }
  }

  close(): Promise<void> {
    return Promise.resolve();
  }

  private folderOf(queue: string): string {
    return join(this.location, folderName(queue));
  }
}
