import { NonRetryableError, RetryLaterError } from '../library.js';
import { TABLE_STATE } from './app.js';

export const TIMER_DELAY_MS = 3000;
export const RETRY_LATER_MS = 3000;
const DEFAULT_TIMEOUT_MS = 60_000;
/** How long a call hangs if its handler has no timeout. */
const UNLIMITED_HANG_MS = 10_000;

export function getTimeoutMs(options) {
  return options['handler.timeout'] ?? DEFAULT_TIMEOUT_MS;
}

/** A call that hangs ends after its timeout, and then goes on as if it had succeeded. */
export function getHangMs(options) {
  return getTimeoutMs(options) === Infinity ? UNLIMITED_HANG_MS : getTimeoutMs(options) + 500;
}

function* yieldOnce(value) {
  yield value;
}

/** Not every message does, so that transactions and ordinary checkpoints alternate within a key. */
export function usesOnCommit(id) {
  return Number(id.slice(1)) % 3 !== 0;
}

/** The user code of one replica. It records each call in the history, and fails as the scenario says. */
export class HandlerCode {
  #simulation;
  #replica;
  #options;

  constructor(simulation, replica) {
    this.#simulation = simulation;
    this.#replica = replica;
    this.#options = replica.options;
  }

  callHandler(name, value, context) {
    switch (name) {
      case 'upstream':
        return this.#relayInput(value, context);
      case 'downstream':
        return value;
      case 'table':
        return this.#updateTable(value, context);
      default:
        return this.#options['handler.window.add']
          ? this.#handleWindow(value, context)
          : this.#handleMessages(name, [value].flat(), [context].flat());
    }
  }

  handleTimer({ name, key, at }, context) {
    const call = this.#startCall('timer', 'main', [name], context);
    const output = { kind: 'timer', id: name, key, dueMs: at, firedMs: Date.now() };
    return this.#finishCall(call, [context], [], () => [output]);
  }

  addToWindow(aggregate, { id }) {
    if (!this.#simulation.history.inputs.has(id)) {
      return aggregate;
    }
    this.#checkVersion(aggregate, 'handler.window.version');
    this.#simulation.history.endCall(this.#startCall('add', undefined, [id], undefined));
    return { ...aggregate, ids: [...aggregate.ids, id] };
  }

  #handleWindow({ key, start, end, value }, context) {
    this.#checkVersion(value, 'handler.window.version');
    const call = this.#startCall('window', 'main', value.ids, context);
    const { 'store.kind': storeKind, 'source.guarantee': guarantee } = this.#options;
    if (storeKind === 'postgres' && guarantee === 'exactly-once' && value.ids.some(usesOnCommit)) {
      // The window's result and the watermark then commit in a transaction.
      context.onCommit(() => {});
    }
    const output = { kind: 'window', ids: value.ids, key, start, end };
    return this.#finishCall(call, [context], [], () => [output]);
  }

  #handleMessages(handlerName, values, contexts) {
    const ids = values.map(({ id }) => id);
    const call = this.#startCall('message', handlerName, ids, contexts[0]);
    const processAll = (tableRows) =>
      values.map((value, index) => ({
        ...this.#processMessage(value, contexts[index], call),
        tableRevision: tableRows?.[index]?.revision,
      }));
    if (!this.#options['job.lookup'] && !this.#options['handler.transaction']) {
      return this.#finishCall(call, contexts, ids, processAll);
    }
    return Promise.all(
      values.map((value, index) => this.#accessDatabase(value, contexts[index], call)),
    ).then((tableRows) => this.#finishCall(call, contexts, ids, () => processAll(tableRows)));
  }

  /** Returns the row of the table for the message's key. */
  async #accessDatabase({ id, key }, context, call) {
    const row = this.#options['job.lookup'] && (await context.lookup(TABLE_STATE, key));
    if (row) {
      this.#checkVersion(row, 'job.tableVersion');
    }
    if (this.#options['handler.transaction']) {
      await context.tx.insertRow({ id, callNumber: call.number, table: 'tx' });
    }
    return row;
  }

  #processMessage({ id, key }, context, call) {
    const output = { kind: 'result', id, key };
    if (this.#options['handler.state.initial']) {
      const state = context.state.get();
      this.#checkVersion(state, 'handler.state.version');
      output.stateIds = [...state.ids, id];
      context.state.set({ ...state, ids: output.stateIds });
    }
    if (this.#options['handler.onTimer']) {
      context.timers.set(id, context.now() + TIMER_DELAY_MS);
    }
    if (this.#options['job.onCommit'] && usesOnCommit(id)) {
      context.onCommit((tx) => tx.insertRow({ id, callNumber: call.number, table: 'onCommit' }));
    }
    return output;
  }

  /** Makes the call's changes before it takes its time or fails, so that a failed attempt has some to undo. */
  #finishCall(call, contexts, messageIds, createOutputs) {
    const { history, loop } = this.#simulation;
    const outputs = createOutputs().map((output, batchIndex) => ({
      ...output,
      callNumber: call.number,
      batchIndex,
    }));
    const isBatch = call.kind === 'message' && this.#options['handler.batch.size'] !== undefined;
    const result = this.#emitOutputs(outputs, contexts, isBatch);
    const messages = messageIds.map((id) => history.inputs.get(id).message);
    const failureKind = this.#chooseFailure(messages, contexts[0].attempt);
    const conclude = () => {
      this.#throwFailure(failureKind);
      history.endCall(call);
      return result;
    };
    const durationMs =
      failureKind === 'hang'
        ? getHangMs(this.#options)
        : Math.max(0, ...messages.map((message) => message.durationMs ?? 0));
    if (failureKind) {
      history.recordFailure(call, failureKind);
    }
    return durationMs > 0
      ? loop.sleep(durationMs, this.#replica.process).then(conclude)
      : conclude();
  }

  /** Returns the handler's return value. */
  #emitOutputs(outputs, contexts, isBatch) {
    switch (this.#options['job.outputStyle']) {
      case 'return':
        return isBatch ? outputs : outputs[0];
      case 'generator':
        return yieldOnce(isBatch ? outputs : outputs[0]);
      case 'send':
        // A call that has been abandoned may not send.
        this.#replica.runtime
          .sink('output')
          .send(outputs[0], undefined, undefined)
          .catch(() => {});
        return undefined;
      default:
        outputs.forEach((output, index) => contexts[index].emit('output', output));
        return undefined;
    }
  }

  #chooseFailure(messages, attempt) {
    const { outageKind, areMessagesRepaired } = this.#simulation;
    const failing = messages.find(({ failure }) => attempt <= failure?.count);
    return outageKind ?? (areMessagesRepaired ? undefined : failing?.failure.kind);
  }

  #throwFailure(kind) {
    if (kind === 'crash') {
      this.#replica.crash();
    }
    if (kind === 'retryLater') {
      throw new RetryLaterError('The service is busy', RETRY_LATER_MS);
    }
    if (kind === 'nonRetryable') {
      throw new NonRetryableError('The message is invalid');
    }
    if (kind && kind !== 'hang') {
      throw new Error('The service is down');
    }
  }

  /** Forwards the correlation ID, so that the next stage sees a producer's duplicate as one. */
  #relayInput(value, context) {
    const { correlationId } = value;
    const sharesId = correlationId !== value.id;
    context.emit('input', value, sharesId ? { correlationId } : undefined);
  }

  #updateTable({ revision }, context) {
    const version = this.#options['job.tableVersion'] ?? 0;
    const latest = Math.max(revision, context.state.get()?.revision ?? 0);
    context.state.set({ version, revision: latest });
  }

  #checkVersion(value, path) {
    const expected = this.#options[path] ?? 0;
    if (value.version !== expected && this.#replica.process.isAlive) {
      const text = `${this.#replica.name} has ${path} ${expected}, and read a value of version ${value.version}`;
      this.#simulation.reportViolation('value-version', text);
    }
  }

  #startCall(kind, handlerName, ids, context) {
    const attempt = context?.attempt;
    return this.#simulation.history.startCall({
      kind,
      handlerName,
      ids,
      attempt,
      replica: this.#replica,
    });
  }
}
