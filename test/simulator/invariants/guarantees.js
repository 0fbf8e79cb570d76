// What the manual promises for a run, given its options and the faults that it has had.

/** The events after which a message that was acknowledged early may have no result. */
const INTERRUPTIONS = [
  ...['crash', 'stop', 'pause', 'freeze', 'connectionLoss', 'halfOpenConnection', 'networkStall'],
  ...[
    'brokerRestart',
    'lostLease',
    'storeOutage',
    'alarm',
    'scale',
    'rollingDeploy',
    'canaryDeploy',
  ],
];

function keepsState(options) {
  const paths = ['handler.state.initial', 'handler.onTimer', 'handler.window.add'];
  return (
    paths.some((path) => options[path]) ||
    (options['handler.key'] && options['handler.retry.delayed'])
  );
}

function hasOneReader(options) {
  return (
    keepsState(options) ||
    options['source.partitions'] ||
    options['source.declare.type'] === 'stream' ||
    options['source.declare.arguments']?.['x-single-active-consumer']
  );
}

function runsKeyInOrder(options) {
  const isSequential = !options['handler.concurrency'] && !options['handler.retry.delayed'];
  return options['handler.key'] || isSequential;
}

export function getGuarantees({ history, scenario: { options } }) {
  const { releases } = history;
  const has = (...kinds) => history.getEventCount(...kinds) > 0;
  const isExactlyOnce = options['source.guarantee'] === 'exactly-once';
  const isStream = options['source.declare.type'] === 'stream';
  const hasDedup = Object.keys(options).some((path) => path.startsWith('source.dedup.'));
  const isSinkBounded = options['sink.declare.arguments'] || options['sink.maxLength'];
  const mayRefuseOutputs = has('fullSink', 'deletedSink') || isSinkBounded;
  const isStreamedSink =
    options['sink.declare.type'] === 'stream' && options['connection.streamPort'];
  const isLongThrottled = options['handler.rateLimit.duration'] > 120_000;
  const isInterrupted = has(...INTERRUPTIONS) || history.maxSlotCount > 1 || isLongThrottled;
  // A connection that the broker has not yet dropped competes with its successor, unless a lock keeps that waiting.
  const takesLock = isExactlyOnce && options['store.kind'] !== 'postgres';
  const mayHaveCompeted =
    !takesLock && (history.maxSlotCount > 1 || has('halfOpenConnection', 'networkStall', 'freeze'));
  const sourceType = options['source.declare.type'] ?? options['broker.defaultQueueType'];
  const prefetches = releases.map((release) => release['source.prefetch'] ?? Infinity);
  // A quorum queue requeues the first messages behind those that a smaller prefetch has not reached.
  const mayHaveRotated =
    sourceType === 'quorum' &&
    has('crash') &&
    prefetches.some((prefetch, index) => prefetch < prefetches[index - 1]);
  return {
    isExactlyOnce,
    /** A stream without `dedup` goes by offsets, so a producer's duplicate is another message. */
    dropsDuplicates: isExactlyOnce && (!isStream || hasDedup),
    isInterrupted,
    mayLoseInputs: options['source.guarantee'] === 'none' && isInterrupted,
    mayDropOutputs:
      mayRefuseOutputs &&
      (options['sink.logFailuresOnly'] || options['sink.onUnroutable'] === 'drop'),
    /** Whether each committed output reaches the queue with `role` once. */
    deliversOnce(role) {
      const isDirect =
        role === 'output' &&
        releases.some((release) => release['sink.guarantee'] === 'at-least-once');
      const survivesRestart = role === 'output' && isStreamedSink;
      return isExactlyOnce && !isDirect && (!has('brokerRestart') || survivesRestart);
    },
    handlesKeyInOrder:
      releases.every(runsKeyInOrder) &&
      !mayHaveRotated &&
      (!mayHaveCompeted || releases.every(hasOneReader)),
    mayReorderOutputs: mayRefuseOutputs || has('halfOpenConnection'),
  };
}
