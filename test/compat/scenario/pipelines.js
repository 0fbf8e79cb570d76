// The sources, handlers and sinks of the scenario's app. Recordings depend on them, so existing ones must not change.
export const HOUR_MS = 3_600_000;
/** The start of the first event-time window. */
export const WINDOW_START_MS = Date.UTC(2020, 0, 1);
export const WINDOW_SIZE_MS = 60_000;

const getKey = (value) => value.key;
const KEYED = { key: getKey, state: { initial: { total: 0 } } };
const DELAYED_RETRY = { retry: { attempts: 1, delayed: [HOUR_MS] } };

const blockForever = () => new Promise(() => {});
const passThrough = ({ n }) => ({ n });

function addToTotal({ n }, context) {
  const total = context.state.get().total + n;
  context.state.set({ total });
  return { n, total };
}

/** Returns the parts of a message that the library stores separately from its body. */
function describeMessage({ n }, { envelope, properties }) {
  return {
    n,
    exchange: envelope.exchange,
    routingKey: envelope.routingKey,
    expiration: properties.expiration,
    paddingLength: properties.headers?.padding?.length,
  };
}

/**
 * Returns the pipelines by source name. The default sink is the queue `<source name>.out`, at least once.
 * `phase` is `prepare` (stopped cleanly), `interrupt` (killed) or `resume` (started on a recording).
 */
export function definePipelines(phase) {
  const isResumed = phase === 'resume';

  function failUntilResumed() {
    if (!isResumed) {
      // With a message of this length, a dead letter with large headers is split into parts.
      throw new Error('handler failure '.repeat(125));
    }
  }

  /** Leaves a gap in the processed records: 1 and 3 are committed, and 2 is not. */
  const blockSecondRecord = ({ n }) =>
    n === 2 && phase === 'interrupt' ? blockForever() : { n, phase };

  const joinState = { key: getKey, state: { ...KEYED.state, name: 'join' } };
  const packReader = { handle: blockSecondRecord, options: { concurrency: 3 } };
  const partitioned = (partitions) => ({
    source: { partitions },
    options: KEYED,
    handle: addToTotal,
  });

  return {
    'staged-undecided': {
      options: KEYED,
      handle: addToTotal,
      sink: { queue: 'staged-undecided.out', guarantee: 'exactly-once' },
    },
    'staged-decided': {
      options: KEYED,
      handle: addToTotal,
      sink: {
        exchange: 'staged-decided.exchange',
        routingKey: 'total',
        guarantee: 'exactly-once',
        onUnroutable: 'drop',
      },
    },
    'direct-outbox': {
      options: KEYED,
      handle: addToTotal,
      sink: { exchange: 'direct-outbox.exchange' },
    },
    dedup: {
      source: { dedup: { onConflict: 'handle' } },
      handle: passThrough,
      sink: { queue: 'dedup.out', guarantee: 'exactly-once' },
    },
    'delayed-keyless': {
      options: DELAYED_RETRY,
      handle(value, context) {
        failUntilResumed();
        return { ...describeMessage(value, context), attempt: context.attempt };
      },
    },
    'delayed-keyed': {
      options: { ...KEYED, ...DELAYED_RETRY },
      handle(value, context) {
        if (value.n === 2) {
          failUntilResumed();
        }
        return { ...addToTotal(value, context), attempt: context.attempt };
      },
    },
    held: {
      handle: (value, context) => (isResumed ? describeMessage(value, context) : blockForever()),
    },
    'crash-loop': {
      options: KEYED,
      handle(value, context) {
        if (value.n === 1 && !isResumed) {
          process.kill(process.pid, 'SIGKILL');
        }
        return addToTotal(value, context);
      },
    },
    // A pack has format 1 if each record has both IDs, and otherwise format 2.
    'pack-1-writer': {
      handle: (_, context) => {
        for (const n of [1, 2, 3]) {
          context.emit('pack-1-writer', { n }, { correlationId: `id-${n}`, messageId: `id-${n}` });
        }
      },
      sink: { queue: 'pack-1', pack: true },
    },
    'pack-2-writer': {
      handle: (_, context) => {
        for (const n of [1, 2, 3]) {
          context.emit('pack-2-writer', { n });
        }
      },
      sink: { queue: 'pack-2', pack: true },
    },
    'pack-1': packReader,
    'pack-2': packReader,
    'dead-letters': {
      handle(value, context) {
        if (phase === 'interrupt') {
          return blockForever();
        }
        failUntilResumed();
        return describeMessage(value, context);
      },
    },
    'parked-output': {
      handle: passThrough,
      sink: { exchange: 'parked-output.exchange', parkAfter: 1 },
    },
    timers: {
      options: { key: getKey, state: { initial: 0, ttl: 24 * HOUR_MS, version: 1 } },
      handle({ n, delayMs }, context) {
        // Negative zero makes the library use V8 serialization instead of MessagePack.
        context.state.set(n === 1 ? -0 : new Map([[n, new Date(0)]]));
        context.timers.set(`timer-${n}`, context.now() + delayMs);
      },
      onTimer({ key, name }) {
        failUntilResumed();
        return { key, name };
      },
    },
    windows: {
      options: {
        key: getKey,
        window: {
          size: WINDOW_SIZE_MS,
          grace: 0,
          version: 1,
          time: (value) => WINDOW_START_MS + value.windowIndex * WINDOW_SIZE_MS,
          initial: 0,
          add: (sum, { n }) => sum + n,
        },
      },
      handle({ key, start, end, value }) {
        failUntilResumed();
        return { key, start, end, sum: value };
      },
    },
    // Its state is private in the first phase, and then moves into the named state.
    'join-left': { options: phase === 'prepare' ? KEYED : joinState, handle: addToTotal },
    'join-right': { options: joinState, handle: addToTotal },
    'stream-amqp': {
      source: { stream: { reader: 'reader' } },
      options: { concurrency: 3 },
      handle: blockSecondRecord,
    },
    'stream-protocol': {
      source: { connection: 'stream-protocol', stream: {} },
      handle: passThrough,
      sink: {
        connection: 'stream-protocol',
        queue: 'stream-protocol.out',
        guarantee: 'exactly-once',
        declare: { type: 'stream' },
      },
    },
    'repartition-finished': partitioned(phase === 'prepare' ? 2 : 3),
    'repartition-interrupted': partitioned(phase === 'prepare' ? 2 : 3),
  };
}
