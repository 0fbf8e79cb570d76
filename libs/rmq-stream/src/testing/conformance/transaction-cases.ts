// Each case does nothing for a store that lacks the feature.
import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import {
  type CheckpointStore,
  type Lease,
  type StoreTransaction,
  TOPIC_PREFIX,
  type TransactionCommit,
} from '../../core/store.js';
import { assertSameContent, type Cases, createCommit } from './fixture.js';

const OPTIONS = { timeout: 30_000 };

function createTransactionCommit(
  recordKey: string,
  ids: Record<string, string> = {},
): TransactionCommit {
  return { ...createCommit({ [recordKey]: 'record' }, ids), recordKey };
}

/** Opens a transaction, and adds `payloads` to the outbox in it, if the store has one. */
async function beginWithRows(
  store: CheckpointStore,
  lease: Lease,
  topic: string,
  payloads: string[] = [],
): Promise<StoreTransaction> {
  const transaction = await lease.begin!(OPTIONS);
  const failure = await transaction.run(async (client) => {
    for (const payload of payloads) {
      await store.outbox?.add(client, topic, Buffer.from(payload));
    }
  });
  assert.equal(failure, undefined);
  return transaction;
}

async function readPayloads(store: CheckpointStore, topic: string): Promise<Buffer[]> {
  return ((await store.outbox?.read(topic)) ?? []).map(({ payload }) => payload);
}

export const TRANSACTION_CASES: Cases = {
  async 'commits one transaction while another is open'({ acquire, store, queue }) {
    if (!store.transactional) return;
    const lease = await acquire();
    const first = await beginWithRows(store, lease, queue);
    const second = await beginWithRows(store, lease, queue);
    assert.equal(await second.commit(createTransactionCommit('b', { y: '2' })), undefined);
    assert.equal(await lease.commit(createCommit({ c: '3' })), undefined);
    assertSameContent(await lease.read(['a', 'b']), [undefined, 'record']);
    assert.equal(await first.commit(createTransactionCommit('a', { x: '1' })), undefined);
    assertSameContent(await lease.readIds(['x', 'y']), ['1', '2']);
  },
  async 'reports the error of a handler, and rolls its writes back'({ acquire, store, queue }) {
    if (!store.transactional) return;
    const transaction = await (await acquire()).begin!(OPTIONS);
    const error = new Error('refused');
    const failure = await transaction.run(async (client) => {
      await store.outbox?.add(client, queue, Buffer.from('lost'));
      throw error;
    });
    await transaction.rollBack();
    assertSameContent([failure?.cause, failure?.error === error], ['handler', true]);
    assertSameContent(await readPayloads(store, queue), []);
  },
  async 'rejects a whole transaction whose ID is recorded, if it is shared'({
    acquire,
    store,
    queue,
  }) {
    if (!store.transactional || !store.sharing) return;
    const lease = await acquire();
    const transaction = await beginWithRows(store, lease, queue, ['lost']);
    await (await acquire(queue, 1)).commit(createCommit({}, { x: 'other' }));
    const rejection = await transaction.commit(createTransactionCommit('a', { x: 'own' }));
    assertSameContent(rejection?.kind === 'ids' ? [...rejection.keys] : [], ['x']);
    assertSameContent(
      [await lease.read(['a']), await readPayloads(store, queue)],
      [[undefined], []],
    );
  },
  async 'commits no transaction after its lane has a new owner'({ acquire, store, queue }) {
    if (!store.transactional) return;
    const lease = await acquire();
    const transaction = await beginWithRows(store, lease, queue, ['lost']);
    await lease.release(false);
    const successor = await acquire();
    await assert.rejects(transaction.commit(createTransactionCommit('a')), {
      code: 'STORE_FENCED',
    });
    await transaction.rollBack();
    assertSameContent(
      [await successor.read(['a']), await readPayloads(store, queue)],
      [[undefined], []],
    );
  },
  async 'reads the outbox in order, and deletes rows with a commit'({ acquire, store }) {
    if (!store.outbox) return;
    const topic = TOPIC_PREFIX + JSON.stringify(['default', randomUUID()]);
    const lease = await acquire();
    const transaction = await beginWithRows(store, lease, topic, ['1', '2', '3']);
    assertSameContent(await readPayloads(store, topic), []);
    await transaction.commit(createTransactionCommit('a'));
    const ids = (await store.outbox.read(topic)).map(({ id }) => id);
    await lease.commit({ ...createCommit({}), outboxRows: { topic, ids: ids.slice(0, 1) } });
    const listed = (await store.outbox.listTopics()).find((entry) => entry.topic === topic);
    assertSameContent(
      [await readPayloads(store, topic), await store.outbox.count(topic), listed?.oldestRow?.id],
      [['2', '3'], 2, ids[1]],
    );
    await lease.commit({ ...createCommit({}), outboxRows: { topic, ids: ids.slice(1) } });
    assert.equal(await store.outbox.count(topic), 0);
  },
  async 'reads an outbox row that commits after later ones'({ acquire, store, queue: topic }) {
    if (!store.outbox) return;
    const lease = await acquire();
    const slow = await beginWithRows(store, lease, topic, ['slow']);
    const commitAndTake = async (transaction: StoreTransaction): Promise<Buffer[]> => {
      await transaction.commit(createTransactionCommit(randomUUID()));
      const rows = await store.outbox!.read(topic);
      await lease.commit({
        ...createCommit({}),
        outboxRows: { topic, ids: rows.map(({ id }) => id) },
      });
      return rows.map(({ payload }) => payload);
    };
    for (const payload of ['1', '2', '3']) {
      assertSameContent(await commitAndTake(await beginWithRows(store, lease, topic, [payload])), [
        payload,
      ]);
    }
    await slow.commit(createTransactionCommit('slow'));
    assertSameContent(await commitAndTake(await beginWithRows(store, lease, topic, ['4'])), [
      'slow',
      '4',
    ]);
  },
};
