import type { IncomingMessage } from '../core/message.js';
import { names } from '../core/names.js';
import { getIdentitySuffix, type IdClaim, idKey } from './dedup.js';
import { DIGEST_LENGTH, digestOf } from './digest.js';
import { FORGOTTEN, getFingerprint, getRecordIdentity, isHandled } from './id-record.js';

/**
 * A fingerprint depends on its queue's name, so IDs from before a repartition are kept apart. An ID's
 * former record lists `<partition>:<fingerprint>` for each partition that knew it. Further contents
 * that were handled under one ID have a record each, keyed by their fingerprint. Further
 * identities have one too, keyed by the fingerprint and the identity's suffix. A content that
 * was handled for one identity names its suffix: after another `:` in a list, or as the value.
 */
const FORMER = '~';
/** In place of the fingerprint of an ID's first content, if that has not been handled. */
const NONE = '-';
/** In place of an identity's suffix, if the record applies to every identity. */
const ANY_IDENTITY = '1';

type FormerEntry = [partition: string, fingerprint: string, identitySuffix?: string];

/** A message whose ID is to be looked up. */
export interface FormerIdQuery {
  readonly id: string;
  readonly message: IncomingMessage;
  readonly claim: IdClaim;
  /** A replayed dead letter runs in spite of a conflict. */
  readonly isReplay: boolean;
}

export function formerKey(key: string): string {
  return FORMER + key;
}

function parseEntries(record: string | undefined): FormerEntry[] {
  return (record?.split(' ') ?? [])
    .filter((it) => it !== FORGOTTEN)
    .map((entry) => entry.split(':') as FormerEntry);
}

export function wasHandledFormerly(record: string | undefined): boolean {
  return parseEntries(record).some(([, fingerprint]) => fingerprint !== NONE);
}

/** What a stored ID becomes in the new partitions, if anything. `from` is its partition, and `key` has no part. */
export function formerRecord(
  key: string,
  value: string,
  from: number | undefined,
): [key: string, value: string] | undefined {
  if (key.startsWith(FORMER)) return [key, value];
  // A message that is waiting may yet fail, and must then be able to run again.
  const fingerprint = isHandled(value) ? getFingerprint(value) : NONE;
  const identity = getRecordIdentity(value);
  const suffix = identity === undefined ? undefined : getIdentitySuffix(identity);
  if (/^[=#]/.test(key)) {
    const entry = `${from ?? ''}:${fingerprint}`;
    return [formerKey(key), suffix === undefined ? entry : `${entry}:${suffix}`];
  }
  if (!key.startsWith('+') || fingerprint === NONE) {
    return undefined;
  }
  const keySuffix = key.slice('+'.length + DIGEST_LENGTH);
  return [`${FORMER}+${fingerprint}${keySuffix}`, suffix ?? ANY_IDENTITY];
}

export function mergeFormerRecords(known: string | undefined, value: string): string {
  return [...new Set(`${known ?? value} ${value}`.split(' '))].join(' ');
}

/** Finds the repeats of messages that were handled under an earlier count of partitions. */
export class FormerIds {
  private asked: FormerIdQuery[] = [];

  /** `queue` is one partition of `base`. */
  constructor(
    private readonly base: string,
    private readonly queue: string,
    private readonly part: string,
    private readonly readIds: (keys: string[]) => Promise<(string | undefined)[]>,
  ) {}

  /** The claim knows the answer once `load` has resolved. */
  ask(query: FormerIdQuery): void {
    this.asked.push(query);
  }

  async load(): Promise<void> {
    const asked = this.asked.splice(0);
    if (asked.length === 0) return;
    const records = await this.readIds(asked.map(({ id }) => this.part + formerKey(idKey(id))));
    const lookups: [key: string, query: FormerIdQuery][] = [];
    for (const [index, query] of asked.entries()) {
      const { id, message, claim } = query;
      for (const [partition, known, suffix = ANY_IDENTITY] of parseEntries(records[index])) {
        const fingerprint = this.fingerprintIn(partition, id, message);
        const contentKey = `${FORMER}+${fingerprint}`;
        if (fingerprint === known) {
          applyHandledIdentity(query, suffix);
        } else {
          lookups.push([contentKey, query]);
        }
        if (!claim.wasHandled && claim.identity !== undefined) {
          lookups.push([contentKey + getIdentitySuffix(claim.identity), query]);
        }
      }
    }
    if (lookups.length === 0) return;
    const found = await this.readIds(lookups.map(([key]) => key));
    for (const [index, [, query]] of lookups.entries()) {
      const suffixes = found[index]?.split(' ') ?? [];
      for (const suffix of suffixes.filter((value) => value !== FORGOTTEN)) {
        applyHandledIdentity(query, suffix);
      }
    }
  }

  private fingerprintIn(partition: string, id: string, message: IncomingMessage): string {
    const queue = partition === '' ? this.base : names.partition(this.base, Number(partition));
    return getFingerprint(digestOf(queue, id, readdressed(message, this.queue, queue)));
  }
}

/** Tells the claim that its content was handled for the identity with this suffix. */
function applyHandledIdentity({ claim, isReplay }: FormerIdQuery, suffix: string): void {
  const { identity } = claim;
  if (identity === undefined || suffix === ANY_IDENTITY || suffix === getIdentitySuffix(identity)) {
    claim.wasHandled = true;
  } else if (!isReplay) {
    claim.hasFormerConflict = true;
  }
}

/** The message as it would be if its producer had sent it to the queue `to`, and not to `from`. */
export function readdressed(message: IncomingMessage, from: string, to: string): IncomingMessage {
  const { body, properties, envelope } = message;
  return envelope.routingKey === from
    ? { body, properties, envelope: { ...envelope, routingKey: to } }
    : message;
}
