import { setTimeout } from 'node:timers/promises';
import type { Broker } from '../core/broker.js';
import { misuse, RmqStreamError } from '../core/errors.js';
import { HEADERS, names } from '../core/names.js';
import { listNames, quote } from '../core/text.js';
import { ignore, limiter } from '../core/waiting.js';
import { assertEditable, type DeadLetterContent } from './edit.js';
import { type DeadLetter, type DeadLetterReason, writeReplay } from './letter.js';
import { Mover } from './mover.js';
import { type QueuedLetter, sortByFailure } from './order.js';
import { messagesOf } from './parts.js';
import { QueueScan, type ScanSetup } from './queue-scan.js';

export interface DeadLetterFilter {
  readonly reason?: DeadLetterReason;
  /** A letter's ID; its message's correlation or message ID; or that of the input which led to it. */
  readonly id?: string;
  /** Any further condition. */
  readonly where?: (letter: DeadLetter) => boolean;
}

export interface ReplayOptions extends DeadLetterFilter {
  /** `seen` and `total` count the queue's messages, chosen or not. */
  readonly onProgress?: (seen: number, total: number) => void;
  /** With `id`: the bytes to send in place of the letter's. */
  readonly body?: Uint8Array;
  /** Also replays `late` letters. That helps only once `window.late` names a sink. */
  readonly late?: boolean;
  /** Stops after the letters in hand. */
  readonly signal?: AbortSignal;
}

export interface ReplayReport {
  replayed: number;
  /** These stay in the queue. */
  readonly failed: { id: string; error: string }[];
}

/** `search` sorts and truncates its results whenever it has this many more than its limit. */
const SORT_SLACK = 1000;
const READER_PATIENCE = 5000;

const STILL_LATE = 'A replay cannot help: its window has closed. Set window.late, and use --late.';

function matches(letter: DeadLetter, filter: DeadLetterFilter): boolean {
  const { id, reason, properties } = letter;
  return (
    (filter.reason === undefined || filter.reason === reason) &&
    (filter.id === undefined ||
      [
        id,
        properties.correlationId,
        properties.messageId,
        properties.headers?.[HEADERS.inputCorrelationId],
      ].includes(filter.id)) &&
    (filter.where?.(letter) ?? true)
  );
}

/** Reads and replays the dead letters of one source. */
export class DeadLetterQueue {
  private readonly inTurn = limiter(1);

  /** `brokerOf` gets no name for the source's own connection. */
  constructor(
    readonly name: string,
    private readonly sourceQueue: string,
    private readonly brokerOf: (connection?: string) => Broker,
  ) {}

  /** The `limit` (default 100) matching dead letters that failed first, which stay in the queue, and the count of all matching ones. */
  async search({ limit = 100, ...filter }: DeadLetterFilter & { limit?: number } = {}): Promise<{
    letters: DeadLetter[];
    total: number;
  }> {
    let earliest: QueuedLetter[] = [];
    let total = 0;
    await this.walk(filter, (found) => {
      total += found.length;
      earliest.push(...found);
      if (earliest.length > limit + SORT_SLACK) {
        earliest = sortByFailure(earliest).slice(0, limit);
      }
    });
    const letters = sortByFailure(earliest).map(({ letter }) => letter);
    return { letters: letters.slice(0, limit), total };
  }

  async list(filter?: DeadLetterFilter & { limit?: number }): Promise<DeadLetter[]> {
    return (await this.search(filter)).letters;
  }

  /** Shows each matching letter to `visit`, and leaves it in the queue. */
  each(
    options: Omit<ReplayOptions, 'body' | 'late'>,
    visit: (letter: DeadLetter) => void,
  ): Promise<void> {
    return this.walk(options, (found) => found.forEach(({ letter }) => visit(letter)));
  }

  /** Replaces each letter for which `change` gives another. */
  rewrite(
    change: (letter: DeadLetter) => DeadLetter | undefined,
    onProgress: ReplayOptions['onProgress'],
  ): Promise<void> {
    return this.walk({ onProgress }, async (found, mover) => {
      const changed = found.flatMap(({ letter, deliveries }) => {
        const next = change(letter);
        return next ? { outputs: messagesOf(next, this.name), deliveries } : [];
      });
      await mover.replace(
        changed.flatMap(({ outputs }) => outputs),
        changed.flatMap(({ deliveries }) => deliveries),
      );
    });
  }

  /** Deletes the matching letters, and gives their number. */
  async discard(options: Omit<ReplayOptions, 'body' | 'late'>): Promise<number> {
    let count = 0;
    await this.walk(options, (found, mover) => {
      mover.discard(found.flatMap(({ deliveries }) => deliveries));
      count += found.length;
    });
    return count;
  }

  /** Sends inputs back to their source and outputs on to their sink. A letter goes only once that is confirmed. */
  replay(options: Omit<ReplayOptions, 'body'> = {}): Promise<ReplayReport> {
    return this.republish(options, undefined);
  }

  /**
   * Replays the one dead letter that `options` match, with the content that `edit` returns for it.
   * Throws `INVALID_USE`, and changes nothing, if they match several or if its body cannot be replaced.
   */
  async replayEdited(
    options: Omit<ReplayOptions, 'body'>,
    edit: (original: DeadLetter) => DeadLetterContent,
  ): Promise<ReplayReport> {
    const { id, reason, where } = options;
    if (id === undefined) {
      throw misuse(
        'A new "value" or "body" is for one dead letter, so it needs the "id" of that one.',
      );
    }
    const candidates = await this.list({ id, reason, where });
    const ids = new Set(candidates.map((deadLetter) => deadLetter.id));
    if (ids.size > 1) {
      throw misuse(
        `The id ${quote(id)} matches ${ids.size} dead letters, and a new "value" or "body" is for one. Pass one of their own IDs: ${listNames(ids)}.`,
      );
    }
    const [original] = candidates;
    if (!original) {
      return { replayed: 0, failed: [] };
    }
    assertEditable(original);
    const isOriginal = (deadLetter: DeadLetter): boolean => deadLetter.id === original.id;
    return this.republish({ ...options, where: isOriginal }, edit(original));
  }

  private async republish(
    options: Omit<ReplayOptions, 'body'>,
    content: DeadLetterContent | undefined,
  ): Promise<ReplayReport> {
    const report: ReplayReport = { replayed: 0, failed: [] };
    await this.walk(options, async (found, mover) => {
      const routes = new Map<string, QueuedLetter[]>();
      for (const one of found) {
        const { id, reason, kind, connection, exchange } = one.letter;
        if (reason === 'late' && !options.late) {
          report.failed.push({ id, error: STILL_LATE });
          continue;
        }
        const route = JSON.stringify(
          kind === 'output' ? [exchange, connection ?? null] : ['', null],
        );
        if (!routes.get(route)?.push(one)) routes.set(route, [one]);
      }
      for (const [route, group] of routes) {
        const [exchange, connection] = JSON.parse(route) as [string, string | null];
        const moves = group.map(({ letter, deliveries }) => ({
          output: writeReplay({ ...letter, ...content }),
          deliveries,
        }));
        const errors = await mover.move(moves, exchange, connection ?? undefined);
        errors.forEach((error, index) => {
          if (error === undefined) report.replayed++;
          else report.failed.push({ id: group[index]!.letter.id, error });
        });
      }
    });
    return report;
  }

  private walk(
    options: ReplayOptions,
    handle: (found: QueuedLetter[], mover: Mover) => unknown,
  ): Promise<void> {
    const { onProgress, signal } = options;
    return this.read((setup) => {
      const visit = (found: QueuedLetter[]): unknown =>
        handle(
          found.filter(({ letter }) => matches(letter, options)),
          setup.mover,
        );
      return new QueueScan(setup, { visit, onProgress, signal }).run();
    });
  }

  /** A reader holds the letters that it has seen, so a second one would miss them. */
  private read(work: (setup: ScanSetup) => Promise<void>): Promise<void> {
    const broker = this.brokerOf();
    const { name: queue, sourceQueue } = this;
    return this.inTurn(async () => {
      if (!(await broker.inspectQueue(queue)))
        throw new RmqStreamError('NOT_FOUND', `There is no dead-letter queue ${quote(queue)}.`);
      const release = await this.claim(broker);
      try {
        const messageCount = (await broker.inspectQueue(queue))?.messages ?? 0;
        const channel = await broker.openConsumer();
        const mover = new Mover(queue, channel, this.brokerOf);
        try {
          await work({ queue, sourceQueue, broker, channel, mover, messageCount });
          await channel.ping();
        } finally {
          await Promise.all([channel.close(), mover.close()]);
          await this.waitForReturn(broker, messageCount - mover.removed).catch(ignore);
        }
      } finally {
        await release();
      }
    });
  }

  /** The next reader must find the `messageCount` messages that this one has returned. */
  private async waitForReturn(broker: Broker, messageCount: number): Promise<void> {
    for (let tries = 0; tries < 200; tries++) {
      const info = await broker.inspectQueue(this.name);
      if (!info || info.messages >= messageCount) {
        return;
      }
      await setTimeout(10);
    }
  }

  private async claim(broker: Broker): Promise<() => Promise<void>> {
    for (let waited = 0; waited < READER_PATIENCE; waited += 100) {
      const release = await broker.claim(names.reader(this.name));
      if (release) return release;
      await setTimeout(100);
    }
    throw new RmqStreamError(
      'BUSY',
      `Another program is reading ${quote(this.name)}. Try again when it has finished.`,
    );
  }
}
