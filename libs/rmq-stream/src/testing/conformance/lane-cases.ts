import assert from 'node:assert/strict';
import { setTimeout } from 'node:timers/promises';
import { assertSameContent, type Cases, createCommit } from './fixture.js';

const ODD_KEYS = ['nul\0byte', `'"; DROP TABLE --`, '\\x00', '{,}', 'ü😀\uffff', 'k'.repeat(1500)];

export const LANE_CASES: Cases = {
  async 'keeps what was committed for the next owner'({ acquire, store, queue }) {
    const first = await acquire();
    await first.commit(createCommit({ a: '1', b: '2', empty: '' }, { x: 'seen' }, 50));
    await first.commit(createCommit({ a: '3', b: undefined }, {}, 40));
    await first.release(true);
    const second = await acquire();
    assertSameContent(await second.read(['a', 'b', 'c', 'empty']), ['3', undefined, undefined, '']);
    assertSameContent(await second.readIds(['x', 'y']), ['seen', undefined]);
    assertSameContent(
      [await store.peek(queue, 'a'), second.clock, await store.lanes(queue)],
      ['3', 50, [0]],
    );
  },
  async 'gives a lane to one owner at a time'({ acquire, store, queue }) {
    const lease = await acquire();
    assert.equal(await store.acquire(queue, 0), undefined);
    await lease.release(true);
    await assert.rejects(lease.commit(createCommit({ a: '1' })));
    assertSameContent(await (await acquire()).read(['a']), [undefined]);
  },
  async 'keeps queues apart, and IDs apart from other keys'({ acquire, queue }) {
    const [one, other] = [await acquire(), await acquire(`${queue.toUpperCase()}/..`)];
    await one.commit(createCommit({ key: 'data' }, { id: 'seen' }));
    assertSameContent(
      [
        await other.read(['key']),
        await other.readIds(['id']),
        await one.read(['id']),
        await one.readIds(['key']),
      ],
      [[undefined], [undefined], [undefined], [undefined]],
    );
  },
  async 'takes any key'({ acquire }) {
    const lease = await acquire();
    const numbered = Object.fromEntries(ODD_KEYS.map((key, index) => [key, `"${index}",\\`]));
    await lease.commit(createCommit(numbered, numbered));
    assertSameContent(await lease.read(ODD_KEYS), Object.values(numbered));
    assertSameContent(await lease.readIds([...ODD_KEYS, 'nul']), [
      ...Object.values(numbered),
      undefined,
    ]);
  },
  async 'scans in byte order, within exclusive bounds'({ acquire }) {
    const lease = await acquire();
    await lease.commit(
      createCommit(
        { 'p/b': '2', 'p/B': '1', 'p/ü': '3', 'p/': 'no', p0: 'no' },
        { b: '2', a: '1', c: '3' },
      ),
    );
    assertSameContent(await lease.scan('p/', 'p0', 9), [
      ['p/B', '1'],
      ['p/b', '2'],
      ['p/ü', '3'],
    ]);
    assertSameContent(await lease.scan('p/B', 'p0', 1), [['p/b', '2']]);
    assertSameContent(await lease.scanIds('a', 1), [['b', '2']]);
  },
  async 'accepts a commit that is tried again'({ acquire }) {
    const lease = await acquire();
    const commit = createCommit({ a: '1' }, { x: 'seen' });
    assertSameContent(
      [await lease.commit(commit), await lease.commit(commit), await lease.readIds(['x'])],
      [undefined, undefined, ['seen']],
    );
  },
  async 'prunes old IDs only, and not one that was written again'({ acquire }) {
    const lease = await acquire();
    await lease.commit(createCommit({ kept: '1' }, { old: 'a', renewed: 'a' }, 10));
    await lease.commit(createCommit({}, { edge: 'a' }, 20));
    await lease.commit(createCommit({}, { renewed: 'b' }, 30, 'a'));
    while (await lease.prune(20));
    assertSameContent(
      [await lease.readIds(['old', 'edge', 'renewed']), await lease.read(['kept'])],
      [[undefined, 'a', 'b'], ['1']],
    );
  },
  async 'erases a queue, but not while it is owned'({ acquire, store, queue }) {
    const lease = await acquire();
    await lease.commit(createCommit({ a: '1' }, { x: 'seen' }, 5));
    await assert.rejects(store.erase(queue));
    await lease.release(true);
    await store.erase(queue);
    const next = await acquire();
    assertSameContent(
      [await next.read(['a']), await next.readIds(['x']), next.clock],
      [[undefined], [undefined], 0],
    );
  },
  async 'lets one of two lanes record an ID, if it is shared'({ acquire, store, queue }) {
    if (!store.sharing) return;
    const [one, two] = [await acquire(), await acquire(queue, 1)];
    const outcomes = await Promise.all(
      [one, two].map((lease) => lease.commit(createCommit({ mine: '1' }, { x: 'seen' }))),
    );
    assert.deepEqual(outcomes.filter(Boolean), [{ kind: 'ids', keys: ['x'] }]);
    assertSameContent(
      [...(await one.read(['mine'])), ...(await two.read(['mine']))],
      outcomes.map((lost) => (lost ? undefined : '1')),
    );
    await two.release(false);
    assertSameContent(await store.sharing.orphanedLanes(queue), [1]);
  },
  async 'grants permits up to their limit for each name, if it has them'({ store, queue }) {
    if (!store.sharing?.permit) return;
    const permit = store.sharing.permit.bind(store.sharing);
    const results = await Promise.all([1, 2, 3].map(() => permit(queue, 5, 2, 60_000)));
    assertSameContent(results.map(({ granted }) => granted).sort(), [1, 2, 2]);
    const { granted, waitMs } = await permit(queue, 5, 1, 60_000);
    assert.ok(
      granted === 0 && waitMs > 0 && waitMs <= 60_000,
      `granted ${granted}, waitMs ${waitMs}`,
    );
    assert.equal((await permit(`${queue} other`, 5, 9, 60_000)).granted, 5);
  },
  async 'grants a permit again once it has expired, if it has them'({ store, queue }) {
    if (!store.sharing?.permit) return;
    assert.equal((await store.sharing.permit(queue, 1, 1, 20)).granted, 1);
    await setTimeout(50);
    assert.equal((await store.sharing.permit(queue, 1, 1, 20)).granted, 1);
  },
};
