import { Semaphore } from 'async-mutex';
import type { Checkpointer, RejectedOutcomes } from '../checkpoint/checkpointer.js';
import type { Journal } from '../checkpoint/journal.js';
import { Condition } from '../core/condition.js';
import type { HealthReporter } from '../core/health.js';
import { Retrier } from '../core/retrier.js';
import type { StoreTransaction, TransactionFailure, TransactionOptions } from '../core/store.js';
import { describe } from '../core/text.js';
import { abortable, backoff, ignore, onAbort, sleep } from '../core/waiting.js';
import type { ItemOutcome } from './item-outcome.js';
import type { Halts, WorkItem } from './work-item.js';

/** After this many conflicts a call runs beside no other transaction of its task, so that it cannot starve. */
const EXCLUSIVE_CONFLICT_COUNT = 2;
/** From then on only other clients conflict with it. After this many conflicts in all, health reports that. */
const REPORTED_CONFLICT_COUNT = 30;
const CONFLICT_BACKOFF_MS = { first: 1, longest: 500 };

/** Runs `work` so that services which get no `ctx.tx` find `client` by themselves. */
export type TransactionScope = (client: unknown, work: () => Promise<void>) => Promise<void>;

export type TransactionResult =
  | { readonly kind: 'committed' }
  | { readonly kind: 'failed'; readonly error: unknown }
  /** Rolled back through no fault of the handler, which is to be called again. */
  | { readonly kind: 'repeat' }
  | RejectedOutcomes<ItemOutcome>
  /** The task is stopping, and the items return to their queue. */
  | { readonly kind: 'stopped' };

export interface TransactionRequest {
  readonly items: readonly WorkItem[];
  readonly options: TransactionOptions;
  /** Once it aborts, no transaction is opened for this request. */
  readonly signal: AbortSignal;
  /** All that must be waited for before the transaction opens. */
  readonly beforeBegin?: () => Promise<void>;
  /** Does the handler's writes. Returns the items' outcomes, or `undefined` to roll back and repeat. */
  readonly work: (client: unknown) => Promise<readonly ItemOutcome[] | undefined>;
  /** Called for each outcome once it is committed. It must add the outcome to the collector. */
  readonly onCommitted: (outcome: ItemOutcome) => void;
}

export interface TransactionRunnerSetup {
  /** Absent for a source without a store, which has no transactions. */
  readonly journal: Journal | undefined;
  readonly checkpointer: Checkpointer<ItemOutcome>;
  readonly concurrency: number;
  readonly scope: TransactionScope | undefined;
  readonly health: HealthReporter;
  readonly halts: Halts & { readonly closed: AbortSignal };
}

/** Runs each handler call of a session in a transaction of its own. Nothing waits while one is open. */
export class TransactionRunner {
  private readonly semaphore: Semaphore;
  private readonly retrier: Retrier;
  private readonly commitEnded = new Condition();
  private committingCount = 0;

  constructor(private readonly setup: TransactionRunnerSetup) {
    this.semaphore = new Semaphore(setup.concurrency);
    this.retrier = new Retrier(setup.health, 'transactions');
    onAbort(setup.halts.closed, () => this.retrier.giveUp());
  }

  async run(request: TransactionRequest): Promise<TransactionResult> {
    const { checkpointer, concurrency, halts } = this.setup;
    const { items } = request;
    // An earlier outcome of the same key or ID must not be committed after this one.
    await checkpointer.collector.commitEarlierOutcomes()?.catch(ignore);
    const weight = items[0]!.conflictCount < EXCLUSIVE_CONFLICT_COUNT ? 1 : concurrency;
    const result = await this.semaphore.runExclusive(() => this.transact(request), weight);
    if (result.kind === 'stopped') {
      return result;
    }
    if (result.kind !== 'transaction' || result.cause === 'handler') {
      this.retrier.succeeded();
      return result.kind === 'transaction' ? { kind: 'failed', error: result.error } : result;
    }
    const conflictCount = result.cause === 'conflict' ? ++items[0]!.conflictCount : Infinity;
    if (conflictCount < REPORTED_CONFLICT_COUNT) {
      const { first, longest } = CONFLICT_BACKOFF_MS;
      await sleep(backoff(conflictCount, first, longest), halts.draining);
    } else {
      await this.reportFailure(result.error, halts.draining);
    }
    return { kind: 'repeat' };
  }

  /** Resolves when no commit is in flight. One that finished after its session would go unnoticed by the next. */
  waitForCommits(signal: AbortSignal): Promise<void> {
    return this.commitEnded.until(() => this.committingCount === 0, signal);
  }

  private async transact(
    request: TransactionRequest,
  ): Promise<TransactionResult | TransactionFailure> {
    const { scope, halts } = this.setup;
    await request.beforeBegin?.();
    const transaction = await this.begin(request);
    if (!transaction) {
      return { kind: 'stopped' };
    }
    try {
      let outcomes: readonly ItemOutcome[] | undefined;
      const failure = await transaction.run((client) => {
        const work = async (): Promise<void> => void (outcomes = await request.work(client));
        return scope ? scope(client, work) : work();
      });
      if (halts.abandoned.aborted) {
        return { kind: 'stopped' };
      }
      if (failure || !outcomes) {
        return failure ?? { kind: 'repeat' };
      }
      return await this.commit(transaction, outcomes, request.onCommitted);
    } finally {
      await transaction.rollBack();
    }
  }

  /** Tries until the store works. Returns `undefined` once `signal` has aborted. */
  private async begin({
    options,
    signal,
  }: TransactionRequest): Promise<StoreTransaction | undefined> {
    while (!signal.aborted) {
      const beginning = this.setup.journal!.beginTransaction(options);
      try {
        return await abortable(beginning, signal);
      } catch (error) {
        beginning.then((late) => late.rollBack(), ignore);
        await this.reportFailure(error, signal);
      }
    }
    return undefined;
  }

  private async commit(
    transaction: StoreTransaction,
    outcomes: readonly ItemOutcome[],
    onCommitted: TransactionRequest['onCommitted'],
  ): Promise<TransactionResult | TransactionFailure> {
    this.committingCount++;
    try {
      const failure = await this.setup.checkpointer.commitTransaction(transaction, outcomes);
      if (failure) {
        return failure;
      }
      outcomes.forEach(onCommitted);
      return { kind: 'committed' };
    } finally {
      this.committingCount--;
      this.commitEnded.notify();
    }
  }

  private reportFailure(error: unknown, signal: AbortSignal): Promise<void> {
    return this.retrier.failed(`A transaction failed: ${describe(error)}`, signal);
  }
}
