import { ProgressRecord } from '../../libs/rmq-stream/src/input/progress-record.js';

const oldestReceipt = { settle() {} };
const oldest: any = { receipt: oldestReceipt };
const later: any = { receipt: { settle() {} } };

test.each([
  ['the oldest message first', [[oldest], [later]], [true, false]],
  ['later messages before the oldest', [[later], [later, oldest]], [false, true]],
])('ProgressRecord writes only with the first progress, given %s', (_, checkpoints, expected) => {
  const progress = new ProgressRecord({} as any, 'orders');
  progress.startTracking();
  progress.setOldestReceipt(oldestReceipt);
  const hasWrites = checkpoints.map((outcomes) => {
    const writes = progress.writesAfter(outcomes);
    progress.committed(outcomes);
    return writes.length > 0;
  });
  expect(hasWrites).toEqual(expected);
});
