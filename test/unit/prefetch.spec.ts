import fc from 'fast-check';
import {
  recordInCrashLog,
  recordInStore,
} from '../../libs/rmq-stream/src/input/prefetch-record.js';
import { Prefetch } from '../../libs/rmq-stream/src/input/prefetch.js';
import { createDeferred, isPending, PROPERTY_OPTIONS, repeatCall } from './support.js';

const KIB = 1024;
const MIB = 1024 * KIB;

interface PrefetchOptions {
  fixedSize?: number;
  concurrency?: number;
  minRecords?: number;
  maxRecords?: number;
  storedSize?: number;
  hasBacklog?: boolean;
  isSingleActive?: boolean;
}

interface Workload {
  messageBytes?: number;
  recordsPerMessage?: number;
  msPerRecord?: number;
  /** The most unacknowledged messages. The default is the current size. */
  maxUnackedCount?: number;
}

function openPrefetch(options: PrefetchOptions = {}) {
  const { concurrency = 1, minRecords = 2 * concurrency } = options;
  const { hasBacklog = false, isSingleActive = false } = options;
  const prefetch = new Prefetch(options.fixedSize, concurrency, minRecords, options.maxRecords);
  const initialSize = prefetch.open(options.storedSize, hasBacklog, isSingleActive);
  return { prefetch, initialSize };
}

/** Delivers and processes `prefetch.size` messages, then applies and returns the requested size. */
function processWindow(prefetch: Prefetch, workload: Workload = {}): number {
  const { size } = prefetch;
  const { messageBytes = 100, recordsPerMessage = 1, msPerRecord = 0.01 } = workload;
  repeatCall(size, (index) => {
    const count = Math.min(index + 1, workload.maxUnackedCount ?? size);
    prefetch.delivered(messageBytes, recordsPerMessage, { count, bytes: count * messageBytes });
  });
  const recordCount = size * recordsPerMessage;
  prefetch.worked(recordCount * msPerRecord, recordCount);
  return prefetch.use(prefetch.wanted);
}

/** Returns the size after each of `windowCount` windows. */
function processWindows(prefetch: Prefetch, windowCount: number, workload?: Workload): number[] {
  return Array.from({ length: windowCount }, () => processWindow(prefetch, workload));
}

describe('Prefetch.open', () => {
  test.each<[string, number, PrefetchOptions]>([
    ['an empty queue', 2, {}],
    ['an empty queue and concurrency 10', 20, { concurrency: 10 }],
    ['a backlog', 1, { concurrency: 10, hasBacklog: true }],
    ['a backlog and a stored size', 300, { storedSize: 300, hasBacklog: true }],
    ['a fixed size and a stored size', 7, { fixedSize: 7, storedSize: 300 }],
    ['a rate limit below the minimum', 5, { concurrency: 10, maxRecords: 5 }],
    ['a minimum above the AMQP limit', 65_535, { concurrency: 65_535 }],
    ['a single active consumer', 100, { isSingleActive: true, hasBacklog: true }],
    ['a single active consumer and a fixed size', 7, { isSingleActive: true, fixedSize: 7 }],
    ['a single active consumer and a stored size', 300, { isSingleActive: true, storedSize: 300 }],
    ['a single active consumer and a rate limit', 5, { isSingleActive: true, maxRecords: 5 }],
    ['a single active consumer at concurrency 80', 160, { isSingleActive: true, concurrency: 80 }],
  ])('with %s, returns %d', (_condition, expectedSize, options) => {
    expect(openPrefetch(options).initialSize).toBe(expectedSize);
  });
});

describe('Prefetch.delivered', () => {
  test.each([
    { bytes: 100, recordCount: 1, expectedSize: 20 },
    { bytes: 2 * MIB, recordCount: 1, expectedSize: 4 },
    { bytes: 20 * MIB, recordCount: 1, expectedSize: 2 },
    { bytes: 100, recordCount: 4, expectedSize: 5 },
    { bytes: 100, recordCount: 100, expectedSize: 2 },
  ])(
    'if a backlog starts with $bytes bytes in $recordCount records, requests $expectedSize eagerly',
    ({ bytes, recordCount, expectedSize }) => {
      const { prefetch } = openPrefetch({ concurrency: 10, hasBacklog: true });
      expect(prefetch.delivered(bytes, recordCount, { count: 1, bytes })).toBe(true);
      expect(prefetch).toMatchObject({ size: 1, wanted: expectedSize, urgency: 'eager' });
    },
  );

  test.each<[string, PrefetchOptions]>([
    ['at concurrency 1', { hasBacklog: true }],
    ['with a fixed size of 1', { concurrency: 10, fixedSize: 1, hasBacklog: true }],
  ])('%s, requests no change for the first message of a backlog', (_condition, options) => {
    const { prefetch } = openPrefetch(options);
    expect(prefetch.delivered(100, 1, { count: 1, bytes: 100 })).toBe(false);
  });

  test('above 16 MiB unacknowledged, requests a size that fits 8 MiB as flooded, until it is applied', () => {
    const { prefetch } = openPrefetch({ storedSize: 1000 });
    expect(prefetch.delivered(MIB, 1, { count: 16, bytes: 16 * MIB })).toBe(false);
    expect(prefetch.delivered(MIB, 1, { count: 17, bytes: 17 * MIB })).toBe(true);
    expect(prefetch).toMatchObject({ size: 1000, wanted: 8, urgency: 'flooded' });
    prefetch.use(8);
    expect(prefetch).toMatchObject({ size: 8, wanted: 8, urgency: undefined });
  });

  test.each([
    { basis: 'last message', bytes: 2 * MIB, count: 100, expectedSize: 4 },
    { basis: 'mean message', bytes: 100, count: 20, expectedSize: 8 },
  ])(
    'with 20 MiB unacknowledged in mixed sizes, uses the $basis if that is larger',
    ({ bytes, count, expectedSize }) => {
      const { prefetch } = openPrefetch({ storedSize: 1000 });
      prefetch.delivered(bytes, 1, { count, bytes: 20 * MIB });
      expect(prefetch.wanted).toBe(expectedSize);
    },
  );

  test('above 16 MiB unacknowledged at the minimum size, does not report flooded', () => {
    const { prefetch } = openPrefetch({ storedSize: 2 });
    expect(prefetch.delivered(20 * MIB, 1, { count: 1, bytes: 20 * MIB })).toBe(false);
    expect(prefetch.urgency).toBeUndefined();
  });

  test('after the first pack, multiplies the record capacity by its record count', () => {
    const { prefetch } = openPrefetch({ fixedSize: 10 });
    prefetch.delivered(KIB, 50, { count: 1, bytes: KIB });
    expect(prefetch.records).toBe(500);
  });
});

describe('Prefetch.review', () => {
  test('with a fast handler, grows at most 16 times in each step, up to 2,000', () => {
    const { prefetch } = openPrefetch({ hasBacklog: true });
    expect(processWindows(prefetch, 4)).toEqual([16, 256, 2000, 2000]);
  });

  test.each<[string, number, PrefetchOptions, Workload]>([
    ['20 ms per record', 100, {}, { msPerRecord: 20 }],
    ['20 ms per record at concurrency 4', 400, { concurrency: 4 }, { msPerRecord: 20 }],
    ['a minute per record at concurrency 4', 8, { concurrency: 4 }, { msPerRecord: 60_000 }],
    ['no measurable work time', 2000, {}, { msPerRecord: 0 }],
    ['messages of 64 KiB', 128, {}, { messageBytes: 64 * KIB }],
    ['messages of 20 MiB', 2, {}, { messageBytes: 20 * MIB }],
    ['packs of 100 records', 160, {}, { recordsPerMessage: 100 }],
    ['a rate limit of 50 records', 50, { maxRecords: 50 }, {}],
  ])('with %s, converges to %d', (_condition, expectedSize, options, workload) => {
    const { prefetch } = openPrefetch({ ...options, hasBacklog: true });
    expect(processWindows(prefetch, 6, workload).slice(-2)).toEqual([expectedSize, expectedSize]);
  });

  test.each([
    { targetSize: 450, expectedSize: 450 },
    { targetSize: 449, expectedSize: 300 },
    { targetSize: 101, expectedSize: 300 },
    { targetSize: 100, expectedSize: 100 },
  ])(
    'at size 300 with a target of $targetSize, requests $expectedSize',
    ({ targetSize, expectedSize }) => {
      const { prefetch } = openPrefetch({ storedSize: 300 });
      const msPerRecord = 2000 / (targetSize + 0.5);
      expect(processWindow(prefetch, { msPerRecord })).toBe(expectedSize);
    },
  );

  test.each([
    { maxUnackedCount: 49, expectedSize: 100 },
    { maxUnackedCount: 50, expectedSize: 1600 },
  ])(
    'at size 100 with at most $maxUnackedCount unacknowledged, requests $expectedSize',
    ({ maxUnackedCount, expectedSize }) => {
      const { prefetch } = openPrefetch({ storedSize: 100 });
      expect(processWindow(prefetch, { maxUnackedCount })).toBe(expectedSize);
    },
  );

  test('if the window was full only before the last delivery, still grows', () => {
    const { prefetch } = openPrefetch({ storedSize: 100 });
    prefetch.delivered(100, 1, { count: 100, bytes: 10_000 });
    expect(processWindow(prefetch, { maxUnackedCount: 1 })).toBe(1600);
  });

  test('when the handler becomes slow, ignores the samples of earlier reviews', () => {
    const { prefetch } = openPrefetch({ storedSize: 2000 });
    processWindows(prefetch, 2);
    expect(processWindow(prefetch, { msPerRecord: 20 })).toBe(100);
  });

  test('before a full window is processed, changes the size only on an explicit review', () => {
    const { prefetch } = openPrefetch({ storedSize: 100 });
    prefetch.worked(99_000, 99);
    expect(prefetch.wanted).toBe(100);
    prefetch.review();
    expect(prefetch.wanted).toBe(2);
  });

  test('with no processed record, keeps the size', () => {
    const { prefetch } = openPrefetch({ storedSize: 100 });
    prefetch.review();
    expect(prefetch.wanted).toBe(100);
  });

  test('while a requested size is not applied, keeps that request', () => {
    const { prefetch } = openPrefetch({ storedSize: 100 });
    prefetch.delivered(MIB, 1, { count: 17, bytes: 17 * MIB });
    prefetch.worked(100_000, 100);
    expect(prefetch.wanted).toBe(8);
  });
});

describe('Prefetch under any sequence of workloads', () => {
  const workloads = fc.array(
    fc.record({
      messageBytes: fc.constantFrom(0, 100, 64 * KIB, MIB, 20 * MIB),
      recordsPerMessage: fc.constantFrom(1, 1, 7, 1000),
      msPerRecord: fc.constantFrom(0, 0.5, 20, 60_000),
    }),
    { minLength: 1, maxLength: 8 },
  );
  const concurrencies = fc.integer({ min: 1, max: 100 });

  test('with an adaptive size, stays an integer in 2..2,000 and within 16 MiB unless it is 2', () => {
    const property = fc.property(concurrencies, workloads, (concurrency, workloads) => {
      const { prefetch } = openPrefetch({ concurrency, hasBacklog: true });
      for (const workload of workloads) {
        const size = processWindow(prefetch, workload);
        const byteLimitSize = Math.max(2, (16 * MIB) / workload.messageBytes);
        expect(Number.isInteger(size)).toBe(true);
        expect(size).toBeGreaterThanOrEqual(2);
        expect(size).toBeLessThanOrEqual(Math.min(2000, byteLimitSize));
      }
    });
    fc.assert(property, PROPERTY_OPTIONS);
  });

  test.each<[string, PrefetchOptions]>([
    ['a fixed size', { fixedSize: 30 }],
    ['a single active consumer', { isSingleActive: true }],
  ])('with %s, never changes', (_condition, options) => {
    const property = fc.property(concurrencies, workloads, (concurrency, workloads) => {
      const { prefetch, initialSize } = openPrefetch({ ...options, concurrency });
      const sizes = workloads.map((workload) => processWindow(prefetch, workload));
      expect(sizes).toEqual(workloads.map(() => initialSize));
    });
    fc.assert(property, PROPERTY_OPTIONS);
  });
});

/** A fake of the `Journal` and `CrashLog` methods that the records call. Writes wait for `persisted`. */
function createStorage(persisted: Promise<void> = Promise.resolve()): any {
  const values = new Map<string, unknown>();
  const putValues = async (entries: Record<string, unknown>) => {
    await persisted;
    Object.entries(entries).forEach(([key, value]) => values.set(key, value));
  };
  return {
    get: async (key) => values.get(key),
    put: putValues,
    forget: (key) => values.delete(key),
    prefetchOf: (key) => values.get(key),
    setPrefetch: (key, size) => putValues({ [key]: size }),
  };
}

describe.each([
  ['recordInStore', recordInStore],
  ['recordInCrashLog', recordInCrashLog],
])('%s', (_name, createRecord) => {
  test.each([
    { capacity: 300, expectedSize: 300 },
    { capacity: 70_000, expectedSize: 65_535 },
    { capacity: undefined, expectedSize: undefined },
  ])(
    'after a write of $capacity, the next consumer of that queue reads $expectedSize',
    async ({ capacity, expectedSize }) => {
      const storage = createStorage();
      await createRecord(storage, 'orders').write(10);
      await createRecord(storage, 'orders').write(capacity);
      await createRecord(storage, 'invoices').write(20);
      expect(await createRecord(storage, 'orders').read()).toBe(expectedSize);
    },
  );

  test('until the size is persisted, write is pending', async () => {
    const { promise, resolve } = createDeferred();
    const written = createRecord(createStorage(promise), 'orders').write(300);
    expect(await isPending(written)).toBe(true);
    resolve();
    expect(await isPending(written)).toBe(false);
  });
});
