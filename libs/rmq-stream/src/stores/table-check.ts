// LevelDB keeps a checksum for each block of its tables, and classic-level verifies none of them.
import { readdir, readFile } from 'node:fs/promises';
import { join } from 'node:path';
import crc32c from 'crc-32/crc32c.js';
import { RmqStreamError } from '../core/errors.js';
import { MIB } from '../core/limits.js';
import { describe } from '../core/text.js';
import { ignore, sleep } from '../core/waiting.js';

const FOOTER_BYTES = 48;
const MAGIC = 0xdb4775248b80fb57n;
/** A block is followed by its compression type and its masked checksum. */
const TRAILER_BYTES = 5;
const MASK = 0xa282ead8;
/** How much is verified before the store opens. The rest is left to the rounds. */
const AT_OPEN_BYTES = 512 * MIB;
/** A round works for one part of the time in so many. */
const IDLE_FACTOR = 200;
const ROUND_PAUSE = 60_000;

class Reader {
  constructor(
    private readonly bytes: Buffer,
    public offset: number,
  ) {}

  varint(): number {
    for (let value = 0, weight = 1; ; weight *= 128) {
      const byte = this.bytes.readUInt8(this.offset++);
      value += (byte & 127) * weight;
      if (byte < 128) return value;
    }
  }

  /** Reads a block's position, and gives the block if it is sound. */
  block(table: Buffer): Buffer {
    const [start, size] = [this.varint(), this.varint()];
    const crc = crc32c.buf(table.subarray(start, start + size + 1));
    if (
      (((crc >>> 15) | (crc << 17)) + MASK) >>> 0 !==
      table.readUInt32LE(start + size + TRAILER_BYTES - 4)
    )
      throw new Error(`the block at byte ${start} does not match its checksum`);
    return table.subarray(start, start + size);
  }
}

/** Throws if a block is damaged. The two indexes lead to all other blocks, and are never compressed. */
function verifyTable(table: Buffer): void {
  // One without a footer is still being written, or is refused by LevelDB itself.
  if (table.length < FOOTER_BYTES || table.readBigUInt64LE(table.length - 8) !== MAGIC) return;
  const footer = new Reader(table, table.length - FOOTER_BYTES);
  for (const index of [footer.block(table), footer.block(table)]) {
    const end = index.length - 4 * (index.readUInt32LE(index.length - 4) + 1);
    for (const entries = new Reader(index, 0); entries.offset < end; entries.block(table)) {
      const [, keyBytes] = [entries.varint(), entries.varint(), entries.varint()];
      entries.offset += keyBytes;
    }
  }
}

export function damaged(folder: string, detail: string): RmqStreamError {
  return new RmqStreamError(
    'STORE_DAMAGED',
    `The checkpoint store in ${folder} is corrupt: ${detail}. Restore the folder from a backup`,
  );
}

/** Verifies the tables of one LevelDB folder: the newest before it opens, and all of them in slow rounds. */
export class TableCheck {
  private found: string | undefined;

  constructor(private readonly folder: string) {}

  /** Before LevelDB opens, since its compactions copy damaged blocks under new checksums. */
  async beforeOpening(): Promise<void> {
    let bytes = 0;
    for (const name of [this.found ?? [], await this.tables()].flat())
      if ((bytes += await this.verify(name)) > AT_OPEN_BYTES) return;
  }

  /** Rejects when it finds damage. */
  async watch(closed: AbortSignal): Promise<void> {
    for (await sleep(ROUND_PAUSE, closed); !closed.aborted; await sleep(ROUND_PAUSE, closed)) {
      for (const name of await this.tables()) {
        const startedAt = performance.now();
        if (!closed.aborted) await this.verify(name);
        await sleep((performance.now() - startedAt) * IDLE_FACTOR, closed);
      }
    }
  }

  private async tables(): Promise<string[]> {
    const files = await readdir(this.folder).catch(() => []);
    return files.filter((name) => name.endsWith('.ldb')).sort((a, b) => parseInt(b) - parseInt(a));
  }

  private async verify(name: string): Promise<number> {
    // A compaction may have removed it. Other errors are LevelDB's to report.
    const table = await readFile(join(this.folder, name)).catch(ignore);
    try {
      if (table) verifyTable(table);
      return table?.length ?? 0;
    } catch (error) {
      this.found = name;
      throw damaged(this.folder, `in ${name}, ${describe(error)}`);
    }
  }
}
