import fc from 'fast-check';
import { Collector, type SealedBatch } from '../../libs/rmq-stream/src/checkpoint/collector.js';
import {
  createDeferred,
  getPromiseState,
  installVirtualClock,
  isPending,
  PROPERTY_OPTIONS,
  repeatCall,
  restoreRealTime,
  runEventLoopTurn,
} from './support.js';

afterEach(restoreRealTime);

const INTERVAL_MS = 100;
const MIB = 1024 * 1024;

function createOutcome(id: number, fields = {}): any {
  return { id, outputs: [], writes: [], absorb: () => false, ...fields };
}

/** The collector reads only the length of a body, so these allocate no buffer. */
function createOutputs(count: number, byteLength = 0) {
  return new Array(count).fill({ body: { length: byteLength } });
}

/** Starts a reader that appends to `batches`, and awaits `onBatch` before it reads the next one. */
function createCollector({ maxOutcomes = Infinity, onBatch = async () => {} } = {}) {
  const clock = installVirtualClock();
  const closed = new AbortController();
  const collector = new Collector<any>(INTERVAL_MS, (count) => count >= maxOutcomes, closed.signal);
  const batches: SealedBatch<any>[] = [];
  const readBatches = async () => {
    for await (const batch of collector) {
      batches.push(batch);
      await onBatch();
    }
  };
  const readerDone = readBatches();
  const addIds = (...ids: number[]) => ids.forEach((id) => collector.add(createOutcome(id)));
  /** Returns the outcome IDs of each batch, after one event loop turn. */
  const getSealedIds = async () => {
    await runEventLoopTurn();
    return batches.map(({ outcomes }) => outcomes.map(({ id }) => id));
  };
  const sealOutcome = (outcome) => {
    collector.add(outcome);
    collector.rest();
    return runEventLoopTurn();
  };
  return { collector, clock, closed, batches, readerDone, addIds, getSealedIds, sealOutcome };
}

describe('Collector sealing', () => {
  test('when isFull returns true, seals the open outcomes, and counts from 0 again', async () => {
    const { addIds, getSealedIds } = createCollector({ maxOutcomes: 3 });
    addIds(1, 2);
    expect(await getSealedIds()).toEqual([]);
    addIds(3);
    expect(await getSealedIds()).toEqual([[1, 2, 3]]);
    addIds(4, 5);
    expect(await getSealedIds()).toEqual([[1, 2, 3]]);
  });

  test('with no other trigger, seals one interval after the first open outcome', async () => {
    const { clock, batches, addIds, getSealedIds } = createCollector();
    addIds(1);
    await clock.advanceBy(INTERVAL_MS - 1);
    addIds(2);
    expect(await getSealedIds()).toEqual([]);
    await clock.advanceBy(1);
    expect(await getSealedIds()).toEqual([[1, 2]]);
    expect(batches[0].sealedAt).toBe(INTERVAL_MS);
  });

  test('after an early seal, gives the next outcome a full interval', async () => {
    const { clock, addIds, getSealedIds } = createCollector({ maxOutcomes: 3 });
    addIds(1, 2, 3);
    await clock.advanceBy(10);
    addIds(4);
    await clock.advanceBy(INTERVAL_MS - 1);
    expect(await getSealedIds()).toEqual([[1, 2, 3]]);
    await clock.advanceBy(1);
    expect(await getSealedIds()).toEqual([[1, 2, 3], [4]]);
  });

  test('with no open outcome, rest requests no seal', async () => {
    const { collector, addIds, getSealedIds } = createCollector();
    collector.rest();
    addIds(1);
    expect(await getSealedIds()).toEqual([]);
  });

  test('after rest, includes the outcomes that microtasks of the same turn add', async () => {
    const { collector, addIds, getSealedIds } = createCollector();
    await runEventLoopTurn();
    addIds(0);
    collector.rest();
    for (let id = 1; id < 20; id++) {
      await Promise.resolve();
      addIds(id);
    }
    expect((await getSealedIds()).map((ids) => ids.length)).toEqual([20]);
  });

  test.each([
    { checkpointCount: 5, outcomeCount: 199, isSealed: true },
    { checkpointCount: 6, outcomeCount: 7, isSealed: false },
    { checkpointCount: 1, outcomeCount: 200, isSealed: true },
    { checkpointCount: 2, outcomeCount: 200, isSealed: false },
  ])(
    'with $checkpointCount incomplete checkpoints and $outcomeCount pending outcomes, rest seals: $isSealed',
    async ({ checkpointCount, outcomeCount, isSealed }) => {
      const { collector, addIds, getSealedIds, sealOutcome } = createCollector();
      for (let id = 0; id < checkpointCount; id++) {
        await sealOutcome(createOutcome(id));
      }
      repeatCall(outcomeCount - checkpointCount, (index) => addIds(checkpointCount + index));
      collector.rest();
      expect(await getSealedIds()).toHaveLength(checkpointCount + Number(isSealed));
    },
  );

  test('after one of 6 incomplete checkpoints completes, rest seals again', async () => {
    const { collector, batches, getSealedIds, sealOutcome } = createCollector();
    for (let id = 0; id < 7; id++) {
      await sealOutcome(createOutcome(id));
    }
    expect(batches).toHaveLength(6);
    collector.complete(batches[0].weight);
    collector.rest();
    expect((await getSealedIds()).at(-1)).toEqual([6]);
  });

  test('while the reader is busy, merges all seal requests into one batch', async () => {
    const commit = createDeferred();
    const { getSealedIds, sealOutcome } = createCollector({ onBatch: () => commit.promise });
    for (const id of [1, 2, 3]) {
      await sealOutcome(createOutcome(id));
    }
    expect(await getSealedIds()).toEqual([[1]]);
    commit.resolve();
    expect(await getSealedIds()).toEqual([[1], [2, 3]]);
  });

  test('if rest is called repeatedly for one batch, does not seal the next outcome early', async () => {
    const commit = createDeferred();
    const { collector, addIds, getSealedIds } = createCollector({ onBatch: () => commit.promise });
    await runEventLoopTurn();
    addIds(1);
    for (let count = 0; count < 20; count++) {
      collector.rest();
      await Promise.resolve();
    }
    expect(await getSealedIds()).toEqual([[1]]);
    addIds(2);
    commit.resolve();
    expect(await getSealedIds()).toEqual([[1]]);
  });

  test('if the last open outcome absorbs the next, omits that one but counts its weight', async () => {
    const { collector, batches, addIds, getSealedIds, sealOutcome } = createCollector();
    addIds(1);
    collector.add(createOutcome(2, { absorb: (next) => next.id === 3 }));
    await sealOutcome(createOutcome(3, { outputs: createOutputs(1, 10) }));
    expect(await getSealedIds()).toEqual([[1, 2]]);
    expect(batches[0].weight).toEqual({ outcomes: 3, outputs: 1, bytes: 10 });
  });
});

describe('Collector.commitEarlierOutcomes', () => {
  test('with an uncommitted outcome, seals it, and resolves when its batch is committed', async () => {
    const { collector, batches, addIds, getSealedIds } = createCollector();
    addIds(1);
    const committed = collector.commitEarlierOutcomes()!;
    expect(await getSealedIds()).toEqual([[1]]);
    addIds(2);
    expect(await isPending(committed)).toBe(true);
    collector.markCommitted(batches[0].weight);
    expect(await isPending(committed)).toBe(false);
  });

  test('with only duplicates and outcomes of transactions, returns undefined', () => {
    const { collector } = createCollector();
    collector.add(createOutcome(1, { kind: 'duplicate' }));
    collector.add(createOutcome(2, { recordKey: 'commit/0' }));
    expect(collector.commitEarlierOutcomes()).toBeUndefined();
  });
});

describe('Collector backpressure', () => {
  test.each([
    ['49,999 outputs', true, { outputs: createOutputs(49_999) }],
    ['50,000 outputs', false, { outputs: createOutputs(50_000) }],
    ['1 byte under 64 MiB of outputs', true, { outputs: createOutputs(1, 64 * MIB - 1) }],
    ['64 MiB of outputs', false, { outputs: createOutputs(2, 32 * MIB) }],
    ['64 MiB of state writes', false, { writes: [['key', { length: 64 * MIB }]] }],
    ['a state deletion', true, { writes: [['key', undefined]] }],
  ])(
    'with %s pending, hasRoom is %s, and true after completion',
    async (_load, hasRoom, fields) => {
      const { collector, batches, sealOutcome } = createCollector();
      await sealOutcome(createOutcome(1, fields));
      expect(collector.hasRoom).toBe(hasRoom);
      collector.complete(batches[0].weight);
      expect(collector.hasRoom).toBe(true);
    },
  );
});

describe('Collector flush and close', () => {
  test('with no pending outcome, flush resolves without a checkpoint', async () => {
    const { collector, batches } = createCollector();
    expect(await isPending(collector.flush())).toBe(false);
    expect(batches).toEqual([]);
  });

  test('with pending outcomes, flush seals them and resolves when they complete, in spite of later ones', async () => {
    const { collector, batches, addIds, getSealedIds, sealOutcome } = createCollector();
    await sealOutcome(createOutcome(1));
    collector.complete(batches[0].weight);
    await sealOutcome(createOutcome(2));
    addIds(3);
    const flushed = collector.flush();
    expect(await getSealedIds()).toEqual([[1], [2], [3]]);
    addIds(4);
    collector.complete(batches[1].weight);
    expect(await isPending(flushed)).toBe(true);
    collector.complete(batches[2].weight);
    expect(await isPending(flushed)).toBe(false);
  });

  test('when closed, rejects a pending flush and ends the iteration', async () => {
    const { collector, closed, readerDone, sealOutcome } = createCollector();
    await sealOutcome(createOutcome(1));
    const flushed = collector.flush();
    closed.abort('lease lost');
    expect(await getPromiseState(flushed)).toEqual({ status: 'rejected', reason: 'lease lost' });
    expect(await isPending(readerDone)).toBe(false);
  });

  test('when closed with an open outcome, clears the interval timer', () => {
    const { clock, closed, addIds } = createCollector();
    addIds(1);
    expect(clock.pendingTimerCount).toBe(1);
    closed.abort();
    expect(clock.pendingTimerCount).toBe(0);
  });
});

test('Collector, for any sequence of calls, seals each outcome once, in order, and counts the incomplete ones', async () => {
  const step = fc.record({
    action: fc.constantFrom('add', 'add', 'commitEarlier', 'rest', 'complete', 'advance'),
    outputCount: fc.nat(3),
  });
  const steps = fc.array(step, { maxLength: 30, size: 'max' });
  const property = fc.asyncProperty(fc.integer({ min: 1, max: 5 }), steps, async (limit, steps) => {
    const { collector, clock, batches, getSealedIds } = createCollector({ maxOutcomes: limit });
    const addedOutcomes: any[] = [];
    let [completedBatchCount, completedOutcomeCount] = [0, 0];
    for (const { action, outputCount } of steps) {
      const outcome = createOutcome(addedOutcomes.length, { outputs: createOutputs(outputCount) });
      if (action === 'add') {
        addedOutcomes.push(outcome);
        collector.add(outcome);
      } else if (action === 'commitEarlier') {
        void collector.commitEarlierOutcomes();
      } else if (action === 'rest') {
        collector.rest();
      } else if (action === 'advance') {
        await clock.advanceBy(INTERVAL_MS / 2);
      } else if (completedBatchCount < batches.length) {
        const { outcomes, weight } = batches[completedBatchCount++];
        completedOutcomeCount += outcomes.length;
        collector.complete(weight);
      }
      const incompleteOutcomes = addedOutcomes.slice(completedOutcomeCount);
      expect(collector.isIdle).toBe(incompleteOutcomes.length === 0);
      expect(collector.outputs).toBe(incompleteOutcomes.flatMap(({ outputs }) => outputs).length);
    }
    await clock.advanceBy(INTERVAL_MS);
    const sealedIds = await getSealedIds();
    expect(sealedIds.flat()).toEqual(addedOutcomes.map(({ id }) => id));
    expect(sealedIds).not.toContainEqual([]);
  });
  await fc.assert(property, PROPERTY_OPTIONS);
});
