import fc from 'fast-check';
import { Dedup, type IdClaim, isOutdated } from '../../libs/rmq-stream/src/state/dedup.js';
import {
  appliesToIdentity,
  formatRecord,
  getDeadLetterCount,
  getDelayRound,
  HANDLED,
  isHandled,
} from '../../libs/rmq-stream/src/state/id-record.js';
import {
  computeIdentity,
  GENERATED_ID_HEADER,
  NO_OWN_ID,
} from '../../libs/rmq-stream/src/state/identity.js';

fc.configureGlobal({ seed: Number(process.env.PROPERTY_SEED ?? 1), numRuns: 300 });

const DIGEST = 'A'.repeat(22);
const FINGERPRINT = DIGEST.slice(0, 11);
const [FIRST, SECOND] = ['a', 'b'].map((messageId) => computeIdentity({ messageId }));

/** A `Dedup` on a map of records, which all messages use with one ID. */
function createDedup(initialRecords: Record<string, string> = {}) {
  const records = new Map(Object.entries(initialRecords));
  const dedup = new Dedup(async (keys) => keys.map((key) => records.get(key)));
  const loadClaim = async (identity, { contentDigest = DIGEST, isRedelivered = false } = {}) => {
    const claim = dedup.claim('=id', { contentDigest, identity }, isRedelivered ? 0 : Infinity);
    await dedup.load();
    return claim;
  };
  const commitChange = (claim: IdClaim, idChange) => {
    const { ids, committed } = dedup.prepare([{ idChange }]);
    for (const { key, value, previous } of ids) {
      expect(previous).toBe(records.get(key));
      records.set(key, value);
    }
    committed();
    dedup.release(claim);
  };
  const finishClaim = (claim: IdClaim, createChange: () => any) => {
    claim.take();
    const change = createChange();
    claim.free(change);
    commitChange(claim, change);
  };
  return { dedup, records, loadClaim, commitChange, finishClaim };
}

describe('computeIdentity', () => {
  test.each([
    'NServiceBus.MessageId',
    'rbs2-msg-id',
    'id',
    ...['cloudEvents_', 'cloudEvents:', 'ce-', 'ce_'].flatMap((prefix) => [
      `${prefix}id`,
      `${prefix}source`,
    ]),
  ])('depends on the header %s, unless it repeats the correlation ID', (name) => {
    const computeFor = (value) =>
      computeIdentity({ correlationId: 'c', headers: { [name]: value } });
    expect(computeFor('a')).not.toBe(computeFor('b'));
    expect(computeFor(Buffer.from('a'))).toBe(computeFor('a'));
    expect(computeFor('c')).toBe(NO_OWN_ID);
  });

  test.each(['other', true])('uses messageId in spite of a copied generated-ID header %j', (id) => {
    expect(computeIdentity({ messageId: 'a', headers: { [GENERATED_ID_HEADER]: id } })).toBe(FIRST);
  });
});

describe('formatRecord', () => {
  const hash = fc.stringMatching(/^[\w-]{11}$/);
  const identity = fc.oneof(fc.constantFrom(undefined, NO_OWN_ID), hash);
  const kind = fc.constantFrom('handled', 'dead', 'delayed');

  test('keeps the status, also for the parser of a release that compares no identities', () => {
    fc.assert(
      fc.property(hash, identity, kind, fc.nat(99), (fingerprint, identity, kind, count) => {
        const status = { handled: HANDLED, dead: `${count}`, delayed: `w${count}` }[kind];
        const record = formatRecord(fingerprint, identity, status);
        const expected = {
          deadLetterCount: kind === 'dead' ? count : undefined,
          delayRound: kind === 'delayed' ? count : undefined,
        };
        expect(isHandled(record)).toBe(kind === 'handled');
        expect(appliesToIdentity(record, 'another')).toBe(identity === undefined);
        expect({
          deadLetterCount: getDeadLetterCount(record),
          delayRound: getDelayRound(record),
        }).toEqual(expected);

        const releasedStatus = record.slice(12);
        const isWaiting = releasedStatus[0] === 'w';
        const releasedRound = Number(record.slice(13));
        expect({
          deadLetterCount: releasedStatus && !isWaiting ? Number(releasedStatus) : undefined,
          delayRound: isWaiting && releasedRound <= Infinity ? releasedRound : undefined,
        }).toEqual(expected);
      }),
    );
  });
});

describe('Dedup', () => {
  test.each([FIRST, NO_OWN_ID])(
    'drops the identity %j if an earlier release has handled its content',
    async (identity) => {
      const { loadClaim } = createDedup({ '=id': FINGERPRINT });
      expect((await loadClaim(identity)).isRepeat).toBe(true);
    },
  );

  test.each([
    [{}, true],
    [{ [`!${DIGEST}:1`]: '1' }, false],
  ])(
    "judges a redelivery of an earlier release's dead letter by the acknowledgements %j",
    async (acknowledgements, isRepeat) => {
      const { loadClaim } = createDedup({ '=id': `${FINGERPRINT}:1`, ...acknowledgements });
      expect((await loadClaim(FIRST, { isRedelivered: true })).isRepeat).toBe(isRepeat);
    },
  );

  test("drops the redelivery of a dead letter's message, and not that of another identity", async () => {
    const { loadClaim, finishClaim } = createDedup();
    const claim = await loadClaim(FIRST);
    finishClaim(claim, () => claim.died(1));
    expect((await loadClaim(FIRST, { isRedelivered: true })).isRepeat).toBe(true);
    expect((await loadClaim(SECOND, { isRedelivered: true })).isRepeat).toBe(false);
  });

  test('runs the replay of a delayed message that an earlier release has dead-lettered', async () => {
    const { records, loadClaim, finishClaim } = createDedup();
    const claim = await loadClaim(FIRST);
    finishClaim(claim, () => claim.waits(1));
    records.set('=id', `${FINGERPRINT}:1`);
    expect((await loadClaim(FIRST)).isRepeat).toBe(false);
  });

  test('judges no message by an outcome that the store has rejected', async () => {
    const { dedup, loadClaim } = createDedup({ '=id': formatRecord(FINGERPRINT, FIRST, HANDLED) });
    const [rejected, duplicate] = [await loadClaim(SECOND), await loadClaim(SECOND)];
    rejected.take();
    rejected.free(rejected.handled());
    dedup.evict('=id');
    dedup.release(rejected);
    expect((await loadClaim(SECOND)).isRepeat).toBe(false);
    expect(isOutdated(duplicate.handled())).toBe(true);
  });

  test('handles each content and identity once, in any order of loads, failures and commits', async () => {
    const message = fc.record({
      contentDigest: fc.constantFrom(DIGEST, 'B'.repeat(22)),
      identity: fc.constantFrom(NO_OWN_ID, FIRST, SECOND),
      fails: fc.boolean(),
      commitsAtOnce: fc.boolean(),
    });
    const batches = fc.array(fc.array(message, { maxLength: 8 }), { maxLength: 4 });
    const checkBatches = async (batches) => {
      const { loadClaim, commitChange } = createDedup();
      const handledNames = new Set<string>();
      const uncommitted: [IdClaim, unknown][] = [];
      for (const batch of batches) {
        const claims: IdClaim[] = [];
        for (const { identity, contentDigest } of batch) {
          claims.push(await loadClaim(identity, { contentDigest }));
        }
        for (const [index, claim] of claims.entries()) {
          const { contentDigest, identity, fails, commitsAtOnce } = batch[index];
          const name = contentDigest + identity;
          claim.take();
          expect(claim.deaths === Infinity).toBe(handledNames.has(name));
          let change;
          if (!handledNames.has(name)) {
            expect(claim.conflicts).toBe(handledNames.size > 0);
            change = fails ? claim.died(claim.deaths + 1) : claim.handled();
            if (!fails) handledNames.add(name);
          }
          claim.free(change);
          uncommitted.push([claim, change]);
          if (commitsAtOnce) uncommitted.splice(0).forEach((change) => commitChange(...change));
        }
      }
    };
    await fc.assert(fc.asyncProperty(batches, checkBatches));
  });
});
