import type { Clock } from '../core/clock.js';
import type { HealthReporter } from '../core/health.js';
import { abortable, backoff, ignore, sleep } from '../core/waiting.js';
import type { Isolation } from '../processing/isolation.js';
import { type Arrival, type InputRecord, isBatch, type Suspect } from '../processing/record.js';
import { digestOf } from '../state/digest.js';
import type { CrashLog } from './crash-log.js';
import type { Emit } from './input.js';
import type { ProgressRecord } from './progress-record.js';

/** Two starts that die before any progress follow a first crash, which makes three. */
const CRASH_LOOP_AT = 2;
/**
 * Tolerated in addition if the store shows progress that the crash log has missed. It is bounded,
 * since each start may commit a few messages before it reaches the same poison message.
 */
const EXTRA_CRASHES_AFTER_PROGRESS = 2;
/** Longer than the crash log's own delay, so that waiting for its write adds none. */
const CRASH_LOG_DELAY_MS = 50;
const WAIT = { first: 500, longest: 10_000 };

/** Work that runs alone in the process, under a name in the crash log. */
class IsolatedWork implements Suspect {
  crashes = 0;
  private exit: (() => void) | undefined;
  private deadline: NodeJS.Timeout | undefined;

  constructor(
    private readonly name: string,
    private readonly log: CrashLog,
    private readonly isolation: Isolation,
  ) {}

  async enter(signal: AbortSignal): Promise<void> {
    clearTimeout(this.deadline);
    this.exit ??= await this.isolation.enter(signal, this.log);
    this.crashes = await this.log.begin(this.name);
  }

  leave(ms = 0, succeeded = false): void {
    clearTimeout(this.deadline);
    if (ms > 0 && this.exit) return void (this.deadline = setTimeout(() => this.leave(), ms));
    if (this.exit ?? succeeded) this.log.end(this.name, succeeded);
    this.exit?.();
    this.exit = undefined;
  }
}

/**
 * Watches an input from its start until its oldest record is done. A process that dies in that
 * time has made no progress, and after a few of those the input is in a crash loop.
 */
export class Probation {
  private crashes = 0;
  private phase: 'off' | 'begun' | 'watching' = 'off';
  private suspect: IsolatedWork | undefined;

  constructor(
    private readonly name: string,
    private readonly log: CrashLog,
    private readonly isolation: Isolation,
    private readonly clock: Clock,
    private readonly health: HealthReporter,
    private readonly draining: AbortSignal,
    /** Only for a stream. It must be a position of the task's checkpoints. */
    private readonly progress: ProgressRecord | undefined,
  ) {}

  get isCrashLoop(): boolean {
    return this.crashes >= CRASH_LOOP_AT;
  }

  /**
   * Resolves once the broker has confirmed a publish, which it does not under an alarm. In a crash
   * loop it then waits, so that a process which dies of something else has taken nothing yet.
   */
  async begin(): Promise<void> {
    if (this.phase !== 'off') return;
    this.phase = 'begun';
    this.crashes = await abortable(this.countCrashes(), this.draining);
    if (!this.isCrashLoop) return;
    const text = `the last ${this.crashes} starts died before they got any work done`;
    this.health.raise('crash loop', `${text}. After a wait, what they held runs one at a time`);
    const wait = backoff(this.crashes - CRASH_LOOP_AT + 1, WAIT.first, WAIT.longest);
    await sleep(wait, this.draining, this.clock);
    this.health.forget('crash loop');
    this.draining.throwIfAborted();
  }

  /** Gives the records back. If they are the first since `begin`, the end of the very first ends the probation. */
  watch(arrival: Arrival): Arrival {
    if (this.phase !== 'begun') return arrival;
    this.phase = 'watching';
    const oldest = isBatch(arrival) ? arrival.at(0) : arrival;
    // A queue redelivers a whole pack, so each start could finish its first record and die of a later one.
    const observe = oldest.batch && oldest.offset === undefined ? whenAcknowledged : whenSettled;
    const first = observe(oldest, () => this.end(true));
    this.progress?.setOldestReceipt(first.receipt);
    return isBatch(arrival)
      ? { ...arrival, at: (index) => (index === 0 ? first : arrival.at(index)) }
      : first;
  }

  /** Call when the input has no work that an earlier process may have died of. */
  pass(): void {
    if (this.phase === 'begun') this.end(true);
  }

  /** Runs a step that must not be cut short again and again. It is told how often it has been. */
  async guard<T>(step: string, work: (crashes: number) => Promise<T>): Promise<T> {
    const name = `${this.name} ${step}`;
    const exit = this.isCrashLoop ? await this.isolation.enter(this.draining, this.log) : undefined;
    try {
      const result = await work(await this.log.begin(name));
      this.log.end(name, true);
      // What runs next may kill, and must not be taken for this step.
      await this.log.save();
      return result;
    } finally {
      this.log.end(name, false);
      exit?.();
    }
  }

  /** Emits the record as a suspect, and resolves once it is acknowledged. */
  async isolate(record: InputRecord, identity: string, emit: Emit): Promise<void> {
    const name = `${this.name} ${identity}`;
    const suspect = (this.suspect = new IsolatedWork(name, this.log, this.isolation));
    const settled = new Promise<void>((resolve) =>
      emit(this.watch(whenSettled({ ...record, suspect }, resolve))),
    );
    await abortable(settled, this.draining);
    suspect.leave(0, true);
  }

  /** A clean stop is no crash, and no progress either. */
  close(): void {
    this.suspect?.leave();
    if (this.phase !== 'off') this.end(false);
  }

  private end(succeeded: boolean): void {
    [this.phase, this.crashes] = ['off', 0];
    this.log.end(this.name, succeeded);
    if (succeeded && this.progress) {
      this.deleteProgressWhenLogged(this.progress).catch(ignore);
    }
  }

  /** Begins the activity in the crash log, and returns the number of crashes that count towards a crash loop. */
  private async countCrashes(): Promise<number> {
    const { log, name, progress } = this;
    progress?.startTracking();
    const [crashCount, hasProgressed] = await Promise.all([log.begin(name), progress?.load()]);
    return hasProgressed ? Math.max(0, crashCount - EXTRA_CRASHES_AFTER_PROGRESS) : crashCount;
  }

  private async deleteProgressWhenLogged(progress: ProgressRecord): Promise<void> {
    progress.markOldestDone();
    await sleep(CRASH_LOG_DELAY_MS, this.draining);
    await this.log.flush();
    if (this.phase === 'off') {
      progress.stopTracking();
    }
  }
}

function whenSettled(record: InputRecord, callback: () => void): InputRecord {
  const settle = (onAcknowledged?: () => void): void => {
    record.receipt?.settle(onAcknowledged);
    callback();
  };
  return { ...record, receipt: { settle } };
}

function whenAcknowledged(record: InputRecord, callback: () => void): InputRecord {
  const settle = (onAcknowledged?: () => void): void =>
    record.receipt?.settle(() => {
      onAcknowledged?.();
      callback();
    });
  return { ...record, receipt: { settle } };
}

/** Tells a message from others across restarts, without running any of the user's code. */
export function identityOf({ message }: InputRecord): string {
  return digestOf('', message.properties.correlationId ?? '', message);
}
