import { quote } from '../core/text.js';
import { ignore, type MaybePromise } from '../core/waiting.js';
import type { SourceConfig } from '../options/endpoint-schemas.js';
import type { StateCache } from '../state/state-cache.js';
import type { StreamTime } from '../state/stream-time.js';
import type { Deferrals } from './deferrals.js';
import { type Failure, refusal } from './failure.js';
import type { Firings } from './firing.js';
import type { Invoker } from './invoker.js';
import type { ItemOutcome } from './item-outcome.js';
import type { Outcomes } from './outcomes.js';
import type { Plan } from './plan.js';
import { isAttempt, PlannedCall, type Progress } from './progress.js';
import { dueRecord } from './record.js';
import type { Retries } from './retries.js';
import type { TransactionListener, Transactor } from './transactor.js';
import { type Attempt, failedAttempt, type Halts, WorkItem } from './work-item.js';

type Pending = Promise<void> | undefined;

/** What only a source with state has. */
export interface Stateful {
  readonly states: StateCache;
  readonly firings: Firings;
  readonly time: StreamTime;
}

export interface ExecutorSetup {
  readonly plan: Plan;
  readonly invoker: Invoker;
  readonly transactor: Transactor;
  readonly retries: Retries;
  readonly outcomes: Outcomes;
  readonly deferrals: Deferrals;
  readonly stateful: Stateful | undefined;
  readonly halts: Halts;
  /** Adds an outcome to the next checkpoint. */
  readonly emit: (outcome: ItemOutcome) => void;
  /** Loads the item of a rejected outcome again. */
  readonly reload: (outcome: ItemOutcome) => void;
}

/** Items that were started together. */
interface Run {
  readonly items: readonly WorkItem[];
  readonly progress: readonly Progress[];
  /** The runs of the windows that their outcomes have closed. */
  readonly closings: Promise<void>[];
}

/**
 * Takes items from their dedup check through attempts and retries to an outcome, in order. It
 * returns a promise only where something has to wait, so a synchronous handler costs none.
 */
export class Executor {
  private readonly plan: Plan;
  private readonly transactionListener: TransactionListener;

  constructor(private readonly setup: ExecutorSetup) {
    this.plan = setup.plan;
    this.transactionListener = {
      onCommitted: (outcome) => this.finish(outcome),
      onRejected: (outcome) => {
        this.release(outcome.item, undefined);
        setup.reload(outcome);
      },
    };
  }

  run(items: readonly WorkItem[]): Pending {
    const clash = items.findIndex(({ claim }) => claim && !claim.take());
    return clash === -1 ? this.runClaimed(items) : this.runAround(items, clash);
  }

  /** A repeat of running work waits for it, holding no claim and no slot meanwhile. */
  private async runAround(items: readonly WorkItem[], clash: number): Promise<void> {
    await this.runClaimed(items.slice(0, clash));
    await this.setup.retries.aside(items[clash]!.claim!.whenFree());
    if (!this.setup.halts.draining.aborted) await this.run(items.slice(clash));
  }

  private runClaimed(items: readonly WorkItem[]): Pending {
    // The broker's own auto-ack has no prefetch, and would flood the process with a backlog.
    for (const { record } of items) {
      if (this.plan.acknowledgesEarly(record)) {
        record.receipt?.settle();
      }
    }
    const screened = items.map((item) => this.screen(item));
    const runnable = screened.some(Boolean) ? items.filter((_, index) => !screened[index]) : items;
    const conclude = (made: readonly Progress[]): Pending => {
      let next = 0;
      const progress = runnable === items ? made : screened.map((entry) => entry ?? made[next++]);
      return this.conclude(items, progress);
    };
    const made = this.attempt(runnable, (runnable[0]?.record.wait?.attempts ?? 0) + 1);
    return made instanceof Promise ? made.then(conclude) : conclude(made);
  }

  private attempt(items: readonly WorkItem[], number: number): MaybePromise<readonly Progress[]> {
    return this.plan.transactional && items.length > 0
      ? this.setup.transactor.callHandler(items, number, this.transactionListener)
      : this.setup.invoker.attempt(items, number);
  }

  /** Settles repeats, conflicts and refusals. Gives nothing for an item that is to run. */
  private screen(item: WorkItem): Progress {
    const {
      claim,
      id,
      verdict,
      record: { replay, wait },
    } = item;
    if (typeof verdict === 'string') return 'skipped';
    if (this.setup.deferrals.isStale(item)) return 'stale';
    // To replay an `id-conflict` letter is to ask that it run all the same.
    const onConflict =
      claim?.conflicts && !wait && !(replay && claim.hasDiedInConflict)
        ? (this.plan.source.dedup?.onConflict ?? 'dead-letter')
        : 'handle';
    if (claim?.isRepeat || onConflict === 'drop') return 'duplicate';
    if (onConflict === 'handle' && verdict) return failedAttempt(0, verdict);
    if (onConflict === 'handle')
      return !item.isDue && this.setup.deferrals.mustWait(item) ? 'waits' : undefined;
    return failedAttempt(0, refusal('id-conflict', describeConflict(id!, this.plan.source)));
  }

  /** Brings each item to its outcome, in order. A failed item holds up those behind it. */
  private conclude(items: readonly WorkItem[], progress: readonly Progress[]): Pending {
    const closings: Promise<void>[] = [];
    const index = this.finishReadyItems({ items, progress, closings }, 0);
    if (index < items.length) {
      const copy = items.map((_item, position) => progress[position]);
      return this.concludeRemaining({ items, progress: copy, closings }, index);
    }
    return closings.length > 0 ? Promise.all(closings).then(ignore) : undefined;
  }

  private async concludeRemaining(
    run: Run & { progress: Progress[] },
    from: number,
  ): Promise<void> {
    for (let index = from; index < run.items.length; index = this.finishReadyItems(run, index)) {
      const indexes = findGroup(run.progress, index);
      const reached = await this.advance(
        indexes.map((position) => run.items[position]!),
        indexes.map((position) => run.progress[position]),
      );
      indexes.forEach((position, offset) => (run.progress[position] = reached[offset]));
    }
    await Promise.all(run.closings);
  }

  /** Finishes the items from `from` on that need no further step, and returns the index of the first that does. */
  private finishReadyItems({ items, progress, closings }: Run, from: number): number {
    const { outcomes, halts } = this.setup;
    const hasCallbacks = progress.some((entry) => isAttempt(entry) && entry.callbacks.length > 0);
    for (let index = from; index < items.length; index++) {
      const item = items[index]!;
      const reached = progress[index];
      if (reached === 'finished') {
        continue;
      }
      if (!reached || halts.abandoned.aborted) {
        items.slice(index).forEach((remaining) => this.release(remaining, undefined));
        break;
      }
      if (reached === 'stale') {
        this.finish(outcomes.stale(item));
      } else if (reached === 'waits') {
        this.finish(outcomes.deferred(item));
      } else if (typeof reached === 'string') {
        this.finish(outcomes.dropped(item, reached));
      } else if (reached instanceof PlannedCall || reached.failure || hasCallbacks) {
        return index;
      } else {
        const closing = this.closeWindows(this.finish(outcomes.done(item, reached)));
        if (closing) {
          closings.push(closing);
        }
      }
    }
    return items.length;
  }

  /** Takes the next step for a group from `findGroup`, and returns the new progress of its items. */
  private async advance(
    items: readonly WorkItem[],
    progress: readonly Progress[],
  ): Promise<readonly Progress[]> {
    const first = progress[0] as PlannedCall | Attempt;
    if (first instanceof PlannedCall) {
      return this.attempt(items, first.attemptNumber);
    }
    if (first.failure) {
      return [await this.handleFailure(items[0]!, first.number, first.failure)];
    }
    const attempts = progress as readonly Attempt[];
    return this.setup.transactor.commitCallbacks(items, attempts, this.transactionListener);
  }

  private async handleFailure(item: WorkItem, number: number, failure: Failure): Promise<Progress> {
    const { retries, outcomes } = this.setup;
    const next = await retries.after(item, number, failure);
    if (next === 'give-back') {
      return undefined;
    }
    if (next === 'retry' || next === 'again') {
      return new PlannedCall(next === 'again' ? number : number + 1);
    }
    this.finish(
      next === 'dead'
        ? outcomes.dead(item, number, failure)
        : outcomes.deferred(item, { attempts: number, error: failure.error, ...next }),
    );
    return 'finished';
  }

  private finish(outcome: ItemOutcome): ItemOutcome {
    this.release(outcome.item, outcome);
    this.setup.emit(outcome);
    return outcome;
  }

  /** Makes the outcome visible to the next item of its key and of its ID. */
  private release(item: WorkItem, outcome: ItemOutcome | undefined): void {
    if (outcome?.sealed) this.setup.stateful!.states.set(item.state!, outcome.sealed.bytes);
    item.claim?.free(outcome?.idChange);
    this.setup.retries.ended(item, outcome?.kind);
  }

  /** At once, rather than through the index: on a backlog, one key's closed windows would pile up. */
  private closeWindows({ item, sealed }: ItemOutcome): Pending {
    if (!this.plan.windows || item.record.suspect || this.setup.halts.draining.aborted)
      return undefined;
    const { states, firings, time } = this.setup.stateful!;
    if (!sealed || !time.hasClosed(sealed.due)) return undefined;
    const found = { ...firings.admit(item.key!), state: states.hold(item.state!.key) };
    const due = new WorkItem(
      dueRecord(item.key!, time.now(), item.record.member),
      item.arrivedAt,
      found,
    );
    // A fresh stack, since this recurs for each closed window.
    return Promise.resolve().then(() => this.run([due]));
  }
}

/**
 * Returns the indexes of the items that take their next step together with the one at `start`:
 * those of one planned call, or the successful attempts up to the next failure, or a failed attempt alone.
 */
function findGroup(progress: readonly Progress[], start: number): number[] {
  const first = progress[start];
  const isSuccess = (entry: Progress): boolean => isAttempt(entry) && !entry.failure;
  const belongs = (entry: Progress): boolean =>
    first instanceof PlannedCall ? entry === first : isSuccess(first) && isSuccess(entry);
  const indexes = [start];
  for (let index = start + 1; index < progress.length; index++) {
    if (belongs(progress[index])) {
      indexes.push(index);
    } else if (typeof progress[index] !== 'string') {
      break;
    }
  }
  return indexes;
}

/** Returns the error text of an `id-conflict` dead letter. */
function describeConflict(id: string, { name, dedup }: SourceConfig): string {
  if (dedup?.id !== undefined) {
    return (
      `The ID ${quote(id)} has been used for a message with another body, routing key or type. ` +
      `If producers share one ID between messages, change sources.${name}.dedup.id, or set dedup.onConflict: 'handle'.`
    );
  }
  return (
    `The correlation ID ${quote(id)} has been used for a message with another message ID, body, routing key or type. ` +
    `If producers share a correlation ID between messages, set dedup.id: 'messageId' on sources.${name}, ` +
    `or a function that returns their ID. If only the message ID differs and this is a duplicate, set dedup.id: 'correlationId'.`
  );
}
