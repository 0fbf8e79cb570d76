import { createHash } from 'node:crypto';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { ClassicLevel } from 'classic-level';
import fc from 'fast-check';
import { EmbeddedStore } from 'nestjs-rmq-stream';
import { IdFilters, MOST_FILTERS } from '../../libs/rmq-stream/src/stores/id-filters.js';

const directory = mkdtempSync(join(tmpdir(), 'rmq-stream-ids-'));
afterAll(() => rmSync(directory, { recursive: true }));

const range = (from, count) => Array.from({ length: count }, (_, index) => `=${from + index}`);
const FULL = 2 ** 20;

describe('the ID filters', () => {
  test('hold every ID that was added', () => {
    const filters = new IdFilters();
    fc.assert(
      fc.property(fc.array(fc.string({ unit: 'binary' })), (keys) => {
        filters.add('e1', keys);
        return keys.every((key) => filters.mayHold(key));
      }),
      { seed: 1 },
    );
  });

  test('keep their stored form, and rule out nearly all new IDs when full', () => {
    const filters = new IdFilters();
    const bits = filters.add('e1', range(0, FULL));
    expect(createHash('sha256').update(bits).digest('hex').slice(0, 16)).toBe('d6d85c5fbb363a98');
    expect(range(FULL, 100_000).filter((key) => filters.mayHold(key)).length).toBeLessThan(100);
  });

  test('rule nothing out while one of them is not in memory', () => {
    const filters = new IdFilters();
    const empty = Buffer.alloc(2 ** 21);
    for (let n = 0; n <= MOST_FILTERS; n++) filters.keep(`e${1000 + n}`, empty);
    filters.expire('e0999');
    expect(filters.mayHold('=new')).toBe(true);
    filters.expire('e1000');
    expect(filters.mayHold('=new')).toBe(false);
  });
});

test('an embedded store finds its IDs across a full filter, restarts and pruning', async () => {
  const acquire = () => new EmbeddedStore({ directory }).acquire('queue', 0);
  let lease = await acquire();
  const commit = (keys, clock) =>
    lease.commit({
      token: crypto.randomUUID(),
      clock,
      ids: keys.map((key) => ({ key, value: `at ${clock}` })),
      writes: new Map(),
    });
  async function expectFound(values) {
    for (let restarts = 0; restarts < 2; restarts++) {
      expect(await lease.readIds(['=0', '=1', '=full', '=after', '=never'])).toEqual(values);
      await lease.release(true);
      lease = await acquire();
    }
  }

  await commit(range(0, FULL - 1), 1);
  // These share a clock, one on each side of the filter's end.
  await commit(['=full'], 2);
  await commit(['=after'], 2);
  await expectFound(['at 1', 'at 1', 'at 2', 'at 2', undefined]);
  await commit(['=1'], 3);
  while (await lease.prune(2));
  await expectFound([undefined, 'at 3', 'at 2', 'at 2', undefined]);
  while (await lease.prune(3));
  await expectFound([undefined, 'at 3', undefined, undefined, undefined]);
  await lease.release(true);

  const db = new ClassicLevel(join(directory, 'queue'));
  const kinds = (await db.keys().all()).map((key) => key[0]).join('');
  await db.close();
  expect(kinds).toBe('!!!ei');
});
