import { decodeStored, readLetter, unpack } from './library.js';
import { getHangMs, getTimeoutMs } from './workload/handler-code.js';
import { getLastRole, getQueueRole, isDeadLetterQueue } from './workload/topology.js';

const REPLAY_HEADER = 'rmq-stream-replay';

function unpackMessage({ exchange, routingKey, body, properties }) {
  return unpack({ body, properties, envelope: { exchange, routingKey, redelivered: false } });
}

/** Finds the ID in a body that may be cut short, or wrapped by the library. */
function findId(body) {
  return /"id":"(m\d+)"/.exec(body.toString('latin1'))?.[1];
}

/** What was observed during a run, from outside the library. The invariants read it. */
export class History {
  /** Rises with each seek, after which every input is due another result. */
  generation = 0;
  replicas = [];
  /** The options of every release that has been started. */
  releases = [];
  maxSlotCount = 0;
  /** By ID: the `message`, its `sendCount`, `acceptedMs`, and its `arrivals` at the main stage. */
  inputs = new Map();
  /** Every call of the main stage's user code. The index is the call's `number`. */
  calls = [];
  /** Each record that reached an output queue, with the queue's `role`, in order. */
  outputs = [];
  /** Every dead letter that was ever written. */
  deadLetters = [];
  /** The last time at which a message came closer to its result. */
  lastProgressMs = 0;
  /** When the last failing call has ended, or will. */
  lastFailureMs = -Infinity;
  /** Rises with each observation that can change which inputs are pending. */
  changeCount = 0;
  #deadLetterQueues = new Set();
  #eventCounts = new Map();
  #deadLettersByMessage = new WeakMap();
  #arrivalCount = 0;
  #simulation;

  constructor(simulation) {
    this.#simulation = simulation;
    for (const message of simulation.scenario.messages) {
      const input = { message, sendCount: 0, acceptedMs: undefined, arrivals: [], calls: [] };
      this.inputs.set(message.id, input);
    }
  }

  get #nowMs() {
    return this.#simulation.loop.nowMs;
  }

  /** Counts the faults and operations of a kind that have started, and the events 'crash', 'stop' and 'quarantine'. */
  getEventCount(...kinds) {
    return kinds.reduce((sum, kind) => sum + (this.#eventCounts.get(kind) ?? 0), 0);
  }

  recordEvent(kind) {
    this.changeCount++;
    this.#eventCounts.set(kind, this.getEventCount(kind) + 1);
  }

  recordRelease(options, slotCount) {
    this.changeCount++;
    this.releases = [...new Set([...this.releases, options])];
    this.maxSlotCount = Math.max(this.maxSlotCount, slotCount);
  }

  startGeneration() {
    this.changeCount++;
    this.generation++;
  }

  recordSend({ id }) {
    this.inputs.get(id).sendCount++;
  }

  recordAcceptance({ id }) {
    this.changeCount++;
    this.inputs.get(id).acceptedMs ??= this.#nowMs;
  }

  startCall(details) {
    const { kind, ids, attempt, replica } = details;
    const call = {
      ...details,
      number: this.calls.length,
      startMs: this.#nowMs,
      hasSucceeded: false,
    };
    if (replica.process.isAlive) {
      this.calls.push(call);
      ids.forEach((id) => this.inputs.get(id).calls.push(call));
      this.#simulation.trace.add(
        replica.name,
        `call ${call.number}: ${kind} ${ids}, attempt ${attempt ?? 1}`,
      );
    }
    return call;
  }

  recordFailure(call, failureKind) {
    call.failureKind = failureKind;
    const durationMs = failureKind === 'hang' ? getHangMs(call.replica.options) : 0;
    this.lastFailureMs = Math.max(this.lastFailureMs, this.#nowMs + durationMs);
    this.#simulation.trace.add(call.replica.name, `call ${call.number} fails: ${failureKind}`);
  }

  /** The user code has returned. That is a success unless it was too late. */
  endCall(call) {
    const isFirstSuccess = (id) =>
      !this.inputs
        .get(id)
        .calls.some(({ kind, hasSucceeded }) => hasSucceeded && kind === call.kind);
    call.endMs = this.#nowMs;
    if (
      call.endMs - call.startMs <= getTimeoutMs(call.replica.options) &&
      call.replica.process.isAlive
    ) {
      this.lastProgressMs = call.ids.some(isFirstSuccess) ? call.endMs : this.lastProgressMs;
      call.hasSucceeded = true;
    }
  }

  countDeadLetterMessages() {
    return [...this.#deadLetterQueues].reduce(
      (sum, queue) => sum + (queue.isDeleted ? 0 : queue.totalCount),
      0,
    );
  }

  /** Returns the dead letters that are in a dead-letter queue now. */
  listDeadLetters() {
    return [...this.#deadLetterQueues]
      .filter(({ isDeleted }) => !isDeleted)
      .flatMap((queue) => queue.listMessages())
      .flatMap((message) => this.#deadLettersByMessage.get(message) ?? []);
  }

  /** Whether every record of a broker `message` has a result, and no other copy that could be the one that gave it. */
  isDone(message) {
    return unpackMessage(message).every(({ body }) => {
      const id = findId(body);
      const hasResult = this.outputs.some(
        ({ value }) => value.id === id && value.kind === 'result',
      );
      return hasResult && this.inputs.get(id).arrivals.length === 1;
    });
  }

  onEnqueue(queue, message) {
    if (message.body.length === 0) {
      return;
    }
    const role = getQueueRole(queue);
    if (role === 'input' || role === 'joined' || role === 'table') {
      this.#recordArrivals(queue, message);
    } else if (role === 'output' || role === 'final' || role === 'late') {
      this.#recordOutputs(role, queue, message);
    } else if (queue.name.endsWith('.holding')) {
      this.recordEvent('quarantine');
      this.#simulation.trace.add('broker', `${queue.name} gets ${findId(message.body)}`);
    } else if (isDeadLetterQueue(queue)) {
      this.#recordDeadLetter(queue, message);
    }
  }

  onDrop(queue, message, reason) {
    if (reason !== 'maxlen') {
      this.#simulation.trace.add(
        'broker',
        `${queue.name} drops ${findId(message.body)}: ${reason}`,
      );
    }
  }

  onDelete(queue, reason) {
    if (reason === 'expired' || getQueueRole(queue)) {
      this.#simulation.trace.add('broker', `${queue.name} is ${reason}`);
    }
  }

  #recordArrivals(queue, message) {
    const { headers } = message.properties;
    const isReplay = headers[REPLAY_HEADER] !== undefined;
    const isMoved = headers['rmq-stream-moved'] !== undefined;
    const ids = (isMoved ? [message] : unpackMessage(message)).map(({ body }) => findId(body));
    this.#simulation.trace.add(
      'broker',
      `${queue.name} gets ${isReplay ? 'a replay of ' : ''}${ids}`,
    );
    for (const id of isMoved ? [] : ids) {
      const arrival = { sequence: this.#arrivalCount++, timeMs: this.#nowMs, isReplay };
      this.inputs.get(id)?.arrivals.push(arrival);
    }
  }

  #recordOutputs(role, queue, message) {
    const { trace, loop, scenario } = this.#simulation;
    for (const { body, properties } of unpackMessage(message)) {
      const text = body.toString();
      this.outputs.push({
        role,
        value: JSON.parse(text),
        messageId: properties.messageId,
        timeMs: loop.nowMs,
      });
      trace.add('broker', `${queue.name} gets ${text}`);
    }
    this.lastProgressMs = loop.nowMs;
    this.changeCount++;
    if (
      queue.purge &&
      role === getLastRole(scenario.options) &&
      !scenario.options['job.unreadSink']
    ) {
      loop.schedule(0, () => this.#simulation.stoppedSinkConsumerCount > 0 || queue.purge());
    }
  }

  #recordDeadLetter(queue, message) {
    const { exchange, routingKey, body, properties } = message;
    const letter = readLetter({ body, properties, envelope: { exchange, routingKey } }, '');
    const values =
      letter.kind === 'output'
        ? unpackMessage(letter).map((record) => JSON.parse(record.body))
        : [letter.kind === 'firing' ? decodeStored(letter.body) : { id: findId(letter.body) }];
    const known = this.deadLetters.find(({ letterId }) => letterId === letter.id);
    const records = values.map((value) => ({
      letterId: letter.id,
      kind: letter.kind,
      reason: letter.reason,
      error: letter.error,
      role: getQueueRole({ name: letter.queue }),
      ids: value.value?.ids ?? value.ids ?? [value.name ?? value.id],
      value,
      generation: known?.failedAt === letter.failedAt ? known.generation : this.generation,
      failedAt: letter.failedAt,
    }));
    this.#deadLettersByMessage.set(message, records);
    this.deadLetters.push(...records);
    this.#deadLetterQueues.add(queue);
    this.changeCount++;
    this.lastProgressMs = this.#nowMs;
    const ids = records.map((record) => record.ids);
    this.#simulation.trace.add(
      'broker',
      `${queue.name} gets ${letter.kind} ${ids} as ${letter.id}: ${letter.reason}`,
    );
  }
}
