// A staged sink decides its entries as their writes return, so one that returned late would take a decision back.
import fc from 'fast-check';
import { Journal } from '../../libs/rmq-stream/src/checkpoint/journal.js';
import { turns } from '../support/harness.js';

const settings = { seed: Number(process.env.PROPERTY_SEED ?? 1), numRuns: 300 };
const script = fc.array(fc.constantFrom('put', 'commit', 'rejected commit', 'answer'), {
  maxLength: 20,
  size: 'max',
});

test('writes return in their order, even if they shared a commit that was rejected', () =>
  fc.assert(
    fc.asyncProperty(script, async (steps) => {
      const answers = [];
      const lease = {
        clock: 0,
        read: async () => [],
        commit: ({ ids }) =>
          new Promise((resolve) =>
            answers.push(() => resolve(ids.length > 0 ? { kind: 'ids', keys: [] } : undefined)),
          ),
      };
      const journal = await Journal.open(lease, undefined, new AbortController());
      const [given, returned] = [[], []];
      for (const [index, step] of steps.entries()) {
        const ids = step === 'rejected commit' ? [{ key: 'known' }] : [];
        if (step === 'answer') answers.shift()?.();
        else if (step !== 'put') void journal.commit({ ids, writes: new Map() });
        else {
          given.push(index);
          void journal.put({ index }).then(() => returned.push(index));
        }
        await turns(1);
      }
      for (; answers.length > 0; await turns(1)) answers.shift()();
      expect(returned).toEqual(given);
    }),
    settings,
  ));
