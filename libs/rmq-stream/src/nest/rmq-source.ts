import type { AppAdmin } from '../admin/app-admin.js';
import type { ClosedWindow } from '../core/context.js';
import { misuse } from '../core/errors.js';
import type { InFlightReport, KeyReport } from '../core/reports.js';
import type {
  DeadLetterFilter,
  ReplayOptions,
  ReplayReport,
} from '../dead-letters/dead-letter-queue.js';
import type { DeadLetter } from '../dead-letters/letter.js';
import type { Runtime } from '../runtime/runtime.js';
import type { SourceStatus } from '../runtime/status.js';

/** A source, as `@InjectSource(name)` gives it. */
export class RmqSource<State = unknown> {
  readonly #runtime: Runtime;
  readonly #admin: AppAdmin;

  constructor(
    readonly name: string,
    runtime: Runtime,
    admin: AppAdmin,
  ) {
    this.#runtime = runtime;
    this.#admin = admin;
  }

  /** Resolves once the message that `endOfStream` picked, and all before it, are acknowledged. */
  get ended(): Promise<void> {
    return this.#runtime.source(this.name).ended;
  }

  /** No handler starts after this. Running ones finish, and waiting messages return to the queue. */
  pause(): void {
    this.#runtime.source(this.name).setPaused(true);
  }

  resume(): void {
    this.#runtime.source(this.name).setPaused(false);
  }

  status(): Promise<SourceStatus> {
    return this.#runtime.source(this.name).status();
  }

  /** What is running, waiting and delayed, over all instances of the app. */
  inFlight(): Promise<InFlightReport> {
    return this.#admin.inFlight(this.name);
  }

  /** A key's state, timers and windows as plain JSON, from whichever instance can read them. */
  inspectKey(key: string): Promise<KeyReport> {
    return this.#admin.key(this.name, key);
  }

  /** A key's committed state, or nothing if it has none. */
  getState(key: string): Promise<State | undefined> {
    return this.#runtime.source(this.name).readState(key) as Promise<State | undefined>;
  }

  /** A key's committed windows that are still open, earliest first. A handler without `key` has the key `''`. */
  getWindows<Aggregate = State>(key = ''): Promise<ClosedWindow<Aggregate>[]> {
    return this.#runtime.source(this.name).readWindows(key) as Promise<ClosedWindow<Aggregate>[]>;
  }

  /** The first `limit` (default 100) matching dead letters. They stay in their queue. */
  listDeadLetters(filter?: DeadLetterFilter & { limit?: number }): Promise<DeadLetter[]> {
    return this.#runtime.source(this.name).deadLetters.list(filter);
  }

  /** Deletes the matching dead letters for good, and gives their number. To delete all, pass `{ all: true }`. */
  async discardDeadLetters({
    all,
    ...filter
  }: DeadLetterFilter & { all?: boolean }): Promise<number> {
    if (!all && (filter.id ?? filter.reason ?? filter.where) === undefined)
      throw misuse('discardDeadLetters() needs "id", "reason", "where" or "all".');
    return this.#runtime.source(this.name).deadLetters.discard(filter);
  }

  /**
   * Sends dead letters back to run again, and parked outputs on to their sink. With an `id` that
   * matches one dead letter, `value` (for the source's codec) or `body` replaces its content. If the
   * source could not read the result, it rejects with `INVALID_USE` and keeps the dead letter.
   */
  replayDeadLetters(options?: ReplayOptions & { value?: unknown }): Promise<ReplayReport> {
    return this.#runtime.source(this.name).replay(options);
  }

  /** Makes dead letters of the outputs that a sink is refusing now, and gives their number. */
  parkStuckOutputs(): Promise<number> {
    return this.#runtime.source(this.name).park();
  }
}
