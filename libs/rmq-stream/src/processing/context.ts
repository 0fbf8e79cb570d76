import { randomUUID } from 'node:crypto';
import type { Clock } from '../core/clock.js';
import type { KeyedState, SqlTransaction, StreamContext, Timers } from '../core/context.js';
import { hasCode, misuse, RmqStreamError } from '../core/errors.js';
import { LIMITS, MIB } from '../core/limits.js';
import type {
  AddressedOutput,
  Envelope,
  MessageHeaders,
  MessageProperties,
} from '../core/message.js';
import { causedBy } from '../core/names.js';
import type { HandlerSpan } from '../core/telemetry.js';
import { digestAt, digestOf } from '../state/digest.js';
import { type Sealed, StateTransaction } from '../state/transaction.js';
import { classify, type Failure } from './failure.js';
import { type Lookups, StateNotReady } from './lookups.js';
import type { Plan } from './plan.js';
import {
  type Attempt,
  type CommitCallback,
  failedAttempt,
  NOTHING,
  type WorkItem,
} from './work-item.js';

/** What every context of a task needs. */
export interface ContextSurroundings {
  readonly plan: Plan;
  readonly scope: string;
  readonly scopeDigest: string;
  readonly clock: Clock;
  /** Whether the store can run `onCommit` writes. */
  readonly transactional: boolean;
  readonly lookups: Lookups;
}

/** One attempt at one item. It buffers all that the attempt does, so that a failure leaves no trace. */
export class Context implements StreamContext {
  /** Set when this item fails although the call as a whole does not. */
  failure: Failure | undefined = undefined;
  phase: 'open' | 'returned' | 'abandoned' = 'open';
  whenAbandoned: (() => void) | undefined = undefined;
  // Private in earnest, since users log their context and these lead to the connection options.
  readonly #item: WorkItem;
  readonly #surroundings: ContextSurroundings;
  readonly #client: unknown;
  #outputs: readonly AddressedOutput[] = NOTHING;
  #callbacks: CommitCallback[] | undefined;
  #state: StateTransaction | undefined;
  #abort: AbortController | undefined;
  #digest: string | undefined;
  #firstSink: string | undefined;
  #counts: Map<string, number> | undefined;
  #bytes = 0;

  constructor(
    item: WorkItem,
    readonly attempt: number,
    readonly span: HandlerSpan | undefined,
    surroundings: ContextSurroundings,
    client: unknown,
  ) {
    this.#client = client;
    this.#item = item;
    this.#surroundings = surroundings;
  }

  get source(): string {
    return this.#surroundings.plan.source.name;
  }

  get id(): string | undefined {
    return this.#item.id;
  }

  get key(): string | undefined {
    return this.#item.key;
  }

  get body(): Buffer {
    return this.#item.record.message.body;
  }

  get properties(): MessageProperties {
    return this.#item.record.message.properties;
  }

  get envelope(): Envelope {
    return this.#item.record.message.envelope;
  }

  get signal(): AbortSignal {
    return (this.#abort ??= new AbortController()).signal;
  }

  get state(): KeyedState<unknown> {
    this.#assertOpen('ctx.state');
    if (!this.#item.handler?.config.state || this.#item.handler.config.window)
      throw misuse('ctx.state needs the handler options "key" and "state".');
    return this.openState();
  }

  get timers(): Timers {
    this.#assertOpen('ctx.timers');
    if (!this.#surroundings.plan.timerHandler.onTimer || !this.#item.state) {
      throw misuse('ctx.timers needs the handler options "key" and "onTimer".');
    }
    return this.openState().timers;
  }

  async lookup<Value>(
    name: string,
    key: string | number | bigint,
    { wait = true } = {},
  ): Promise<Value | undefined> {
    const { lookups, plan } = this.#surroundings;
    try {
      return (await lookups.read(name, key, plan.stateName, wait)) as Value | undefined;
    } catch (error) {
      // Even if the handler catches it, which would give a result without the state.
      if (error instanceof StateNotReady) this.failure = classify(error);
      throw error;
    }
  }

  get tx(): SqlTransaction {
    this.#assertOpen('ctx.tx');
    if (!this.#client) throw misuse('ctx.tx needs the handler option "transaction: true".');
    return this.#client as SqlTransaction;
  }

  now(): number {
    return this.#surroundings.clock.now();
  }

  openState(): StateTransaction {
    const { state, handler } = this.#item;
    return (this.#state ??= new StateTransaction(state!.value, handler!.policy, this.now()));
  }

  emit(sink: string, value: unknown, properties?: MessageProperties): void {
    this.#assertOpen('ctx.emit()');
    if (this.phase === 'abandoned') return;
    const route = this.#surroundings.plan.route(sink);
    const id = route.takesIdsFromPacks ? undefined : this.#nextId(sink, route.tag);
    this.#addOutput(route.encode(value, id, this.#headers(), properties));
  }

  /**
   * Adds an output of `RmqSink.send()`, also from an `onCommit` callback. `batchOutputId` is given
   * if it belongs to a batch as a whole, which has no single input correlation ID.
   */
  addSentOutput(
    sink: string,
    value: unknown,
    properties: MessageProperties | undefined,
    batchOutputId: string | undefined,
  ): void {
    const { route, unstagedRoute } = this.#surroundings.plan.getSendRoutes(sink);
    const id = route.takesIdsFromPacks
      ? undefined
      : (batchOutputId ?? this.#nextId(sink, route.tag));
    const headers = batchOutputId === undefined ? this.#headers() : this.span?.headers;
    let output: AddressedOutput;
    try {
      output = route.encode(value, id, headers, properties);
    } catch (error) {
      if (route === unstagedRoute || !hasCode(error, 'INVALID_OUTPUT')) {
        throw error;
      }
      // Staging cannot carry `expiration`, CC or BCC, all of which `send()` accepts.
      output = unstagedRoute.encode(value, id, headers, properties);
    }
    this.#addOutput(output);
  }

  getOutputs(): readonly AddressedOutput[] {
    return this.#outputs;
  }

  getPlan(): Plan {
    return this.#surroundings.plan;
  }

  getHandlerName(): string {
    return this.#item.handler!.name;
  }

  /** Returns the digest from which output IDs are derived, or `undefined` if the message has no ID. */
  getInputDigest(): string | undefined {
    const { id, digest: known, record } = this.#item;
    if (id === undefined) return undefined;
    const { scope, scopeDigest } = this.#surroundings;
    return (this.#digest ??=
      known ??
      (record.offset === undefined
        ? digestOf(scope, id, record.message)
        : digestAt(scopeDigest, record.offset, record.index!, record.message.body)));
  }

  #addOutput(output: AddressedOutput): void {
    this.#bytes += output.body.length;
    if (
      this.#outputs.length >= LIMITS.outputsPerMessage ||
      this.#bytes > LIMITS.outputBytesPerMessage
    ) {
      throw new RmqStreamError(
        'INVALID_OUTPUT',
        `One message can give ${LIMITS.outputsPerMessage} outputs and ${LIMITS.outputBytesPerMessage / MIB} MiB. Fan out in two stages.`,
      );
    }
    // A push onto an empty array would reserve room for seventeen.
    if (this.#outputs === NOTHING) this.#outputs = [output];
    else (this.#outputs as AddressedOutput[]).push(output);
  }

  onCommit(write: (transaction: never) => unknown): void {
    this.#assertOpen('ctx.onCommit()');
    if (!this.#surroundings.transactional) {
      throw misuse(
        `ctx.onCommit() needs a store with transactions: set checkpoint.store to a PostgresStore, and the source's guarantee to 'exactly-once'.`,
      );
    }
    (this.#callbacks ??= []).push(write);
  }

  /** Ends the attempt, and gives what it has done. */
  close(callFailure: Failure | undefined): Attempt {
    let failure = this.failure ?? callFailure;
    let sealed: Sealed | undefined;
    try {
      if (!failure) sealed = this.#state?.seal();
    } catch (error) {
      failure = classify(error);
    }
    this.span?.end(failure);
    if (failure) {
      // Work that a failed attempt left running is told to stop, and may still call its context.
      this.abandon(failure.error);
      return failedAttempt(this.attempt, failure);
    }
    this.phase = 'returned';
    const callbacks = this.#callbacks ?? NOTHING;
    const context = this.#callbacks && this;
    return { number: this.attempt, failure, outputs: this.#outputs, callbacks, sealed, context };
  }

  /** Whatever the handler still does is dropped. */
  abandon(reason: unknown): void {
    this.phase = 'abandoned';
    this.whenAbandoned?.();
    (this.#abort ??= new AbortController()).abort(reason);
  }

  #assertOpen(what: string): void {
    if (this.phase !== 'returned') return;
    throw misuse(
      `${what} was used after ${this.#item.handler?.name} had returned. Await the work that uses it.`,
    );
  }

  #nextId(sink: string, tag: string): string {
    const inputDigest = this.getInputDigest();
    if (inputDigest === undefined) return randomUUID();
    // Most messages have one output, and need no map.
    if (this.#firstSink === undefined) {
      this.#firstSink = sink;
      return `${inputDigest}.${tag}.0`;
    }
    this.#counts ??= new Map([[this.#firstSink, 1]]);
    const index = this.#counts.get(sink) ?? 0;
    this.#counts.set(sink, index + 1);
    return `${inputDigest}.${tag}.${index}`;
  }

  #headers(): MessageHeaders | undefined {
    const { correlationId } = this.#item.record.message.properties;
    const trace = this.span?.headers;
    if (!correlationId) return trace;
    return trace ? { ...causedBy(correlationId), ...trace } : causedBy(correlationId);
  }
}
