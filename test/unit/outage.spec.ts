import { RetryLaterError } from '../../libs/rmq-stream/src/core/errors.js';
import { classify } from '../../libs/rmq-stream/src/processing/failure.js';
import { createItem, createRetries, FAILURE } from './retry-fixtures.js';
import { getPromiseState, isPending, repeatCall, restoreRealTime } from './support.js';

afterEach(restoreRealTime);

/** Returns a fixture in which the first attempts of 30 messages have failed. */
function startOutage() {
  const fixture = createRetries();
  const failedItems = Array.from({ length: 30 }, () => createItem());
  failedItems.forEach((item) => void fixture.retries.after(item, 1, FAILURE));
  return { ...fixture, failedItems };
}

describe('OutageDetector', () => {
  test.each([
    { successCount: 10, isOutage: true },
    { successCount: 11, isOutage: false },
  ])(
    'after 10 failures, $successCount successes and 10 failures, isBadTime is $isOutage',
    ({ successCount, isOutage }) => {
      const { outages } = createRetries();
      repeatCall(10, () => outages.failed(true));
      repeatCall(successCount, () => outages.succeeded(true));
      repeatCall(10, () => outages.failed(true));
      expect(outages.isBadTime).toBe(isOutage);
    },
  );

  test('if one message fails 30 times, detects no outage', () => {
    const { retries, outages } = createRetries();
    const item = createItem({ attempts: 100 });
    repeatCall(30, (index) => void retries.after(item, index + 1, FAILURE));
    expect(outages.isBadTime).toBe(false);
  });

  test('after 3 consecutive successes, ends the outage and reports healthy', async () => {
    const { retries, outages, health, failedItems } = startOutage();
    await retries.after(failedItems[0], 3, FAILURE);
    repeatCall(2, () => outages.succeeded(true));
    outages.failed(false);
    repeatCall(2, () => outages.succeeded(false));
    expect(outages.isBadTime).toBe(true);
    expect(health.reasons).toEqual([expect.stringContaining('Refused')]);
    outages.succeeded(false);
    expect(outages.isBadTime).toBe(false);
    expect(health.reasons).toEqual([]);
  });

  test('if 5 new messages succeed while retries fail, ends the outage', () => {
    const { retries, outages } = startOutage();
    const outageStates = Array.from({ length: 5 }, () => {
      retries.ended(createItem(), 'done');
      outages.failed(false);
      return outages.isBadTime;
    });
    expect(outageStates).toEqual([true, true, true, true, false]);
  });
});

describe('Retries.after during an outage', () => {
  test('if nothing succeeds, returns dead once in 700 ms, and retry beyond attempts otherwise', async () => {
    const { retries, clock, failedItems } = startOutage();
    expect(await retries.after(failedItems[0], 3, FAILURE)).toBe('dead');
    await clock.advanceBy(699);
    const nextStep = retries.after(failedItems[1], 3, FAILURE);
    expect(await isPending(nextStep)).toBe(true);
    await clock.advanceBy(1);
    expect(await getPromiseState(nextStep)).toEqual({ status: 'fulfilled', value: 'retry' });
    expect(await retries.after(failedItems[1], 4, FAILURE)).toBe('dead');
  });

  test('after a retry has succeeded, returns retry beyond attempts within 1 s', async () => {
    const { retries, clock, failedItems } = startOutage();
    retries.ended(failedItems[0], 'done');
    const nextStep = retries.after(failedItems[1], 3, FAILURE);
    await clock.advanceBy(1000);
    expect(await getPromiseState(nextStep)).toEqual({ status: 'fulfilled', value: 'retry' });
  });

  test('for RetryLaterError beyond attempts, waits at least its delay before the retry', async () => {
    const { retries, clock, failedItems } = startOutage();
    await retries.after(failedItems[0], 3, FAILURE);
    const nextStep = retries.after(failedItems[1], 3, classify(new RetryLaterError('Busy', 5000)));
    await clock.advanceBy(4999);
    expect(await isPending(nextStep)).toBe(true);
    await clock.advanceBy(1001);
    expect(await getPromiseState(nextStep)).toEqual({ status: 'fulfilled', value: 'retry' });
  });

  test('with attempts: 1, delays the dead letter instead of returning retry', async () => {
    const { retries, clock, failedItems } = startOutage();
    await retries.after(failedItems[0], 3, FAILURE);
    const nextStep = retries.after(createItem({ attempts: 1 }), 1, FAILURE);
    expect(await isPending(nextStep)).toBe(true);
    await clock.advanceBy(700);
    expect(await getPromiseState(nextStep)).toEqual({ status: 'fulfilled', value: 'dead' });
  });

  test('when draining, returns give-back for a message beyond its attempts', async () => {
    const { retries, draining, failedItems } = startOutage();
    await retries.after(failedItems[0], 3, FAILURE);
    const nextStep = retries.after(failedItems[1], 3, FAILURE);
    draining.abort();
    expect(await getPromiseState(nextStep)).toEqual({ status: 'fulfilled', value: 'give-back' });
  });

  test('from the 20th failed message on, keeps the slot during a backoff', () => {
    expect(startOutage().slotReleases).toHaveLength(19);
  });
});
