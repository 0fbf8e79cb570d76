import { NonRetryableError, RetryLaterError } from '../../libs/rmq-stream/src/core/errors.js';
import { classify } from '../../libs/rmq-stream/src/processing/failure.js';
import { StateNotReady } from '../../libs/rmq-stream/src/processing/lookups.js';
import { createItem, createRetries, FAILURE } from './retry-fixtures.js';
import { createDeferred, isPending, restoreRealTime } from './support.js';

const realRandom = Math.random;

// A random value of 0 means no jitter.
beforeEach(() => {
  Math.random = () => 0;
});

afterEach(() => {
  Math.random = realRandom;
  restoreRealTime();
});

const THIRTY_DAYS_MS = 30 * 24 * 3_600_000;
const DELAYED = { delayed: [10_000, 60_000] };
const createRetryLaterFailure = (ms: number) => classify(new RetryLaterError('Busy', ms));

// Unless a case overrides them: attempts 3, delay 100 ms, maxDelay 1,000 ms.
describe('Retries.after', () => {
  test.each([
    { condition: 'attempt 1', attempt: 1, expectedMs: 100 },
    { condition: 'attempt 2', attempt: 2, expectedMs: 200 },
    { condition: 'attempt 4 of 9', retry: { attempts: 9 }, attempt: 4, expectedMs: 800 },
    { condition: 'attempt 5 of 9', retry: { attempts: 9 }, attempt: 5, expectedMs: 1000 },
    { condition: 'attempt 5,000', retry: { attempts: Infinity }, attempt: 5000, expectedMs: 1000 },
    { condition: 'attempt 2 with retry.delayed', retry: DELAYED, attempt: 2, expectedMs: 200 },
    {
      condition: 'the first attempt after a delayed retry',
      retry: DELAYED,
      wait: { round: 1, attempts: 3 },
      attempt: 4,
      expectedMs: 100,
    },
    { condition: 'RetryLaterError(0)', retryAfterMs: 0, expectedMs: 0 },
    { condition: 'RetryLaterError above maxDelay', retryAfterMs: 5000, expectedMs: 5000 },
    { condition: 'RetryLaterError(Infinity)', retryAfterMs: Infinity, expectedMs: THIRTY_DAYS_MS },
    { condition: 'RetryLaterError(-1)', retryAfterMs: -1, expectedMs: 100 },
    { condition: 'RetryLaterError(NaN)', retryAfterMs: NaN, expectedMs: 100 },
    {
      condition: 'RetryLaterError equal to maxDelay, with retry.delayed',
      retry: DELAYED,
      retryAfterMs: 1000,
      expectedMs: 1000,
    },
  ])(
    'for $condition, returns retry after $expectedMs ms',
    async ({ retry, wait, attempt = 1, retryAfterMs, expectedMs }) => {
      const { retries, clock, counts } = createRetries();
      const failure = retryAfterMs === undefined ? FAILURE : createRetryLaterFailure(retryAfterMs);
      const nextStep = retries.after(createItem(retry, wait), attempt, failure);
      expect(await isPending(nextStep)).toBe(true);
      expect(clock.requestedDelays).toEqual([expectedMs]);
      await clock.advanceBy(expectedMs);
      expect(await nextStep).toBe('retry');
      expect(counts.retries).toBe(1);
    },
  );

  test.each([
    { condition: 'the last attempt', attempt: 3, expected: 'dead' },
    { condition: 'attempts: 1', retry: { attempts: 1 }, attempt: 1, expected: 'dead' },
    {
      condition: 'NonRetryableError, with attempts and delays left',
      retry: DELAYED,
      attempt: 1,
      failure: classify(new NonRetryableError('Invalid order')),
      expected: 'dead',
    },
    {
      condition: 'RetryLaterError on the last attempt, without retry.delayed',
      attempt: 3,
      failure: createRetryLaterFailure(500),
      expected: 'dead',
    },
    {
      condition: 'the last attempt before the first delay',
      retry: DELAYED,
      attempt: 3,
      expected: { ms: 10_000, listed: true },
    },
    {
      condition: 'the last attempt after the first delay',
      retry: DELAYED,
      wait: { round: 1, attempts: 3 },
      attempt: 6,
      expected: { ms: 60_000, listed: true },
    },
    {
      condition: 'the last attempt after the last delay',
      retry: DELAYED,
      wait: { round: 2, attempts: 6 },
      attempt: 9,
      expected: 'dead',
    },
    {
      condition: 'RetryLaterError above maxDelay, with retry.delayed',
      retry: DELAYED,
      attempt: 1,
      failure: createRetryLaterFailure(1000.2),
      expected: { ms: 1001, listed: false },
    },
    {
      condition: 'RetryLaterError on the last attempt, with retry.delayed',
      retry: DELAYED,
      attempt: 3,
      failure: createRetryLaterFailure(500),
      expected: { ms: 500, listed: false },
    },
  ])(
    'for $condition, returns $expected without a backoff',
    async ({ retry, wait, attempt, failure = FAILURE, expected }) => {
      const { retries, clock, counts } = createRetries();
      const nextStep = retries.after(createItem(retry, wait), attempt, failure);
      expect(clock.requestedDelays).toEqual([]);
      expect(await nextStep).toEqual(expected);
      expect(counts.retries).toBe(0);
    },
  );

  test('with the maximum jitter, halves the backoff', () => {
    const { retries, clock } = createRetries();
    Math.random = () => 1;
    void retries.after(createItem(), 2, FAILURE);
    expect(clock.requestedDelays).toEqual([100]);
  });

  test('during a backoff, releases the slot and reports the failed attempt as waiting', async () => {
    const { retries, clock, slotReleases } = createRetries();
    const item = createItem();
    void retries.after(item, 2, FAILURE);
    expect(slotReleases).toHaveLength(1);
    expect(retries.setbackOf(item)).toEqual({ number: 2, error: FAILURE.error, isWaiting: true });
    await clock.advanceBy(200);
    expect(retries.setbackOf(item)).toEqual({ number: 2, error: FAILURE.error, isWaiting: false });
  });
});

describe('Retries.after during shutdown', () => {
  test.each([
    ['the last attempt', createItem(), FAILURE],
    ['the last attempt before a delay', createItem(DELAYED), FAILURE],
    ['NonRetryableError', createItem(), classify(new NonRetryableError('Invalid order'))],
  ])('when stopping, returns give-back for %s', async (_condition, item, failure) => {
    const { retries, draining, stopping } = createRetries();
    draining.abort();
    stopping.abort();
    expect(await retries.after(item, 3, failure)).toBe('give-back');
  });

  test('when draining but not stopping, returns retry after the backoff', async () => {
    const { retries, clock, draining } = createRetries();
    draining.abort();
    const nextStep = retries.after(createItem(), 1, FAILURE);
    await clock.advanceBy(100);
    expect(await nextStep).toBe('retry');
  });

  test('during a backoff, keeps waiting when draining, and returns give-back when stopping', async () => {
    const { retries, counts, draining, stopping } = createRetries();
    const nextStep = retries.after(createItem(), 1, FAILURE);
    draining.abort();
    expect(await isPending(nextStep)).toBe(true);
    stopping.abort();
    expect(await isPending(nextStep)).toBe(false);
    expect(await nextStep).toBe('give-back');
    expect(counts.retries).toBe(0);
  });
});

describe('Retries.after with StateNotReady', () => {
  function startStateWait() {
    const fixture = createRetries();
    const stateReady = createDeferred();
    const failure = classify(new StateNotReady('prices', stateReady.promise));
    return { ...fixture, stateReady, nextStep: fixture.retries.after(createItem(), 3, failure) };
  }

  test('when the state is ready, returns again, counts no retry and stays healthy', async () => {
    const { clock, counts, health, stateReady, nextStep } = startStateWait();
    expect(await isPending(nextStep)).toBe(true);
    stateReady.resolve();
    expect(await nextStep).toBe('again');
    expect(counts.retries).toBe(0);
    await clock.advanceBy(8000);
    expect(health.reasons).toEqual([]);
  });

  test('after 8 s, reports unhealthy until the state is ready', async () => {
    const { clock, health, stateReady, nextStep } = startStateWait();
    await clock.advanceBy(7999);
    expect(health.reasons).toEqual([]);
    await clock.advanceBy(1);
    expect(health.reasons).toEqual([expect.stringContaining('prices')]);
    stateReady.resolve();
    await nextStep;
    expect(health.reasons).toEqual([]);
  });

  test('when draining, returns give-back', async () => {
    const { draining, nextStep } = startStateWait();
    draining.abort();
    expect(await isPending(nextStep)).toBe(false);
    expect(await nextStep).toBe('give-back');
  });
});

describe('Retries health', () => {
  test.each([
    { attempts: Infinity, attempt: 2, expectedReasons: [] },
    { attempts: Infinity, attempt: 3, expectedReasons: [expect.stringMatching(/bill.*Refused/)] },
    { attempts: 100, attempt: 50, expectedReasons: [] },
  ])(
    'after attempt $attempt of $attempts, has $expectedReasons.length unhealthy reasons',
    ({ attempts, attempt, expectedReasons }) => {
      const { retries, health } = createRetries();
      void retries.after(createItem({ attempts }), attempt, FAILURE);
      expect(health.reasons).toEqual(expectedReasons);
    },
  );

  test.each([
    { kind: 'done' as const, recoveryLogCount: 1 },
    { kind: undefined, recoveryLogCount: 0 },
  ])(
    'when the last blocking item ends as $kind, is healthy and logs $recoveryLogCount recoveries',
    ({ kind, recoveryLogCount }) => {
      const { retries, health, infoLines } = createRetries();
      const items = [createItem({ attempts: Infinity }), createItem({ attempts: Infinity })];
      items.forEach((item) => void retries.after(item, 3, FAILURE));
      retries.ended(items[0], 'done');
      retries.ended(createItem(), 'done');
      expect(health.reasons).toHaveLength(1);
      retries.ended(items[1], kind);
      expect(health.reasons).toEqual([]);
      expect(infoLines).toHaveLength(recoveryLogCount);
    },
  );
});
