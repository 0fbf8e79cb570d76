import assert from 'node:assert/strict';
import fc from 'fast-check';
import {
  type Claim,
  Dedup,
  type IdChange,
  idKey,
  isOutdated,
} from '../../libs/rmq-stream/src/state/dedup.js';
import { FORGOTTEN } from '../../libs/rmq-stream/src/state/id-record.js';
import { NO_OWN_ID } from '../../libs/rmq-stream/src/state/identity.js';
import { readMark, writeMark } from '../../libs/rmq-stream/src/state/pack-marks.js';
import { isPending, PROPERTY_OPTIONS } from './support.js';

interface Message {
  id?: string;
  /** One character, from which the content digest is derived. */
  content?: string;
  identity?: string;
  /** The default, `Infinity`, is a first delivery. A redelivery has 0, or the count of its replay. */
  knownDeadLetterCount?: number;
  /** Set for a delayed retry. */
  delayRound?: number;
}

const REDELIVERY = { knownDeadLetterCount: 0 };
const [IDENTITY_X, IDENTITY_Y] = ['x'.repeat(11), 'y'.repeat(11)];
const PACK: any = { id: 'pack', size: 6 };

const markHandled = (claim: Claim) => claim.handled();
const markDead = (claim: Claim) => claim.died(claim.deaths + 1);
const markDelayed = (claim: Claim) => claim.waits(1);

/** Takes and frees `claim`, as the executor does around a handler call, and returns its change. */
function runClaim(claim: Claim, createChange: (claim: Claim) => IdChange = markHandled): IdChange {
  expect(claim.take()).toBe(true);
  const change = createChange(claim);
  claim.free(change);
  return change;
}

function classifyClaim(claim: Claim) {
  if (claim.isRepeat) {
    return 'duplicate';
  }
  return claim.conflicts ? 'conflict' : 'new';
}

/** A second call with the same `store` simulates a restart. */
function createDedup(store = new Map<string, string>()) {
  /** The keys of each store read. */
  const reads: string[][] = [];
  const dedup = new Dedup(async (keys) => {
    reads.push(keys);
    return keys.map((key) => store.get(key));
  });
  const loadClaims = async (...messages: Message[]) => {
    const claims = messages.map((message) => {
      const { id = 'order', content = 'A', identity, knownDeadLetterCount = Infinity } = message;
      const contentDigest = `${content}${id}`.padEnd(22, '_');
      const claim = dedup.claim(idKey(id), { contentDigest, identity }, knownDeadLetterCount);
      claim.round = message.delayRound ?? -1;
      return claim;
    });
    await dedup.load();
    return claims;
  };
  const loadPackClaims = async (indexes: number[], pack = PACK, keyPrefix = '') => {
    const claims = indexes.map((index) => dedup.packs.claim(keyPrefix, pack, index));
    await dedup.load();
    return claims;
  };
  /** Checks the contract of `Commit.ids`: one write for each key, with the stored value as `previous`. */
  const commitChanges = (...changes: (IdChange | undefined)[]) => {
    const { ids, committed } = dedup.prepare(changes.map((idChange) => ({ idChange })));
    // The property tests call this thousands of times, and `assert` is much faster than `expect`.
    assert.equal(new Set(ids.map(({ key }) => key)).size, ids.length);
    for (const { key, value, previous } of ids) {
      assert.equal(previous, store.get(key));
      store.set(key, value);
    }
    committed();
    return ids;
  };
  const processMessage = async (message: Message, createChange = markHandled) => {
    const [claim] = await loadClaims(message);
    commitChanges(runClaim(claim, createChange));
    dedup.release(claim);
    return claim;
  };
  const classifyMessage = async (message: Message) => {
    const [claim] = await loadClaims(message);
    const classification = classifyClaim(claim);
    dedup.release(claim);
    return classification;
  };
  return {
    ...{ dedup, store, reads },
    ...{ loadClaims, loadPackClaims, commitChanges, processMessage, classifyMessage },
  };
}

describe('idKey', () => {
  test('for an ID of 64 characters, contains the ID itself', () => {
    expect(idKey('a'.repeat(64))).toBe(`=${'a'.repeat(64)}`);
  });

  test.each([
    ['more than 64 characters', `${'a'.repeat(64)}1`, `${'a'.repeat(64)}2`],
    ['a lone surrogate', '\ud800', '\ud801'],
  ])('for IDs with %s, returns distinct hashes', (_condition, firstId, secondId) => {
    expect(idKey(firstId)).toMatch(/^#[\w-]{32}$/);
    expect(idKey(firstId)).not.toBe(idKey(secondId));
  });
});

describe('Dedup with committed outcomes', () => {
  const CHANGES = { handled: markHandled, 'dead-lettered': markDead, delayed: markDelayed };

  test.each<[keyof typeof CHANGES, string, string, Message]>([
    ['handled', 'the same message', 'duplicate', {}],
    ['handled', 'another ID', 'new', { id: 'other' }],
    ['handled', 'other content', 'conflict', { content: 'B' }],
    ['dead-lettered', 'a new delivery', 'new', {}],
    ['dead-lettered', 'other content', 'new', { content: 'B', ...REDELIVERY }],
    ['dead-lettered', 'a redelivery', 'duplicate', REDELIVERY],
    ['dead-lettered', 'a redelivered replay', 'new', { knownDeadLetterCount: 1 }],
    ['delayed', "a producer's copy", 'duplicate', {}],
    ['delayed', 'its delayed retry', 'new', { delayRound: 1 }],
    ['delayed', 'an earlier delayed retry', 'duplicate', { delayRound: 0 }],
    ['delayed', 'other content', 'conflict', { content: 'B' }],
  ])('after a message is %s, classifies %s as %s', async (status, _name, expected, message) => {
    const { store, processMessage } = createDedup();
    await processMessage({}, CHANGES[status]);
    expect(await createDedup(store).classifyMessage(message)).toBe(expected);
  });

  test.each([
    ['the same message ID', 'duplicate', IDENTITY_X, IDENTITY_X],
    ['another message ID', 'conflict', IDENTITY_X, IDENTITY_Y],
    ['a missing message ID', 'conflict', IDENTITY_X, NO_OWN_ID],
    ['an added message ID', 'conflict', NO_OWN_ID, IDENTITY_X],
    ['dedup.id stated', 'duplicate', IDENTITY_X, undefined],
  ])(
    'for handled content with %s, returns %s',
    async (_condition, expected, handledIdentity, identity) => {
      const { processMessage, classifyMessage } = createDedup();
      await processMessage({ identity: handledIdentity });
      expect(await classifyMessage({ identity })).toBe(expected);
    },
  );

  test.each<[string, Message]>([
    ['other content', { content: 'B', identity: IDENTITY_X }],
    ['another message ID', { identity: IDENTITY_Y }],
    ['no message ID', { identity: NO_OWN_ID }],
  ])(
    'after a conflict with %s is handled too, classifies both messages as duplicates',
    async (_condition, conflictingMessage) => {
      const { processMessage, classifyMessage } = createDedup();
      await processMessage({ identity: IDENTITY_X });
      await processMessage(conflictingMessage);
      expect(await classifyMessage({ identity: IDENTITY_X })).toBe('duplicate');
      expect(await classifyMessage(conflictingMessage)).toBe('duplicate');
    },
  );

  test("once a dead letter's delivery is acknowledged, runs a redelivery until the next dead letter", async () => {
    const { store, processMessage, classifyMessage } = createDedup();
    const claim = await processMessage({}, markDead);
    store.set(claim.acknowledgementKey(1), '1');
    expect(await classifyMessage(REDELIVERY)).toBe('new');
    expect(await classifyMessage({ ...REDELIVERY, delayRound: 1 })).toBe('duplicate');
    await processMessage(REDELIVERY, markDead);
    expect(await classifyMessage(REDELIVERY)).toBe('duplicate');
  });

  test('after two contents of one ID are dead-lettered, drops the redelivery of each', async () => {
    const { processMessage, classifyMessage } = createDedup();
    await processMessage({ content: 'A' }, markDead);
    await processMessage({ content: 'B' }, markDead);
    expect(await classifyMessage({ content: 'A', ...REDELIVERY })).toBe('duplicate');
    expect(await classifyMessage({ content: 'B', ...REDELIVERY })).toBe('duplicate');
  });

  test('when other content is committed, rewrites the record of the ID to renew its retention', async () => {
    const { store, loadClaims, commitChanges, processMessage } = createDedup();
    await processMessage({});
    const [key, value] = [idKey('order'), store.get(idKey('order'))];
    const [claim] = await loadClaims({ content: 'B' });
    expect(commitChanges(runClaim(claim))).toContainEqual({ key, value, previous: value });
  });

  test('after an ID is forgotten, classifies each of its messages as new, and stores it again', async () => {
    const { store, processMessage, classifyMessage } = createDedup();
    await processMessage({ identity: IDENTITY_X });
    await processMessage({ identity: IDENTITY_Y });
    store.set(idKey('order'), FORGOTTEN);
    expect(await classifyMessage({ identity: IDENTITY_X })).toBe('new');
    expect(await classifyMessage({ identity: IDENTITY_Y })).toBe('new');
    await processMessage({ identity: IDENTITY_X });
    expect(await classifyMessage({ identity: IDENTITY_X })).toBe('duplicate');
  });
});

describe('Dedup with work in flight', () => {
  test.each([
    ['is handled', 'duplicate', markHandled],
    ['is dead-lettered', 'duplicate', markDead],
    ['returns to its queue', 'new', () => undefined],
  ])(
    'blocks a copy of a running message, and if that %s, classifies the copy as %s',
    async (_condition, expected, createChange) => {
      const [running, copy] = await createDedup().loadClaims({}, {});
      expect([running.take(), copy.take()]).toEqual([true, false]);
      const freed = copy.whenFree();
      expect(await isPending(freed)).toBe(true);
      running.free(createChange(running));
      expect(await isPending(freed)).toBe(false);
      expect(copy.take()).toBe(true);
      expect(classifyClaim(copy)).toBe(expected);
    },
  );

  test('for one batch of claims, reads the store once, with each ID once', async () => {
    const { reads, loadClaims } = createDedup();
    await loadClaims({ id: 'a' }, { id: 'b' }, { id: 'a' });
    expect(reads).toEqual([[idKey('a'), idKey('b')]]);
  });

  test('after the last claim of an ID is released, reads the store again', async () => {
    const { dedup, store, loadClaims, commitChanges, classifyMessage } = createDedup();
    const [claim, copy] = await loadClaims({}, {});
    commitChanges(runClaim(claim));
    dedup.release(claim);
    store.clear();
    expect(await classifyMessage({})).toBe('duplicate');
    dedup.release(copy);
    expect(await classifyMessage({})).toBe('new');
  });

  test('after all claims of an ID with two contents are released, reads both records again', async () => {
    const { dedup, store, reads, loadClaims, commitChanges } = createDedup();
    const claims = await loadClaims({ content: 'A' }, { content: 'B' });
    commitChanges(runClaim(claims[1]), runClaim(claims[0]));
    claims.forEach((claim) => dedup.release(claim));
    reads.length = 0;
    await loadClaims({ content: 'A' });
    expect(store.size).toBe(2);
    expect(reads.flat()).toEqual(expect.arrayContaining([...store.keys()]));
  });

  test.each([
    ['dedup.id is stated', undefined],
    ['it has no own ID', NO_OWN_ID],
    ['it has an own ID', IDENTITY_X],
  ])(
    'drops the redelivery of a dead letter after other content has taken its ID, if %s',
    async (_condition, identity) => {
      const before = createDedup();
      const [dead, other] = await before.loadClaims({ identity }, { content: 'B', identity });
      before.commitChanges(runClaim(dead, markDead), runClaim(other));
      const after = createDedup(before.store);
      expect(await after.classifyMessage({ identity, ...REDELIVERY })).toBe('duplicate');
    },
  );

  test('after other content succeeds under a dead ID, classifies its copy without a store read', async () => {
    const { dedup, reads, loadClaims, commitChanges, processMessage, classifyMessage } =
      createDedup();
    await processMessage({ content: 'A' }, markDead);
    // The unreleased claim of A keeps the record of the ID cached.
    const [, claim] = await loadClaims({ content: 'A' }, { content: 'B' });
    commitChanges(runClaim(claim));
    dedup.release(claim);
    reads.length = 0;
    expect(await classifyMessage({ content: 'B' })).toBe('duplicate');
    expect(reads).toEqual([]);
  });

  test('after evict, sees the outcome that another replica has committed', async () => {
    const { dedup, store, loadClaims, classifyMessage } = createDedup();
    await loadClaims({});
    await createDedup(store).processMessage({});
    dedup.evict(idKey('order'));
    expect(await classifyMessage({})).toBe('duplicate');
  });

  test('if an outcome is released uncommitted, runs its message again and outdates its copies', async () => {
    const { dedup, loadClaims, classifyMessage } = createDedup();
    const [rejected, copy] = await loadClaims({}, {});
    runClaim(rejected);
    expect(isOutdated(copy.handled())).toBe(false);
    dedup.release(rejected);
    expect(isOutdated(copy.handled())).toBe(true);
    expect(await classifyMessage({})).toBe('new');
  });

  test('isOutdated, given rejected keys, is true only for a change that uses one', async () => {
    const claims = await createDedup().loadClaims({ id: 'a' }, { id: 'b' });
    const changes = [...claims.map((claim) => runClaim(claim)), undefined];
    const rejectedKeys = new Set([idKey('a')]);
    expect(changes.map((change) => isOutdated(change, rejectedKeys))).toEqual([true, false, false]);
  });
});

describe('PackMarks', () => {
  test.each([
    ['0', [0, 0, 0]],
    ['3', [2, 2, 2]],
    ['2', [2, 2, 0]],
    ['0.2.1', [0, 0, 2]],
    ['1.2.3', [2, 0, 0, 2, 2, 2, 0]],
  ])('writeMark and readMark convert between %j and the states %j', (mark, states) => {
    expect(writeMark(Uint8Array.from(states))).toBe(mark);
    expect([...readMark(mark, states.length)]).toEqual(states);
  });

  test('for several records of a pack, reads one key and writes only the committed records', async () => {
    const { reads, loadPackClaims, commitChanges } = createDedup();
    const claims = await loadPackClaims([0, 1, 2, 3], PACK, 'prefix/');
    const changes = claims.map((claim) => runClaim(claim));
    expect(reads).toEqual([['prefix/*pack']]);
    expect(commitChanges(changes[0], changes[3])).toEqual([
      { key: 'prefix/*pack', value: '1.2.1', previous: undefined },
    ]);
  });

  test.each([
    ['is handled', 'duplicate', markHandled],
    ['is dead-lettered', 'duplicate', markDead],
    ['is delayed', 'duplicate', markDelayed],
    ['returns to its queue', 'new', () => undefined],
  ])(
    'blocks only the copy of a running record, and if that %s, classifies the copy as %s',
    async (_condition, expected, createChange) => {
      const [running, copy, next] = await createDedup().loadPackClaims([0, 0, 1]);
      expect([running.take(), copy.take(), next.take()]).toEqual([true, false, true]);
      const freed = copy.whenFree();
      expect(await isPending(freed)).toBe(true);
      running.free(createChange(running));
      expect(await isPending(freed)).toBe(false);
      expect(await isPending(copy.whenFree())).toBe(false);
      expect(classifyClaim(copy)).toBe(expected);
    },
  );

  test('absorb accepts only the next record of the same pack, and takes over its cache reference', async () => {
    const { dedup, store, loadPackClaims, commitChanges } = createDedup();
    const [first, second, fourth] = await loadPackClaims([0, 1, 3]);
    const [otherPackClaim] = await loadPackClaims([1], { id: 'other', size: 6 });
    const results = [otherPackClaim, fourth, second].map((claim) => first.absorb(claim));
    expect(results).toEqual([false, false, true]);
    expect(commitChanges(first)).toMatchObject([{ value: '2' }]);
    dedup.release(first);
    dedup.release(fourth);
    store.set('*pack', '6');
    expect((await loadPackClaims([5])).map(classifyClaim)).toEqual(['duplicate']);
  });

  test('after the last claim of a pack is released, reads its mark again', async () => {
    const { dedup, store, loadPackClaims } = createDedup();
    const [claim] = await loadPackClaims([0]);
    dedup.release(claim);
    store.set('*pack', '2');
    expect((await loadPackClaims([1])).map(classifyClaim)).toEqual(['duplicate']);
  });

  test('after evict, outdates earlier claims, and later claims read the store again', async () => {
    const { dedup, store, loadPackClaims } = createDedup();
    const [earlier] = await loadPackClaims([0]);
    store.set('*pack', '2');
    dedup.evict('*pack');
    const [later] = await loadPackClaims([1]);
    expect([isOutdated(earlier), isOutdated(later)]).toEqual([true, false]);
    expect(classifyClaim(later)).toBe('duplicate');
  });
});

describe('Dedup for any order of loads, runs, commits and restarts', () => {
  /** Compares each classification with a model: the set of inputs that were handled and not lost in a restart. */
  function checkAgainstModel<Input>(
    inputs: fc.Arbitrary<Input>,
    loadBatch: (fixture: ReturnType<typeof createDedup>, batch: Input[]) => Promise<Claim[]>,
    isConflict: (input: Input, handledInput: Input) => boolean,
  ) {
    const step = fc.record({
      batch: fc.array(inputs, { maxLength: 4 }),
      runSucceeds: fc.array(fc.constantFrom(true, true, false), { maxLength: 4 }),
      commitCount: fc.nat(4),
      restarts: fc.constantFrom(false, false, false, true),
    });
    const property = fc.asyncProperty(fc.array(step, { minLength: 3 }), async (steps) => {
      let fixture = createDedup();
      let loaded: { input: Input; claim: Claim }[] = [];
      let uncommitted: { input: Input; claim: Claim; change: IdChange | undefined }[] = [];
      const committedInputs: Input[] = [];
      const getExpectedClassification = (input: Input) => {
        const handledInputs = [
          ...committedInputs,
          ...uncommitted.filter(({ change }) => change).map((entry) => entry.input),
        ];
        if (handledInputs.some((other) => JSON.stringify(other) === JSON.stringify(input))) {
          return 'duplicate';
        }
        return handledInputs.some((other) => isConflict(input, other)) ? 'conflict' : 'new';
      };

      for (const { batch, runSucceeds, commitCount, restarts } of steps) {
        const claims = await loadBatch(fixture, batch);
        loaded.push(...claims.map((claim, index) => ({ claim, input: batch[index] })));
        for (const [index, { input, claim }] of loaded.splice(0, runSucceeds.length).entries()) {
          assert.equal(claim.take(), true);
          assert.equal(classifyClaim(claim), getExpectedClassification(input));
          const change = runSucceeds[index] && !claim.isRepeat ? claim.handled() : undefined;
          claim.free(change);
          uncommitted.push({ input, claim, change });
        }
        const checkpoint = uncommitted.splice(0, commitCount);
        fixture.commitChanges(...checkpoint.map(({ change }) => change));
        for (const { input, claim, change } of checkpoint) {
          fixture.dedup.release(claim);
          if (change) {
            committedInputs.push(input);
          }
        }
        if (restarts) {
          [fixture, loaded, uncommitted] = [createDedup(fixture.store), [], []];
        }
      }
    });
    return fc.assert(property, PROPERTY_OPTIONS);
  }

  test.each([
    ['without identities', [undefined]],
    ['with identities', [NO_OWN_ID, IDENTITY_X, IDENTITY_Y]],
  ])('for messages %s, drops exactly the handled ones', (_condition, identities) =>
    checkAgainstModel<Message>(
      fc.record({
        id: fc.constantFrom('a', 'b'),
        content: fc.constantFrom('A', 'B', 'C'),
        identity: fc.constantFrom(...identities),
      }),
      ({ loadClaims }, messages) => loadClaims(...messages),
      (message, handledMessage) => message.id === handledMessage.id,
    ),
  );

  test('for the records of a pack, drops exactly the handled ones', () =>
    checkAgainstModel(
      fc.nat(PACK.size - 1),
      ({ loadPackClaims }, indexes) => loadPackClaims(indexes),
      () => false,
    ));
});
