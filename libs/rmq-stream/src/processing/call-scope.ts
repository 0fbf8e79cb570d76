// Connects `RmqSink.send()` to the handler call in whose async context it runs.
import { AsyncLocalStorage } from 'node:async_hooks';
import { randomUUID } from 'node:crypto';
import type { MessageProperties } from '../core/message.js';
import { digest } from '../core/text.js';
import type { Context } from './context.js';
import type { Plan } from './plan.js';

/** On Node 20 its first `run()` slows every promise of the process, so it is unused until tracking is enabled. */
const storage = new AsyncLocalStorage<CallScope | undefined>();
let isTrackingEnabled = false;

/** Makes each later handler call of this process open a `CallScope`. Call it once user code can reach an `RmqSink`. */
export function enableCallTracking(): void {
  isTrackingEnabled = true;
}

/** Returns `undefined` unless tracking is enabled. `contexts` has one entry for each message of the call. */
export function openCallScope(contexts: readonly Context[]): CallScope | undefined {
  return isTrackingEnabled ? new CallScope(contexts) : undefined;
}

/** Returns the scope of the current async context. Its call may have ended. */
export function getCallScope(): CallScope | undefined {
  return storage.getStore();
}

/** Runs `work` and the async work that it starts in `scope`, or in no scope if that is `undefined`. */
export function runInCallScope<Result>(scope: CallScope | undefined, work: () => Result): Result {
  return scope === storage.getStore() ? work() : storage.run(scope, work);
}

/** One call of a handler, or of its `onCommit` callbacks. */
export class CallScope {
  status: 'running' | 'succeeded' | 'failed' = 'running';
  /** How many outputs `send()` has added. */
  sendCount = 0;
  readonly plan: Plan;
  readonly handlerName: string;
  private batchDigest: string | undefined;

  constructor(private contexts: readonly Context[]) {
    this.plan = contexts[0]!.getPlan();
    this.handlerName = contexts[0]!.getHandlerName();
  }

  /**
   * Adds an output while `status` is `running`. In a batch, the message that caused it is unknown,
   * so it is stored with the first message, under an ID that is derived from all of them.
   */
  addOutput(sink: string, value: unknown, properties: MessageProperties | undefined): void {
    const batchOutputId = this.contexts.length > 1 ? this.getBatchOutputId() : undefined;
    this.contexts[0]!.addSentOutput(sink, value, properties, batchOutputId);
    this.sendCount++;
  }

  /** Also releases the messages, since a timer, socket or cached promise may retain the scope indefinitely. */
  close(status: 'succeeded' | 'failed'): void {
    this.status = status;
    this.contexts = [];
  }

  private getBatchOutputId(): string {
    this.batchDigest ??= digest(
      this.contexts.map((context) => context.getInputDigest() ?? randomUUID()).join(),
      22,
    );
    return `${this.batchDigest}.${this.sendCount}`;
  }
}
