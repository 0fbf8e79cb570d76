import fc from 'fast-check';
import { Scheduler } from '../../libs/rmq-stream/src/processing/scheduler.js';
import { WorkItem } from '../../libs/rmq-stream/src/processing/work-item.js';
import {
  getPromiseState,
  installVirtualClock,
  isPending,
  PROPERTY_OPTIONS,
  restoreRealTime,
  runEventLoopTurn,
} from './support.js';

const drainControllers: AbortController[] = [];

afterEach(async () => {
  // A scheduler with waiting items must not run during the next test.
  drainControllers.splice(0).forEach((controller) => controller.abort());
  await runEventLoopTurn();
  restoreRealTime();
});

const MAX_WAIT_MS = 50;

function createHandler(batchSize: number): any {
  return { config: { batch: batchSize > 1 && { size: batchSize, maxWait: MAX_WAIT_MS } } };
}

const getIds = (items: readonly WorkItem[]) => items.map((item) => item.id!);

interface SchedulerOptions {
  concurrency?: number;
  batchSize?: number;
  /** Replaces the default handler call, which is pending until `finishCall` or `failCall`. */
  run?: (items: WorkItem[]) => Promise<void> | undefined;
}

function createScheduler(options: SchedulerOptions = {}) {
  const { concurrency = 1, batchSize = 1 } = options;
  const clock = installVirtualClock();
  const draining = new AbortController();
  drainControllers.push(draining);
  const defaultHandler = createHandler(batchSize);
  /** The item IDs of each handler call, in start order. */
  const calls: string[][] = [];
  /** By the ID of the call's first item. */
  const runningCalls = new Map<string, { resolve(): void; reject(error: Error): void }>();
  const downstream = {
    isFull: false,
    restCount: 0,
    workReports: [] as { ms: number; ids: string[] }[],
    errors: [] as unknown[],
    hasRoom: () => !downstream.isFull,
    rest: () => void downstream.restCount++,
    worked: (ms, items) => void downstream.workReports.push({ ms, ids: getIds(items) }),
    failed: (error) => void downstream.errors.push(error),
  };
  const runHandler = (items: WorkItem[]) => {
    calls.push(getIds(items));
    if (options.run) {
      return options.run(items);
    }
    return new Promise<void>((resolve, reject) => {
      runningCalls.set(items[0].id!, { resolve, reject });
    });
  };
  const plan = { concurrency, batchSize };
  const scheduler = new Scheduler(plan, runHandler, downstream, clock, draining.signal);

  /** The letters before the number in `id` are the key: `a1` has the key `a`, and `1` has none. */
  const createItem = (id: string, { handler = defaultHandler, ...record }: any = {}) =>
    new WorkItem({ member: 0, message: { properties: {} }, ...record }, clock.elapsed(), {
      id,
      key: id.match(/^[a-z]+/)?.[0],
      handler: handler ?? undefined,
    });
  const submitIds = (...ids: string[]) => scheduler.submit(ids.map((id) => createItem(id)));
  const finishCall = (id: string) => {
    runningCalls.get(id)!.resolve();
    runningCalls.delete(id);
    return runEventLoopTurn();
  };
  const failCall = (id: string, error: Error) => {
    runningCalls.get(id)!.reject(error);
    return runEventLoopTurn();
  };
  return {
    ...{ scheduler, clock, draining, downstream, calls, runningCalls },
    ...{ createItem, submitIds, finishCall, failCall },
  };
}

describe('Scheduler concurrency and key order', () => {
  test('at concurrency 1, starts items one at a time in arrival order', async () => {
    const { calls, submitIds, finishCall } = createScheduler();
    submitIds('a1', 'a2', 'b1');
    expect(calls.flat()).toEqual(['a1']);
    await finishCall('a1');
    expect(calls.flat()).toEqual(['a1', 'a2']);
    await finishCall('a2');
    expect(calls.flat()).toEqual(['a1', 'a2', 'b1']);
  });

  test('with more unkeyed items than slots, starts one for each call that finishes', async () => {
    const { calls, submitIds, finishCall } = createScheduler({ concurrency: 2 });
    submitIds('1', '2', '3', '4');
    expect(calls.flat()).toEqual(['1', '2']);
    await finishCall('2');
    expect(calls.flat()).toEqual(['1', '2', '3']);
  });

  test('while a key is running, blocks its later items and starts other keys', async () => {
    const { calls, submitIds, finishCall } = createScheduler({ concurrency: 3 });
    submitIds('a1', 'a2', 'a3', 'b1');
    expect(calls.flat()).toEqual(['a1', 'b1']);
    await finishCall('a1');
    expect(calls.flat()).toEqual(['a1', 'b1', 'a2']);
  });

  test('after the last item of a key has finished, starts its next item immediately', async () => {
    const { calls, submitIds, finishCall } = createScheduler({ concurrency: 2 });
    submitIds('a1');
    await finishCall('a1');
    submitIds('a2');
    expect(calls.flat()).toEqual(['a1', 'a2']);
  });

  test('with a synchronous handler, runs all items during submit', () => {
    const { scheduler, calls, submitIds } = createScheduler({
      concurrency: 2,
      run: () => undefined,
    });
    submitIds('a1', 'a2', 'a3');
    expect(calls.flat()).toEqual(['a1', 'a2', 'a3']);
    expect(scheduler.isIdle).toBe(true);
  });

  test('if pump is called during a synchronous call, starts the next item after that call', () => {
    const finishedIds: string[] = [];
    const { scheduler, submitIds } = createScheduler({
      concurrency: 2,
      run: (items) => {
        scheduler.pump();
        finishedIds.push(...getIds(items));
        return undefined;
      },
    });
    submitIds('1', '2');
    expect(finishedIds).toEqual(['1', '2']);
  });

  test('with running, ready and blocked items, lists them as active and waiting', async () => {
    const { scheduler, submitIds, finishCall } = createScheduler({ concurrency: 2 });
    submitIds('a1', 'a2', 'a3', 'b1', 'c1', 'd1');
    expect(getIds(scheduler.active)).toEqual(['a1', 'b1']);
    expect(getIds(scheduler.waiting(1))).toEqual(['c1', 'a2']);
    await finishCall('b1');
    expect(getIds(scheduler.active)).toEqual(['a1', 'c1']);
  });

  test('for any arrival and completion order, runs each item once, in key order, and fills every slot', async () => {
    const step = fc.oneof(
      fc.record({ keys: fc.array(fc.constantFrom('', 'a', 'b', 'c'), { maxLength: 5 }) }),
      fc.record({ callIndex: fc.nat(3) }),
    );
    const limits = fc.record({
      concurrency: fc.integer({ min: 1, max: 4 }),
      batchSize: fc.integer({ min: 1, max: 3 }),
    });
    const steps = fc.array(step, { maxLength: 20, size: 'max' });
    const property = fc.asyncProperty(limits, steps, async (options, steps) => {
      const { scheduler, calls, runningCalls, createItem, finishCall } = createScheduler(options);
      const submittedIds: string[] = [];
      let unfinishedItems: WorkItem[] = [];
      const checkInvariants = () => {
        // The model: an item is eligible if it has no key, or is the oldest unfinished item of its key.
        const eligibleIds = getIds(
          unfinishedItems.filter(
            (item) => !item.key || item === unfinishedItems.find(({ key }) => key === item.key),
          ),
        );
        const runningIds = calls.filter(([id]) => runningCalls.has(id)).flat();
        expect(runningIds.filter((id) => !eligibleIds.includes(id))).toEqual([]);
        if (runningCalls.size !== options.concurrency) {
          expect(runningCalls.size).toBeLessThan(options.concurrency);
          expect(runningIds).toHaveLength(eligibleIds.length);
        }
      };
      const finishCallAt = async (index: number) => {
        const firstId = [...runningCalls.keys()][index % runningCalls.size];
        const finishedIds = calls.find(([id]) => id === firstId)!;
        unfinishedItems = unfinishedItems.filter((item) => !finishedIds.includes(item.id!));
        await finishCall(firstId);
      };

      for (const step of steps) {
        if ('keys' in step) {
          // Redelivered items do not wait for a full batch, so the model needs no time.
          const items = step.keys.map((key, index) =>
            createItem(`${key}${submittedIds.length + index}`, { isReturned: true }),
          );
          submittedIds.push(...getIds(items));
          unfinishedItems.push(...items);
          scheduler.submit(items);
        } else if (runningCalls.size > 0) {
          await finishCallAt(step.callIndex);
        }
        checkInvariants();
      }
      while (runningCalls.size > 0) {
        await finishCallAt(0);
        checkInvariants();
      }
      expect(calls.flat().sort()).toEqual(submittedIds.sort());
      expect(calls.filter((ids) => ids.length > options.batchSize)).toEqual([]);
      expect(scheduler.isIdle).toBe(true);
    });
    await fc.assert(property, PROPERTY_OPTIONS);
  });
});

describe('Scheduler batches', () => {
  test('with batch.size items ready, starts a batch of that size immediately', () => {
    const { calls, submitIds } = createScheduler({ concurrency: 2, batchSize: 2 });
    submitIds('1', '2', '3', '4');
    expect(calls).toEqual([
      ['1', '2'],
      ['3', '4'],
    ]);
  });

  test('with a partial batch, starts it maxWait after the arrival of its first item', async () => {
    const { scheduler, clock, calls, createItem, submitIds } = createScheduler({ batchSize: 3 });
    const firstItem = createItem('1');
    await clock.advanceBy(20);
    scheduler.submit([firstItem]);
    submitIds('2');
    await clock.advanceBy(MAX_WAIT_MS - 21);
    expect(calls).toEqual([]);
    expect(scheduler.isIdle).toBe(false);
    await clock.advanceBy(1);
    expect(calls).toEqual([['1', '2']]);
  });

  test.each([
    { condition: 'became full', laterIds: ['2'], delayMs: 10 },
    { condition: 'reached maxWait', laterIds: [], delayMs: MAX_WAIT_MS },
  ])(
    'after a batch that $condition, the next partial batch waits for its own maxWait',
    async ({ laterIds, delayMs }) => {
      const { clock, calls, submitIds } = createScheduler({ concurrency: 2, batchSize: 2 });
      submitIds('1');
      await clock.advanceBy(delayMs);
      submitIds(...laterIds);
      submitIds('3');
      await clock.advanceBy(MAX_WAIT_MS - 1);
      expect(calls).toEqual([['1', ...laterIds]]);
      await clock.advanceBy(1);
      expect(calls).toEqual([['1', ...laterIds], ['3']]);
    },
  );

  test.each([
    ['is redelivered', { isReturned: true }],
    ['is a delayed retry', { wait: { attempts: 3 } }],
    ['is a crash-loop candidate', { suspect: {} }],
    ['is a timer', { dueKey: 'a' }],
  ])('if the first item %s, starts it without waiting for maxWait', (_condition, record) => {
    const { scheduler, calls, createItem } = createScheduler({ batchSize: 3 });
    scheduler.submit([createItem('1', record)]);
    expect(calls).toEqual([['1']]);
  });

  test.each([
    ['has another handler', { handler: createHandler(3) }],
    ['has another source', { member: 1 }],
    ['has another attempt count', { wait: { attempts: 3 } }],
    ['is a timer', { dueKey: 'a' }],
  ])('if the next item %s, ends the batch before it', (_condition, fields) => {
    const { scheduler, calls, createItem } = createScheduler({ batchSize: 3 });
    scheduler.submit([createItem('1'), createItem('2', fields), createItem('3')]);
    expect(calls).toEqual([['1']]);
  });

  test('if the next item has no handler, includes it in the batch', () => {
    const { scheduler, calls, createItem } = createScheduler({ batchSize: 3 });
    scheduler.submit([createItem('1'), createItem('2', { handler: null }), createItem('3')]);
    expect(calls).toEqual([['1', '2', '3']]);
  });

  test('with repeated keys, puts at most one item of each key in a batch', async () => {
    const { calls, submitIds, finishCall } = createScheduler({ batchSize: 2 });
    submitIds('a1', 'a2', 'b1', 'b2');
    await finishCall('a1');
    expect(calls).toEqual([
      ['a1', 'b1'],
      ['a2', 'b2'],
    ]);
  });
});

describe('Scheduler.aside', () => {
  test('at concurrency 1, keeps the slot during the wait', async () => {
    const { scheduler, calls, submitIds } = createScheduler();
    submitIds('a1', 'b1');
    await scheduler.aside(runEventLoopTurn());
    expect(calls.flat()).toEqual(['a1']);
  });

  test('at concurrency 2, releases the slot but not the key, and resumes before new items start', async () => {
    const { scheduler, calls, submitIds, finishCall } = createScheduler({ concurrency: 2 });
    submitIds('a1', 'a2', 'b1', 'c1', 'd1');
    const resumed = scheduler.aside(Promise.resolve());
    expect(await isPending(resumed)).toBe(true);
    await finishCall('b1');
    expect(await isPending(resumed)).toBe(false);
    expect(calls.flat()).toEqual(['a1', 'b1', 'c1']);
  });

  test('after a wait, excludes its duration from the work time of that call only', async () => {
    const { scheduler, clock, downstream, submitIds, finishCall } = createScheduler({
      concurrency: 2,
    });
    submitIds('a1', 'a2');
    await scheduler.aside(clock.advanceBy(100));
    await clock.advanceBy(7);
    await finishCall('a1');
    await clock.advanceBy(5);
    await finishCall('a2');
    expect(downstream.workReports).toEqual([
      { ms: 7, ids: ['a1'] },
      { ms: 5, ids: ['a2'] },
    ]);
  });
});

describe('Scheduler demand and backpressure', () => {
  test('appetite resolves when the items that were ready have started, in spite of later items', async () => {
    const { scheduler, submitIds, finishCall } = createScheduler();
    submitIds('1', '2', '3');
    const demand = scheduler.appetite();
    await finishCall('1');
    submitIds('4', '5');
    expect(await isPending(demand)).toBe(true);
    await finishCall('2');
    expect(await isPending(demand)).toBe(false);
  });

  test('appetite resolves when one batch has started all the items that were ready', async () => {
    const { scheduler, submitIds, finishCall } = createScheduler({ batchSize: 2 });
    submitIds('1', '2', '3', '4');
    const demand = scheduler.appetite();
    expect(await isPending(demand)).toBe(true);
    submitIds('5', '6');
    await finishCall('1');
    expect(await isPending(demand)).toBe(false);
  });

  test('appetite also waits for the items that are submitted later in the same turn', async () => {
    const { scheduler, submitIds } = createScheduler();
    const demand = scheduler.appetite();
    submitIds('1', '2');
    expect(await isPending(demand)).toBe(true);
  });

  test('appetite resolves when the ready items cannot fill a batch', async () => {
    const { scheduler, submitIds, finishCall } = createScheduler({ batchSize: 2 });
    submitIds('1', '2', '3', '4', '5');
    const demand = scheduler.appetite();
    expect(await isPending(demand)).toBe(true);
    await finishCall('1');
    expect(await isPending(demand)).toBe(false);
  });

  test('appetite resolves when the only waiting items are blocked by their key', async () => {
    const { scheduler, submitIds } = createScheduler({ concurrency: 2 });
    submitIds('a1', 'a2', 'a3');
    expect(await isPending(scheduler.appetite())).toBe(false);
  });

  test('while downstream is full, starts nothing and calls rest, until the next pump', () => {
    const { scheduler, downstream, calls, submitIds } = createScheduler();
    downstream.isFull = true;
    submitIds('1');
    expect(calls).toEqual([]);
    expect(downstream.restCount).toBe(1);
    downstream.isFull = false;
    scheduler.pump();
    expect(calls).toEqual([['1']]);
  });

  test('while items wait only for a slot, calls rest once the last has started', async () => {
    const { downstream, submitIds, finishCall } = createScheduler();
    submitIds('1', '2', '3');
    await finishCall('1');
    expect(downstream.restCount).toBe(0);
    await finishCall('2');
    expect(downstream.restCount).toBeGreaterThan(0);
  });

  test('after more than 10 ms of synchronous work, yields to the event loop', async () => {
    const { clock, calls, submitIds } = createScheduler({
      run: () => void clock.stepTowards(clock.elapsed() + 6),
    });
    submitIds('1', '2', '3');
    expect(calls.flat()).toEqual(['1', '2']);
    await runEventLoopTurn();
    expect(calls.flat()).toEqual(['1', '2', '3']);
  });

  test('after 1 s of synchronous work, calls rest and pauses for 100 ms', async () => {
    const { clock, downstream, calls, submitIds } = createScheduler({
      run: () => void (calls.length === 1 && clock.stepTowards(1000)),
    });
    submitIds('1', '2');
    await clock.advanceBy(99);
    expect(calls.flat()).toEqual(['1']);
    expect(downstream.restCount).toBe(1);
    await clock.advanceBy(1);
    expect(calls.flat()).toEqual(['1', '2']);
  });
});

describe('Scheduler drain, stop and errors', () => {
  test('when draining, starts no more items, and stopped resolves after the last running call', async () => {
    const { scheduler, draining, calls, submitIds, finishCall } = createScheduler({
      concurrency: 2,
    });
    submitIds('1', '2', '3');
    draining.abort();
    const stopped = scheduler.stopped(new AbortController().signal);
    await finishCall('1');
    expect(await isPending(stopped)).toBe(true);
    await finishCall('2');
    expect(await isPending(stopped)).toBe(false);
    expect(calls.flat()).toEqual(['1', '2']);
  });

  test('when draining, cancels the maxWait timer of a partial batch', () => {
    const { clock, draining, submitIds } = createScheduler({ batchSize: 2 });
    submitIds('1');
    expect(clock.pendingTimerCount).toBe(1);
    draining.abort();
    expect(clock.pendingTimerCount).toBe(0);
  });

  test('when draining, a pending appetite rejects with the abort reason', async () => {
    const { scheduler, draining, submitIds } = createScheduler();
    submitIds('1', '2');
    const demand = scheduler.appetite();
    draining.abort('shutdown');
    expect(await getPromiseState(demand)).toEqual({ status: 'rejected', reason: 'shutdown' });
  });

  test('if its signal aborts during a call, stopped rejects with the abort reason', async () => {
    const { scheduler, submitIds } = createScheduler();
    submitIds('1');
    const stopped = scheduler.stopped(AbortSignal.abort('timeout'));
    expect(await getPromiseState(stopped)).toEqual({ status: 'rejected', reason: 'timeout' });
  });

  test('if a call rejects, reports the error and does not start the next item of its key', async () => {
    const { downstream, calls, submitIds, failCall } = createScheduler({ concurrency: 2 });
    const error = new Error('Executor failed');
    submitIds('a1', 'a2');
    await failCall('a1', error);
    expect(downstream.errors).toEqual([error]);
    expect(calls.flat()).toEqual(['a1']);
  });

  test('if a call throws synchronously, reports the error instead of throwing from submit', () => {
    const error = new Error('Executor failed');
    const { downstream, submitIds } = createScheduler({
      run: () => {
        throw error;
      },
    });
    submitIds('1');
    expect(downstream.errors).toEqual([error]);
  });
});
