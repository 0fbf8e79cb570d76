// What each sink must hold after the scenario has resumed, including the outputs in the recording.
import { HOUR_MS, WINDOW_SIZE_MS, WINDOW_START_MS } from './pipelines.js';

const TOTALS = [
  { n: 1, total: 1 },
  { n: 2, total: 3 },
  { n: 3, total: 6 },
  { n: 4, total: 10 },
];

/** Record 2 was still running when the app was killed. */
const RECORDS_AROUND_GAP = [
  { n: 1, phase: 'interrupt' },
  { n: 2, phase: 'resume' },
  { n: 3, phase: 'interrupt' },
];

/** Each key gets `n` before the repartition, `n + 10` from a moved message, and `n + 20` afterwards. */
const PARTITIONED_TOTALS = [1, 2, 3, 4].flatMap((n) => [
  { n, total: n },
  { n: n + 10, total: 2 * n + 10 },
  { n: n + 20, total: 3 * n + 30 },
]);

function describeMessages(queue, paddingLengths) {
  return paddingLengths.map((paddingLength, index) => ({
    n: index + 1,
    exchange: 'input',
    routingKey: `to-${queue}`,
    expiration: String(HOUR_MS),
    paddingLength,
  }));
}

function describeWindow(index, sum) {
  const start = WINDOW_START_MS + index * WINDOW_SIZE_MS;
  return { key: 'a', start, end: start + WINDOW_SIZE_MS, sum };
}

const EXPECTED_OUTPUTS = {
  'staged-undecided': TOTALS,
  'staged-decided': TOTALS,
  'direct-outbox': TOTALS,
  dedup: [{ n: 1 }, { n: 2 }, { n: 3 }, { n: 4 }],
  'delayed-keyless': [{ ...describeMessages('delayed-keyless', [1])[0], attempt: 2 }],
  'delayed-keyed': TOTALS.map((output) => ({ ...output, attempt: output.n === 2 ? 2 : 1 })),
  held: describeMessages('held', [1, 5000]),
  // Message 1 becomes a dead letter without running again, because of its recorded crash count.
  'crash-loop': [
    { n: 2, total: 2 },
    { n: 3, total: 5 },
  ],
  'pack-1': RECORDS_AROUND_GAP,
  'pack-2': RECORDS_AROUND_GAP,
  'dead-letters': describeMessages('dead-letters', [1, 58_500, 3]),
  'parked-output': [{ n: 1 }],
  timers: [
    { key: 'failed', name: 'timer-1' },
    { key: 'pending', name: 'timer-2' },
  ],
  windows: [describeWindow(0, 1), describeWindow(1, 5)],
  'join-left': [TOTALS[0], TOTALS[2]],
  'join-right': [TOTALS[1]],
  'stream-amqp': [{ n: 0, phase: 'prepare' }, ...RECORDS_AROUND_GAP, { n: 4, phase: 'resume' }],
  'stream-protocol': [{ n: 1 }, { n: 2 }, { n: 3 }],
  'repartition-finished': PARTITIONED_TOTALS,
  'repartition-interrupted': PARTITIONED_TOTALS,
};

export function getExpectedOutputs(storeType) {
  return { ...EXPECTED_OUTPUTS, ...(storeType === 'postgres' && { 'send-on-commit': [{ n: 1 }] }) };
}
