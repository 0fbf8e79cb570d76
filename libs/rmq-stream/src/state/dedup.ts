import type { IdWrite } from '../core/store.js';
import { digest } from '../core/text.js';
import {
  appliesToIdentity,
  FORGOTTEN,
  formatRecord,
  getDeadLetterCount,
  getDelayRound,
  getFingerprint,
  HANDLED,
  isForOwnId,
  isHandled,
} from './id-record.js';
import { type Identity, NO_OWN_ID } from './identity.js';
import { PackClaim, PackMarks } from './pack-marks.js';
import { type CacheEntry, ReadCache } from './read-cache.js';

/**
 * One stored record. An ID has up to three levels of them. Its own record is for the first content
 * that used it. Each further content has a pair record. An identity has a record only if it is
 * delayed or dead-lettered, or if another identity holds the record of its content.
 */
interface IdEntry extends CacheEntry<string> {
  /** What the store holds. `value` also reflects outcomes that are not committed yet. */
  stored?: string;
  /** The content that the ID's own record is for. */
  fingerprint?: string;
  /** Set while a message of this record runs. It holds the callbacks of those that wait for it. */
  waiting?: (() => void)[];
  /** For an ID's own record: entries that were never read from the store, which stay cached as long as it does. */
  unreadEntries?: Set<IdEntry>;
  /** Set once the store has rejected an outcome that this entry may reflect. */
  isStale?: boolean;
}

type IdCache = ReadCache<string, IdEntry>;

export function idKey(id: string): string {
  return id.length <= 64 && id.isWellFormed() ? `=${id}` : `#${digest(JSON.stringify(id), 32)}`;
}

/** Returns the suffix that turns a content's key into the key of one identity's record. */
export function getIdentitySuffix(identity: Identity): string {
  return identity === NO_OWN_ID ? '.' : identity;
}

/** A record's hold on what decides whether it is new. */
export type Claim = IdClaim | PackClaim;

/** What an outcome does to the stored IDs. */
export type IdChange = RecordChange | PackClaim;

interface RecordChange {
  readonly claim: IdClaim;
  /** The ID's own record, or the pair record. */
  readonly entry: IdEntry;
  /** The new value of `entry`. It is undefined if another identity holds that record. */
  readonly value: string | undefined;
  /** The new value of the identity's record, if that changes. */
  readonly identityValue: string | undefined;
}

/** What the records of an ID are compared with. */
export interface ClaimedMessage {
  /** The digest of the ID and the content. */
  readonly contentDigest: string;
  /** Undefined if the ID alone identifies a message, as when `dedup.id` is stated. */
  readonly identity: Identity | undefined;
}

/** A message's hold on the records that decide whether it is new. */
export class IdClaim {
  /** For other content than the ID's own record is for: the record of this ID and content. */
  pair: IdEntry | undefined = undefined;
  /** The record of this ID, content and identity. */
  identityEntry: IdEntry | undefined = undefined;
  /** Whether the cached entries reflect this message's outcome. */
  isApplied = false;
  /** Whether the store does. */
  isCommitted = false;
  /** The count of deaths at which the delivery that died is known to have been acknowledged. */
  acknowledgedAt = 0;
  /** For a message that is back from a wait: how many delays it has had. */
  round = -1;
  /** Set if it was handled under an earlier count of partitions. */
  wasHandled = false;
  /** Set if its content was handled with another identity under an earlier count of partitions. */
  hasFormerConflict = false;
  readonly contentDigest: string;
  readonly identity: Identity | undefined;
  private taken: IdEntry | undefined = undefined;

  /** The message is known not to be the delivery that died, for the first `knownDeaths` deaths. */
  constructor(
    message: ClaimedMessage,
    readonly first: IdEntry,
    public knownDeaths: number,
    private readonly cache: IdCache,
  ) {
    this.contentDigest = message.contentDigest;
    this.identity = message.identity;
  }

  /** The key of `identityEntry`. */
  get identityKey(): string {
    return `+${this.contentDigest}${getIdentitySuffix(this.identity ?? NO_OWN_ID)}`;
  }

  /** Whether a message without an own ID may have an identity record. A new or a handled one needs no look-up. */
  get mayNeedIdentityEntry(): boolean {
    if ((this.identity ?? NO_OWN_ID) !== NO_OWN_ID) {
      return false;
    }
    const record = this.first.value ?? this.first.stored;
    const hasFailed = record !== undefined && !isHandled(record);
    return this.pair !== undefined || isForOwnId(record) || hasFailed;
  }

  /** Whether a message with other content or another identity is handled or delayed under this ID. */
  get conflicts(): boolean {
    return (
      this.hasFormerConflict ||
      this.hasContentConflict ||
      this.isHeldByOtherIdentity(this.first.value) ||
      this.isHeldByOtherIdentity(this.pair?.value)
    );
  }

  /** How often this message has become a dead letter. It is `Infinity` once handled. */
  get deaths(): number {
    return this.deathsBy('value');
  }

  /** Whether it has become a dead letter since other content or another identity took its ID. */
  get hasDiedInConflict(): boolean {
    const hasOwnId = (this.identity ?? NO_OWN_ID) !== NO_OWN_ID;
    const isCountedByPair = this.hasContentConflict && !hasOwnId;
    return (isCountedByPair ? this.countContentDeaths('value') : this.deaths) > 0;
  }

  deathsBy(field: 'value' | 'stored'): number {
    return Math.max(this.countContentDeaths(field), this.countIdentityDeaths(field));
  }

  private countIdentityDeaths(field: 'value' | 'stored'): number {
    const { first } = this;
    const record = this.identityEntry?.[field];
    if (record === undefined) {
      return 0;
    }
    // forget() cannot find the identity records of an ID, so they are ignored instead.
    const isForgotten = first.value === undefined && first.stored === FORGOTTEN;
    // A replica that compares no identities ends a delay in the content's record only.
    const isEndedDelay = getDelayRound(record) !== undefined && !this.conflicts;
    return isForgotten || isEndedDelay ? 0 : this.countDeaths(record);
  }

  private countContentDeaths(field: 'value' | 'stored'): number {
    return Math.max(this.countDeaths(this.first[field]), this.countDeaths(this.pair?.[field]));
  }

  /** Returns 0 for the record of another message. A delay's record stops every copy but the delayed one. */
  private countDeaths(record: string | undefined): number {
    if (record === undefined || !this.hasSameContent(record)) {
      return 0;
    }
    if (!appliesToIdentity(record, this.identity) || this.mayBeOwnDelay(record)) {
      return 0;
    }
    return getDeadLetterCount(record) ?? Infinity;
  }

  private hasSameContent(record: string): boolean {
    return this.contentDigest.startsWith(getFingerprint(record));
  }

  private mayBeOwnDelay(record: string): boolean {
    return (getDelayRound(record) ?? Infinity) <= this.round;
  }

  private get hasContentConflict(): boolean {
    const { value } = this.first;
    return (
      value !== undefined && getDeadLetterCount(value) === undefined && !this.hasSameContent(value)
    );
  }

  private isHeldByOtherIdentity(record: string | undefined): boolean {
    if (record === undefined || getDeadLetterCount(record) !== undefined) {
      return false;
    }
    // Such a record only repeats an identity record, so replacing another message's loses nothing.
    const isReplaceable = isForOwnId(record) && this.mayBeOwnDelay(record);
    return !isReplaceable && !appliesToIdentity(record, this.identity);
  }

  /**
   * What never succeeded runs again, unless it is the delivery that has its letter already, or came
   * before that letter. One that is back from a wait knows for certain which letters it came before.
   */
  get isRepeat(): boolean {
    const { deaths } = this;
    const mayBeLater = this.round < 0 && deaths === this.acknowledgedAt;
    return this.wasHandled || deaths === Infinity || (deaths > this.knownDeaths && !mayBeLater);
  }

  /** The key that is written once the delivery which died for the nth time has been acknowledged. */
  acknowledgementKey(deaths: number): string {
    // A count in a record for every identity was written with the key of the content.
    const isCountedByContent = deaths <= this.countContentDeaths('value');
    const identity = isCountedByContent ? '' : (this.identity ?? '');
    return `!${this.contentDigest}${identity}:${deaths}`;
  }

  /** False while a message runs that may change how this one is judged. */
  take(): boolean {
    const entry = this.contested;
    if (entry.waiting) return false;
    (this.taken = entry).waiting = [];
    if (this.mayNeedIdentityEntry) {
      this.identityEntry ??= this.holdUnread(this.identityKey);
    }
    return true;
  }

  /** A repeat of running work waits here, and is judged by how that ended. */
  whenFree(): Promise<void> {
    return new Promise((resolve) => this.contested.waiting?.push(resolve) ?? resolve());
  }

  /** `change` is what later messages are judged by, if the message has made one. */
  free(made: IdChange | undefined): void {
    const { taken } = this;
    const change = made as RecordChange | undefined;
    if (change) {
      this.apply(change);
    }
    if (!taken) return;
    const { waiting = [] } = taken;
    this.taken = taken.waiting = undefined;
    for (const resume of waiting) resume();
  }

  private apply(change: RecordChange): void {
    const { entry, value, identityValue } = change;
    this.isApplied = true;
    if (identityValue !== undefined) {
      this.identityEntry!.value = identityValue;
    }
    if (value === undefined) {
      return;
    }
    entry.value = value;
    if (entry === this.first) {
      entry.fingerprint = getFingerprint(value);
    }
  }

  /** The first content to succeed takes the ID's own record. */
  handled(): IdChange {
    return this.createChange(this.contested, HANDLED);
  }

  waits(round: number): IdChange {
    return this.createChange(this.contested, `w${round}`);
  }

  died(deaths: number): IdChange {
    const { first, pair } = this;
    const isFirst = !pair || (first.value !== undefined && this.hasSameContent(first.value));
    return this.createChange(isFirst ? first : pair, String(deaths));
  }

  private createChange(entry: IdEntry, status: string): RecordChange {
    const { identity, identityEntry } = this;
    const fingerprint = getFingerprint(this.contentDigest);
    const value = this.isHeldByOtherIdentity(entry.value)
      ? undefined
      : formatRecord(fingerprint, identity, status);
    const isStatusInValue = value !== undefined && appliesToIdentity(value, identity);
    // The next content or identity replaces a dead letter's count in `entry`, so that needs a record of its own.
    const isReplaceable = getDeadLetterCount(value) !== undefined;
    if (isStatusInValue && !isReplaceable && identityEntry?.value === undefined) {
      return { claim: this, entry, value, identityValue: undefined };
    }
    this.identityEntry ??= this.holdUnread(this.identityKey);
    const identityValue = formatRecord(fingerprint, undefined, status);
    return { claim: this, entry, value, identityValue };
  }

  /** The entry whose lock serializes the messages that can change how this one is judged. */
  private get contested(): IdEntry {
    if (!this.hasContentConflict) {
      return this.first;
    }
    return (this.pair ??= this.holdUnread(`+${this.contentDigest}`));
  }

  /**
   * Holds a record that `load` had no reason to read, so the store did not have it then. Other claims
   * that were loaded as early must still find it cached after this one is released.
   */
  private holdUnread(key: string): IdEntry {
    const entry = this.cache.hold(key, false);
    const unreadEntries = (this.first.unreadEntries ??= new Set());
    if (!unreadEntries.has(entry)) {
      unreadEntries.add(this.cache.hold(key, false));
    }
    return entry;
  }
}

/** Checks IDs against the store and against work in flight. */
export class Dedup {
  private readonly cache: IdCache;
  private fresh: IdClaim[] = [];
  readonly packs: PackMarks;

  constructor(private readonly readIds: (keys: string[]) => Promise<(string | undefined)[]>) {
    this.cache = new ReadCache(readIds);
    this.packs = new PackMarks(readIds);
  }

  /** The claim can be judged once `load` has resolved. */
  claim(key: string, message: ClaimedMessage, knownDeaths: number): IdClaim {
    const claim = new IdClaim(message, this.cache.hold(key), knownDeaths, this.cache);
    if (message.identity !== undefined && message.identity !== NO_OWN_ID) {
      claim.identityEntry = this.cache.hold(claim.identityKey);
    }
    this.fresh.push(claim);
    return claim;
  }

  async load(): Promise<void> {
    const { fresh } = this;
    this.fresh = [];
    await Promise.all([this.read(), this.packs.load()]);
    for (const claim of fresh) {
      const { first, contentDigest } = claim;
      first.fingerprint ??= getFingerprint(first.value ?? contentDigest);
      if (!contentDigest.startsWith(first.fingerprint)) {
        claim.pair = this.cache.hold(`+${contentDigest}`);
      }
      if (claim.mayNeedIdentityEntry) {
        claim.identityEntry = this.cache.hold(claim.identityKey);
      }
    }
    await this.read();

    for (const claim of fresh)
      claim.knownDeaths = Math.min(claim.knownDeaths, claim.deathsBy('stored'));
    const doubted = fresh.filter((it) => it.isRepeat && it.deaths > 0 && it.deaths < Infinity);
    if (doubted.length === 0) return;
    const deaths = doubted.map((it) => it.deaths);
    const found = await this.readIds(doubted.map((it) => it.acknowledgementKey(it.deaths)));
    doubted.forEach((claim, index) => (claim.acknowledgedAt = found[index] ? deaths[index]! : 0));
  }

  /** The writes that record these outcomes, and a function to call once they are committed. */
  prepare(outcomes: readonly { idChange: IdChange | undefined }[]): {
    ids: IdWrite[];
    committed: () => void;
  } {
    const values = new Map<IdEntry, string>();
    const packed: PackClaim[] = [];
    const claims: IdClaim[] = [];
    for (const { idChange } of outcomes) {
      if (!idChange) continue;
      if (idChange instanceof PackClaim) {
        packed.push(idChange);
        continue;
      }
      const { claim, entry, value, identityValue } = idChange;
      claims.push(claim);
      if (value !== undefined) {
        values.set(entry, value);
      }
      if (identityValue !== undefined) {
        values.set(claim.identityEntry!, identityValue);
      }
      // The ID's record leads to the others, so it must exist and live as long.
      const { first } = claim;
      if (values.has(first)) continue;
      const isKept = first.stored !== undefined && first.stored !== FORGOTTEN;
      values.set(first, isKept ? first.stored! : `${first.fingerprint}:0`);
    }
    const ids = new Map<string, IdWrite>();
    for (const [{ key, stored }, value] of values) ids.set(key, { key, value, previous: stored });
    const marks = this.packs.prepare(packed);
    return {
      ids: [...ids.values(), ...marks.ids],
      committed: () => {
        values.forEach((value, entry) => (entry.stored = value));
        claims.forEach((claim) => (claim.isCommitted = true));
        marks.committed();
      },
    };
  }

  release(claim: Claim): void {
    if (claim instanceof PackClaim) return this.packs.release(claim);
    const { first, pair, identityEntry } = claim;
    if (claim.isApplied && !claim.isCommitted) {
      this.invalidateEntries(claim);
    }
    if (this.cache.release(first)) {
      first.unreadEntries?.forEach((entry) => this.cache.release(entry));
    }
    if (pair) {
      this.cache.release(pair);
    }
    if (identityEntry) {
      this.cache.release(identityEntry);
    }
  }

  /** Someone else has changed the record, so later messages must read it again. */
  evict(key: string): void {
    this.cache.evict(key);
    this.packs.evict(key);
  }

  /** The claim's message runs again, and neither it nor another may be judged by its rejected outcome. */
  private invalidateEntries(claim: IdClaim): void {
    for (const entry of listEntries(claim).filter(({ isStale }) => !isStale)) {
      entry.isStale = true;
      const evicted = this.cache.evict(entry.key);
      if (evicted) {
        evicted.isStale = true;
      }
    }
  }

  private async read(): Promise<void> {
    for (const entry of await this.cache.load()) {
      entry.stored = entry.value;
      if (entry.value === FORGOTTEN) entry.value = undefined;
    }
  }
}

function listEntries({ first, pair, identityEntry }: IdClaim): IdEntry[] {
  return [first, pair, identityEntry].filter((entry) => entry !== undefined);
}

/** Whether the change rests on one of these keys, or on a cached record, that someone else has written since. */
export function isOutdated(change: IdChange | undefined, keys?: ReadonlySet<string>): boolean {
  if (change instanceof PackClaim) return !!change.mark.isStale;
  if (!change) {
    return false;
  }
  const { first, pair, identityEntry } = change.claim;
  if (first.isStale || pair?.isStale || identityEntry?.isStale) {
    return true;
  }
  return keys !== undefined && listEntries(change.claim).some(({ key }) => keys.has(key));
}
