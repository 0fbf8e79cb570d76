import { jest } from '@jest/globals';
import { PendingCountSchedule } from '../../libs/rmq-stream/src/output/pending-count-schedule.js';

afterEach(() => jest.restoreAllMocks());

/** Ticks once a second for ten minutes after one output was released, and returns the second of each check. */
function listCheckSeconds({ isConclusive }) {
  const now = jest.spyOn(performance, 'now');
  const schedule = new PendingCountSchedule();
  const checkSeconds: number[] = [];
  for (let second = 0; second < 600; second++) {
    now.mockReturnValue(1000 * second);
    if (schedule.tick(1, checkSeconds.length > 0 ? 1 : 0)) {
      checkSeconds.push(second);
      schedule.recordResult(false, !isConclusive);
    }
  }
  return checkSeconds;
}

test('PendingCountSchedule, after a check that finds no output, waits for the next release', () => {
  expect(listCheckSeconds({ isConclusive: true })).toEqual([1]);
});

test('PendingCountSchedule, after an inconclusive check, repeats it with a growing delay', () => {
  expect(listCheckSeconds({ isConclusive: false })).toEqual([1, 2, 4, 8, 16, 32, 64]);
});
