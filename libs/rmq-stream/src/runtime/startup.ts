import { hasCode, RmqStreamError } from '../core/errors.js';
import { describe } from '../core/text.js';

export interface Readiness {
  resolve(): void;
  /** Notes a failure, and tells whether it has failed the start. */
  failed(error: unknown): boolean;
}

/** Waiting does not mend these. */
const FATAL = [
  'ACCESS_REFUSED',
  'TOPOLOGY_CONFLICT',
  'NOT_FOUND',
  'STORE_MISMATCH',
  'STORE_DAMAGED',
  'NEWER_FORMAT',
  'INVALID_OPTIONS',
  'UNSUPPORTED_DEPENDENCY',
] as const;

/** Holds all handlers back until every source and sink is ready, so that a failed start has run none. */
export class Startup {
  readonly opened: Promise<void>;
  private open!: () => void;
  private deadline: NodeJS.Timeout | undefined;
  private readonly parts: Promise<void>[] = [];
  private readonly causes = new Map<Readiness, unknown>();

  /** In the background nothing fails the start, and nothing waits for anything else. */
  constructor(private readonly options: { timeout: number; background: boolean }) {
    this.opened = new Promise((resolve) => (this.open = resolve));
  }

  expect(): Readiness {
    let awaited = !this.options.background;
    let readiness!: Readiness;
    const part = new Promise<void>((resolve, reject) => {
      readiness = {
        resolve: () => {
          if (awaited) this.deadline?.refresh();
          awaited = false;
          this.causes.delete(readiness);
          resolve();
        },
        failed: (error) => {
          // The app must be able to start under an alarm, if only to say so.
          if (hasCode(error, 'BROKER_BLOCKED')) readiness.resolve();
          if (awaited) this.causes.set(readiness, error);
          if (!awaited || !hasCode(error, ...FATAL)) return false;
          reject(error);
          return true;
        },
      };
    });
    this.parts.push(part);
    return readiness;
  }

  async finish(): Promise<void> {
    const { timeout, background } = this.options;
    const late = (): Error => {
      const causes = [...new Set([...this.causes.values()].map(describe))].join('; ');
      return new RmqStreamError(
        'STARTUP_TIMEOUT',
        `The streams were not ready within ${timeout} ms: ${causes || 'RabbitMQ or the store has not answered'}. ` +
          'To start without waiting, set startup.background.',
      );
    };
    if (background) return this.open();
    // The time counts from the last part that became ready, since a thousand partitions take a while.
    await new Promise((resolve, reject) => {
      this.deadline = setTimeout(() => reject(late()), timeout);
      Promise.all(this.parts).then(resolve, reject);
    }).finally(() => clearTimeout(this.deadline));
    this.open();
  }
}
