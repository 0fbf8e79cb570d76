import type { OutboxTable, OutboxTopic } from '../core/store.js';
import { ignore } from '../core/waiting.js';

/** A count scans every row, so the pause after one is this many times its duration. */
const COUNT_PAUSE_FACTOR = 20;
/** A topic is stuck once its oldest row has stayed the same for this long. */
const STUCK_TIMEOUT_MS = 8000;

/** What is known of one topic's rows. */
export class TopicBacklog {
  /** From the last count. It is at least 1, since a topic without rows has no backlog. */
  rowCount = 1;
  oldestAgeMs = 0;
  private oldestRowId: string | undefined;
  private oldestSince = 0;
  private nextCountAt = -Infinity;

  constructor(private readonly topic: string) {}

  get isStuck(): boolean {
    return performance.now() - this.oldestSince > STUCK_TIMEOUT_MS;
  }

  update({ id, ageMs }: NonNullable<OutboxTopic['oldestRow']>): void {
    this.oldestAgeMs = ageMs;
    if (id !== this.oldestRowId) {
      this.oldestRowId = id;
      this.oldestSince = performance.now();
    }
  }

  /** Counts the rows, unless the pause after the last count is still running. Never rejects. */
  async countIfDue(table: OutboxTable): Promise<void> {
    const startedAt = performance.now();
    if (startedAt < this.nextCountAt) {
      return;
    }
    this.nextCountAt = Infinity;
    this.rowCount = (await table.count(this.topic).catch(ignore)) ?? this.rowCount;
    const now = performance.now();
    this.nextCountAt = now + COUNT_PAUSE_FACTOR * (now - startedAt);
  }
}
