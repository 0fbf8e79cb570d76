import { printable } from './text.js';
import { onAbort } from './waiting.js';

export interface Log {
  log(message: string): void;
  warn(message: string): void;
  error(message: string): void;
}

interface SlowOperationReport {
  readonly topic: string;
  readonly reason: string;
  readonly timeoutMs: number;
  /** Nothing is raised after it has aborted. */
  readonly signal: AbortSignal;
}

const NOTICE_INTERVAL = 10_000;

/** What keeps one source or sink from working. Each cause is logged once, not once a message. */
export class HealthReporter {
  private readonly active = new Map<string, { reason: string; loggedAt: number }>();
  private readonly notices = new Map<string, { loggedAt: number; skipped: number }>();

  constructor(
    private readonly subject: string,
    private readonly logger: Log,
  ) {}

  get reasons(): string[] {
    return [...this.active.values()].map(({ reason }) => reason);
  }

  has(topic: string): boolean {
    return this.active.has(topic);
  }

  raise(topic: string, reason: string): void {
    const known = this.active.get(topic);
    if (known?.reason === reason) return;
    const now = performance.now();
    const quiet = known !== undefined && now - known.loggedAt < NOTICE_INTERVAL;
    this.active.set(topic, { reason, loggedAt: quiet ? known.loggedAt : now });
    if (!quiet) this.logger.error(this.line(reason));
  }

  /** Settles as `operation` does. While that takes longer than `timeoutMs`, `reason` is raised. */
  async raiseIfSlow<T>(
    { topic, reason, timeoutMs, signal }: SlowOperationReport,
    operation: Promise<T>,
  ): Promise<T> {
    const timer = setTimeout(() => this.raise(topic, reason), timeoutMs);
    const unlink = onAbort(signal, () => clearTimeout(timer));
    try {
      return await operation;
    } finally {
      unlink();
      clearTimeout(timer);
      this.clear(topic);
    }
  }

  clear(topic: string): void {
    if (this.active.delete(topic) && this.active.size === 0) this.info('working again');
  }

  /** Drops a trouble whose work was given up, which is no recovery. */
  forget(topic: string): void {
    this.active.delete(topic);
  }

  info(text: string): void {
    this.logger.log(this.line(text));
  }

  /** A warning that can recur with every message, so that repeats are counted instead. */
  notice(topic: string, text: string): void {
    const known = this.notices.get(topic);
    const now = performance.now();
    if (known && now - known.loggedAt < NOTICE_INTERVAL) {
      known.skipped++;
      return;
    }
    this.notices.set(topic, { loggedAt: now, skipped: 0 });
    const more = known?.skipped ? ` (and ${known.skipped} more since the last such line)` : '';
    this.logger.warn(this.line(text + more));
  }

  private line(text: string): string {
    return printable(`${this.subject}: ${text}`);
  }
}
