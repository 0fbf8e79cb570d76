// The stored value of an ID: `<fingerprint><separator><status>`.
//
// The fingerprint is the start of the content's digest. The status is empty once the message is
// handled, `<n>` once it has been dead-lettered n times, and `w<n>` during its nth delay. The status
// `0` only reserves the ID. The separator says which identity the status applies to:
//
//   `:`  Every identity. It is omitted before an empty status.
//   `.`  `NO_OWN_ID`.
//   `=`  The identity in the status `w:<identity>`, which means handled.
//   `+`  An identity whose own record repeats the status.
//
// Releases that compare no identities ignore the separator, and read `w:<identity>` as a delay that
// never ends. So they drop the duplicates of a handled message too, and can share a store.
import { type Identity, NO_OWN_ID } from './identity.js';

/** The number of characters of a digest that a record stores. */
export const FINGERPRINT_LENGTH = 11;
/** The record of an ID that `forget()` or a seek has removed. */
export const FORGOTTEN = '-';
/** The status of a handled message. */
export const HANDLED = '';

const STATUS_INDEX = FINGERPRINT_LENGTH + 1;
const HANDLED_IDENTITY_PREFIX = '=w:';

/** Returns the fingerprint of a digest or a record. */
export function getFingerprint(text: string): string {
  return text.slice(0, FINGERPRINT_LENGTH);
}

/** Formats a record. With an undefined `identity`, it applies to every identity. */
export function formatRecord(
  fingerprint: string,
  identity: Identity | undefined,
  status: string,
): string {
  if (identity === undefined) {
    return status === HANDLED ? fingerprint : `${fingerprint}:${status}`;
  }
  if (identity === NO_OWN_ID) {
    return `${fingerprint}.${status}`;
  }
  return status === HANDLED
    ? fingerprint + HANDLED_IDENTITY_PREFIX + identity
    : `${fingerprint}+${status}`;
}

/** Whether `record` was written for a message with an identity other than `NO_OWN_ID`. */
export function isForOwnId(record: string | undefined): boolean {
  const separator = record?.[FINGERPRINT_LENGTH];
  return separator === '=' || separator === '+';
}

/** Returns the identity that `record` names, or `undefined` if it names none. */
export function getRecordIdentity(record: string): Identity | undefined {
  if (record.startsWith(HANDLED_IDENTITY_PREFIX, FINGERPRINT_LENGTH)) {
    return record.slice(FINGERPRINT_LENGTH + HANDLED_IDENTITY_PREFIX.length);
  }
  return record[FINGERPRINT_LENGTH] === '.' ? NO_OWN_ID : undefined;
}

/** Whether the status in `record` applies to `identity`. Every status applies to an undefined one. */
export function appliesToIdentity(record: string, identity: Identity | undefined): boolean {
  const separator = record[FINGERPRINT_LENGTH] ?? ':';
  return identity === undefined || separator === ':' || getRecordIdentity(record) === identity;
}

/** Whether `record` says that its message was handled. */
export function isHandled(record: string): boolean {
  const hasEmptyStatus = record.length >= FINGERPRINT_LENGTH && record.length <= STATUS_INDEX;
  return hasEmptyStatus || record.startsWith(HANDLED_IDENTITY_PREFIX, FINGERPRINT_LENGTH);
}

/** Returns the number of the delay that the record's message is in, or `undefined` if it is in none. */
export function getDelayRound(record: string): number | undefined {
  const isDelayed = record[STATUS_INDEX] === 'w' && !isHandled(record);
  return isDelayed ? Number(record.slice(STATUS_INDEX + 1)) : undefined;
}

/** Returns how often the record's message was dead-lettered, or `undefined` if it is handled or delayed. */
export function getDeadLetterCount(record: string | undefined): number | undefined {
  if (record === undefined || record === FORGOTTEN) {
    return 0;
  }
  const status = record.slice(STATUS_INDEX);
  return status === HANDLED || status.startsWith('w') ? undefined : Number(status);
}
