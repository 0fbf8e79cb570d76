import { mayHaveDeletedMessages } from '../../libs/rmq-stream/src/input/stream-gaps.js';

test.each([
  ['offsets after the oldest message', { first: 30, last: 39 }, false, false],
  ['one offset within a subscription', { first: 19, last: 19 }, true, false],
  ['one offset before a new subscription', { first: 19, last: 19 }, false, true],
  ['two offsets within a subscription', { first: 18, last: 19 }, true, true],
])(
  'mayHaveDeletedMessages decides by its documented rule for a growing stream and %s',
  async (_, offsets, isWithinSubscription, expected) => {
    let newestOffset = 40;
    const statistics = {
      readOldestOffset: async () => 20,
      readNewestOffset: async () => newestOffset++,
      readOffsetCount: async () => 100,
    };
    const skipped = { ...offsets, isWithinSubscription };
    const { signal } = new AbortController();
    expect(await mayHaveDeletedMessages(skipped, statistics, signal)).toBe(expected);
  },
);
