import { onAbort } from './waiting.js';

/** Lets code wait for a predicate over state whose owner calls `notify` on each change. */
export class Condition {
  private readonly checks = new Set<() => void>();

  notify(): void {
    if (this.checks.size > 0) for (const check of this.checks) check();
  }

  /** Rejects with the signal's reason if that aborts first. */
  until(holds: () => boolean, signal: AbortSignal): Promise<void> {
    if (holds()) return Promise.resolve();
    return new Promise((resolve, reject) => {
      const check = (): void => {
        if (!holds()) return;
        this.checks.delete(check);
        unlink();
        resolve();
      };
      this.checks.add(check);
      const unlink = onAbort(signal, () => {
        this.checks.delete(check);
        reject(signal.reason as Error);
      });
    });
  }
}
