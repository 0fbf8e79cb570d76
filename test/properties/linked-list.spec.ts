import fc from 'fast-check';
import { LinkedList } from '../../libs/rmq-stream/src/core/linked-list.js';

test('a list behaves as a Set', () => {
  fc.assert(
    fc.property(fc.array(fc.tuple(fc.boolean(), fc.nat(5)), { maxLength: 60 }), (steps) => {
      const items = Array.from({ length: 6 }, (_, n) => ({ n }));
      const [list, model] = [new LinkedList(), new Set()];
      for (const [adds, n] of steps) {
        expect(list.has(items[n])).toBe(model.has(n));
        if (!adds) expect(list.delete(items[n])).toBe(model.delete(n));
        else if (!model.has(n)) {
          list.add(items[n]);
          model.add(n);
        }
        expect([list.size, list.toArray().map((it) => it.n)]).toEqual([model.size, [...model]]);
      }
    }),
    { seed: 1 },
  );
});
