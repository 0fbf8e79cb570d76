import { abortable, within } from '../core/waiting.js';
import { getIsolationLevel } from '../options/handler-schema.js';
import { openCallScope, runInCallScope } from './call-scope.js';
import { classify } from './failure.js';
import { type Attempts, type Invoker, timedOut } from './invoker.js';
import type { ItemOutcome } from './item-outcome.js';
import type { Outcomes } from './outcomes.js';
import { PlannedCall, type Progress } from './progress.js';
import type { Permit } from './rate-limiter.js';
import type { TransactionResult, TransactionRunner } from './transaction-runner.js';
import { type Attempt, failedAttempt, type Halts, NOTHING, type WorkItem } from './work-item.js';

/** Where the items of a transaction go when it has ended. */
export interface TransactionListener {
  onCommitted(this: void, outcome: ItemOutcome): void;
  /** Another replica has recorded the outcome's ID, so its item is to be loaded again. */
  onRejected(this: void, outcome: ItemOutcome): void;
}

/** Makes the attempts that write to the database. An item keeps its key and its slot until its writes are committed. */
export class Transactor {
  constructor(
    private readonly runner: TransactionRunner,
    private readonly invoker: Invoker,
    private readonly outcomes: Outcomes,
    private readonly halts: Halts,
  ) {}

  /** Calls a handler with `transaction`, and returns the progress of each item. */
  async callHandler(
    items: readonly WorkItem[],
    attemptNumber: number,
    listener: TransactionListener,
  ): Promise<Progress[]> {
    const { invoker } = this;
    const { config } = items[0]!.handler!;
    let permit: Permit | undefined;
    let attempts: Attempts = NOTHING;
    const work = async (client: unknown): Promise<ItemOutcome[] | undefined> => {
      attempts = await invoker.attemptInTransaction(items, attemptNumber, permit, client);
      const failure = attempts.find((attempt) => attempt!.failure)?.failure;
      if (failure) {
        throw failure.error;
      }
      if (attempts.length === 0) {
        return undefined;
      }
      const outcomes = this.createOutcomes(items, attempts as readonly Attempt[]);
      return this.runCallbacks(outcomes, attempts as readonly Attempt[], client);
    };
    const result = await this.runner
      .run({
        items,
        options: { timeout: config.timeout, isolationLevel: getIsolationLevel(config) },
        signal: this.halts.draining,
        beforeBegin: async () => void (permit = await invoker.waitForStart(items)),
        work,
        onCommitted: listener.onCommitted,
      })
      .finally(() => permit?.redeem());
    return this.toProgress({ items, attemptNumber, attempts }, result, listener);
  }

  /** Commits the `onCommit` callbacks of a call that has succeeded. None is called twice: after a rollback, the handler runs again. */
  async commitCallbacks(
    items: readonly WorkItem[],
    attempts: readonly Attempt[],
    listener: TransactionListener,
  ): Promise<Progress[]> {
    // Created now, since their watermark must not pass outcomes that the transaction does not wait for.
    const outcomes = this.createOutcomes(items, attempts);
    const result = await this.runner.run({
      items,
      options: { timeout: items[0]!.handler!.config.timeout },
      signal: this.halts.abandoned,
      work: (client) => this.runCallbacks(outcomes, attempts, client),
      onCommitted: listener.onCommitted,
    });
    const attemptNumber = attempts[0]!.number;
    return this.toProgress({ items, attemptNumber, attempts }, result, listener);
  }

  private createOutcomes(items: readonly WorkItem[], attempts: readonly Attempt[]): ItemOutcome[] {
    return items.map((item, index) => this.outcomes.done(item, attempts[index]!));
  }

  /** Adds to `outcomes` the outputs that the callbacks create with `send()`, and returns them. */
  private async runCallbacks(
    outcomes: ItemOutcome[],
    attempts: readonly Attempt[],
    client: unknown,
  ): Promise<ItemOutcome[]> {
    for (const [index, { callbacks, context }] of attempts.entries()) {
      if (!context) {
        continue;
      }
      const outcome = outcomes[index]!;
      const handler = outcome.item.handler!;
      const scope = openCallScope([context]);
      const running = runInCallScope(scope, async () => {
        for (const callback of callbacks) {
          await callback(client as never);
        }
      });
      try {
        const limited = within(handler.config.timeout, running, () => timedOut(handler));
        await abortable(limited, this.halts.abandoned);
      } catch (error) {
        scope?.close('failed');
        throw error;
      }
      scope?.close('succeeded');
      outcome.replaceOutputs(context.getOutputs());
    }
    return outcomes;
  }

  private toProgress(
    call: FinishedCall,
    result: TransactionResult,
    listener: TransactionListener,
  ): Progress[] {
    const { items, attemptNumber } = call;
    if (result.kind === 'committed') {
      return items.map(() => 'finished');
    }
    if (result.kind === 'failed') {
      return assignFailure(call, result.error);
    }
    const rejected = result.kind === 'rejected' ? result.outcomes : [];
    rejected.forEach(listener.onRejected);
    const rejectedItems = new Set(rejected.map(({ item }) => item));
    const nextCall = this.halts.draining.aborted ? undefined : new PlannedCall(attemptNumber);
    return items.map((item) => (rejectedItems.has(item) ? 'finished' : nextCall));
  }
}

interface FinishedCall {
  readonly items: readonly WorkItem[];
  readonly attemptNumber: number;
  readonly attempts: Attempts;
}

/** Decides which items the `error` of a transaction counts against. The others are called again, in their order. */
function assignFailure(
  { items, attemptNumber, attempts }: FinishedCall,
  error: unknown,
): Progress[] {
  if (items.length === 1) {
    const own = attempts[0]?.failure;
    const isOwnError = own !== undefined && own.error === error;
    const failure = isOwnError ? own : classify(error, own ? undefined : 'commit-failed');
    return [failedAttempt(attemptNumber, failure)];
  }
  const failedCount = attempts.filter((attempt) => attempt!.failure).length;
  let nextCall = new PlannedCall(attemptNumber);
  if (failedCount === 0 || failedCount === items.length) {
    const secondHalf = new PlannedCall(attemptNumber);
    return items.map((_item, index) => (index < items.length >> 1 ? nextCall : secondHalf));
  }
  return attempts.map((attempt) => {
    if (!attempt!.failure) {
      return nextCall;
    }
    nextCall = new PlannedCall(attemptNumber);
    return attempt;
  });
}
