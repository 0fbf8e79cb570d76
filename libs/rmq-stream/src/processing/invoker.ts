import type { Cancel } from '../core/clock.js';
import { RmqStreamError } from '../core/errors.js';
import { type Linked, LinkedList } from '../core/linked-list.js';
import type { IncomingMessage } from '../core/message.js';
import type { HandlerSpan } from '../core/telemetry.js';
import { type MaybePromise, onAbort, stopped } from '../core/waiting.js';
import { type CallScope, openCallScope, runInCallScope } from './call-scope.js';
import { Context, type ContextSurroundings } from './context.js';
import { classify, type Failure, refusal } from './failure.js';
import type { Firings } from './firing.js';
import type { Isolation } from './isolation.js';
import { StateNotReady } from './lookups.js';
import type { Handler } from './plan.js';
import type { Permit, RateLimiter } from './rate-limiter.js';
import { emitBatchResult, emitResult } from './return-values.js';
import { type Attempt, type Halts, NOTHING, type WorkItem } from './work-item.js';

/** One entry for each item. It is missing where the attempt was abandoned, which does not count. */
export type Attempts = readonly (Attempt | undefined)[];

/** A method that has been called and has not finished. */
interface Call extends Linked<Call> {
  readonly handler: Handler;
  readonly interrupt: (reason: Error) => void;
  cancelTimeout: Cancel | undefined;
}

/** How long a suspect that has succeeded stays alone while it waits for its acknowledgement. */
const ACKNOWLEDGEMENT_WAIT = 1000;

/** Calls a handler once, for an item or a batch of them, within its timeout. */
export class Invoker {
  private readonly running = new LinkedList<Call>();
  private arming: NodeJS.Immediate | undefined;

  constructor(
    private readonly surroundings: ContextSurroundings,
    private readonly firings: Firings | undefined,
    private readonly startSpan: ((message: IncomingMessage) => HandlerSpan) | undefined,
    private readonly isolation: Isolation,
    private readonly limiters: ReadonlyMap<Handler, RateLimiter>,
    private readonly halts: Halts,
  ) {
    onAbort(halts.abandoned, () => this.running.toArray().forEach((it) => it.interrupt(stopped())));
  }

  attempt(items: readonly WorkItem[], number: number): MaybePromise<Attempts> {
    if (items.length === 0) return NOTHING;
    return items[0]!.record.suspect || !this.isolation.isOpen || this.limiterOf(items[0]!)
      ? this.callInTurn(items, number)
      : this.call(items, number, undefined);
  }

  /**
   * Call after `waitForStart`. A batch that fails is not halved. The result is empty, and nothing is
   * called, if `permit` has expired or a suspect has begun to run while the transaction was opened.
   */
  attemptInTransaction(
    items: readonly WorkItem[],
    number: number,
    permit: Permit | undefined,
    client: unknown,
  ): MaybePromise<Attempts> {
    const isPermitted = permit?.redeem() ?? true;
    const mayStart = items[0]!.record.suspect ?? (isPermitted && this.isolation.isOpen);
    return mayStart ? this.callAndRelease(items, number, client) : NOTHING;
  }

  /** Waits for the rate limit and for crash isolation, or until the task drains. The caller must redeem the permit. */
  async waitForStart([item]: readonly WorkItem[]): Promise<Permit | undefined> {
    const { draining } = this.halts;
    const limiter = this.limiterOf(item!);
    const { suspect } = item!.record;
    let permit: Permit | undefined;
    try {
      do {
        permit?.redeem();
        if (!suspect) {
          await this.isolation.opened(draining);
        }
        permit = await limiter?.acquire(draining);
        await suspect?.enter(draining);
      } while (!suspect && !this.isolation.isOpen);
    } catch (error) {
      if (!draining.aborted) {
        permit?.redeem();
        throw error;
      }
    }
    return permit;
  }

  /** Adding to a window, or dropping expired state, calls no method. */
  private limiterOf({ handler, isDue, fires }: WorkItem): RateLimiter | undefined {
    const { config, onTimer } = handler!;
    if (!config.rateLimit) return undefined;
    return (config.window ? fires : !isDue || onTimer) ? this.limiters.get(handler!) : undefined;
  }

  private async callInTurn(items: readonly WorkItem[], number: number): Promise<Attempts> {
    (await this.waitForStart(items))?.redeem();
    return this.halts.draining.aborted ? NOTHING : this.callAndRelease(items, number, undefined);
  }

  /** Ends the isolation of a suspect after its call. */
  private async callAndRelease(
    items: readonly WorkItem[],
    number: number,
    client: unknown,
  ): Promise<Attempts> {
    const attempts = await this.call(items, number, client);
    items[0]!.record.suspect?.leave(attempts[0]?.failure ? 0 : ACKNOWLEDGEMENT_WAIT);
    return attempts;
  }

  private call(
    items: readonly WorkItem[],
    number: number,
    client: unknown,
  ): MaybePromise<Attempts> {
    const startedAt = this.surroundings.clock.elapsed();
    const contexts = items.map((item) => {
      const span = this.startSpan?.(item.record.message);
      return new Context(item, number, span, this.surroundings, client);
    });
    const scope = openCallScope(contexts);
    let pending: Promise<void> | undefined;
    try {
      const { span } = contexts[0]!;
      pending = runInCallScope(scope, () =>
        span ? span.run(() => this.invoke(items, contexts)) : this.invoke(items, contexts),
      );
    } catch (error) {
      return this.conclude(items, contexts, scope, startedAt, classify(error));
    }
    if (!pending) return this.conclude(items, contexts, scope, startedAt, undefined);
    return this.watch(pending, items[0]!.handler!, contexts, scope).then((failure) =>
      this.conclude(items, contexts, scope, startedAt, failure),
    );
  }

  private invoke(items: readonly WorkItem[], contexts: Context[]): Promise<void> | undefined {
    const item = items[0]!;
    const context = contexts[0]!;
    const { call, config } = item.handler!;
    if (item.fires) return this.firings!.fire(item, context);
    if (config.batch) {
      const values = items.map((one, index) => this.valueOf(one, contexts[index]!));
      const sound = contexts.filter(({ failure }) => !failure);
      if (sound.length === 0) return undefined;
      const soundValues = values.filter((_, index) => !contexts[index]!.failure);
      return emitBatchResult(call(soundValues, [...sound]), sound, config.sink);
    }
    const value = this.valueOf(item, context);
    if (context.failure) return undefined;
    if (config.window) return void this.firings!.addToWindow(item, context, value);
    return emitResult(call(value, context), context, config.sink);
  }

  private valueOf(item: WorkItem, context: Context): unknown {
    try {
      return item.value(this.surroundings.plan.decode);
    } catch (error) {
      context.failure = refusal('undecodable', error);
      return undefined;
    }
  }

  private watch(
    pending: Promise<void>,
    handler: Handler,
    contexts: Context[],
    scope: CallScope | undefined,
  ): Promise<Failure | undefined> {
    return new Promise((resolve) => {
      const end = (failure?: Failure): void => {
        call.cancelTimeout?.();
        if (this.running.delete(call)) this.isolation.count(-1);
        resolve(failure);
      };
      const interrupt = (reason: Error): void => {
        end(classify(reason));
        // Abort listeners and an Observable's teardown are code of the attempt.
        runInCallScope(scope, () => contexts.forEach((context) => context.abandon(reason)));
      };
      const call: Call = { handler, interrupt, cancelTimeout: undefined };
      this.running.add(call);
      this.isolation.count(1);
      this.arming ??= setImmediate(() => this.armTimeouts());
      pending.then(
        () => end(),
        (error: unknown) => end(classify(error)),
      );
    });
  }

  /** Only for calls that outlast their turn of the event loop, since a timer costs more than most handlers. */
  private armTimeouts(): void {
    this.arming = undefined;
    for (const call of this.running.toArray()) {
      const { timeout } = call.handler.config;
      if (timeout === Infinity) continue;
      call.cancelTimeout ??= this.surroundings.clock.after(timeout, () =>
        call.interrupt(timedOut(call.handler)),
      );
    }
  }

  private conclude(
    items: readonly WorkItem[],
    contexts: Context[],
    scope: CallScope | undefined,
    startedAt: number,
    thrown: Failure | undefined,
  ): MaybePromise<Attempts> {
    const handler = items[0]!.handler!;
    // No timer can interrupt a handler that blocks the event loop.
    const isLate = this.surroundings.clock.elapsed() - startedAt > handler.config.timeout;
    const failure = thrown ?? (isLate ? classify(timedOut(handler)) : undefined);
    const attempts = runInCallScope(scope, () => contexts.map((context) => context.close(failure)));
    const hasBatchOutputs = !!scope?.sendCount && items.length > 1 && !handler.config.transaction;
    // A failure delays the later messages of its batch, which then commit separately.
    const mustRepeat = hasBatchOutputs && attempts.some((attempt) => attempt.failure);
    scope?.close(
      mustRepeat || attempts.every((attempt) => attempt.failure) ? 'failed' : 'succeeded',
    );
    if (this.halts.abandoned.aborted) return NOTHING;
    if (hasBatchOutputs && !failure) {
      if (mustRepeat) {
        return this.repeatInParts(items, attempts);
      }
      for (const item of items) {
        item.sharesOutputs = true;
      }
    }
    return failure &&
      items.length > 1 &&
      !(failure.error instanceof StateNotReady) &&
      !handler.config.transaction
      ? this.bisect(items, attempts[0]!.number)
      : attempts;
  }

  /** A batch that fails as a whole is halved until the failing item stands alone. Only that counts as its attempt. */
  private async bisect(items: readonly WorkItem[], number: number): Promise<Attempts> {
    const half = items.length >> 1;
    const attempts: (Attempt | undefined)[] = [];
    for (const part of [items.slice(0, half), items.slice(half)]) {
      const made = this.halts.stopping.aborted ? NOTHING : await this.attempt(part, number);
      part.forEach((_, index) => attempts.push(made[index]));
    }
    return attempts;
  }

  /**
   * Discards the results of a batch whose `send()` outputs cannot commit with all its messages.
   * Failures stand. The other messages run again, in parts that each commit in one checkpoint.
   */
  private async repeatInParts(
    items: readonly WorkItem[],
    discarded: readonly Attempt[],
  ): Promise<Attempts> {
    const attempts: (Attempt | undefined)[] = [];
    while (attempts.length < items.length) {
      const start = attempts.length;
      const first = discarded[start]!;
      if (first.failure) {
        attempts.push(first);
        continue;
      }
      const part = items.slice(start, findPartEnd(discarded, start));
      const repeated = this.halts.stopping.aborted
        ? NOTHING
        : await this.attempt(part, first.number);
      part.forEach((_, index) => attempts.push(repeated[index]));
    }
    return attempts;
  }
}

/** Returns the exclusive end index of the attempts from `start` that commit in one checkpoint. */
function findPartEnd(attempts: readonly Attempt[], start: number): number {
  let end = start;
  while (end < attempts.length && !attempts[end]!.failure) {
    end++;
  }
  return end;
}

export function timedOut({ name, config }: Handler): RmqStreamError {
  const text = `${name} did not finish within its timeout of ${config.timeout} ms.`;
  return new RmqStreamError('HANDLER_TIMEOUT', text);
}
