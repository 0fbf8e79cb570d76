import { digest, sortable } from '../core/text.js';

/** The keys of a lane in the store. Each store's format version covers them and their values. */
export const KEYS = {
  meta: 'meta',
  prefetch: (part: string): string => `prefetch${part}`,
  heldRecords: (part: string): string => `held-records${part}`,
  /** Present only until the crash log has the same fact. */
  progressOf: (activity: string): string => `made-progress ${digest(activity, 22)}`,
  movedIn: (part: string): string => `moved-in${part}`,
  keyPlaces: (part: string): string => `key-places${part}`,
  caughtUp: 'caught-up',
  formerly: 'formerly',
  /** The command that has begun to change the store, until it has finished. */
  unfinished: 'unfinished',
  watermarkOf: (part: string): string => `watermark${part}`,
  watermark: 'watermark',
  windows: 'windows',
  description: 'description',
  offset: (part: string): string => `offset${part}`,
  outbox: (sequence: number): string => `outbox/${sortable(sequence)}`,
  commitRecord: (index: number): string => `commit/${sortable(index)}`,
  staging: (writer: string): string => `staging/${writer}`,
  abandoned: (writer: string): string => `abandoned/${writer}`,
  // JSON spells NUL and lone surrogates out, so that no two keys share their bytes.
  state: (key: string): string => `state/${JSON.stringify(key)}`,
  waiting: (key: string, index: number): string =>
    `waiting/${JSON.stringify(key)}/${sortable(index)}`,
  due: (at: number, key?: string): string =>
    `due/${sortable(at)}/${key === undefined ? '' : JSON.stringify(key)}`,
};

export type Section = 'outbox' | 'commit' | 'copy' | 'staging' | 'state' | 'due' | 'waiting';

/** Those that hold outputs which are committed and may not have been delivered. */
export const OUTPUT_SECTIONS = ['outbox', 'commit'] as const;

/** Those whose entries each belong to one of the user's keys. */
export const KEYED_SECTIONS = ['state', 'due', 'waiting'] as const;

/** The bounds of a section, for a scan. `0` is the character after `/`. */
export function rangeOf(section: Section): [after: string, before: string] {
  return [`${section}/`, `${section}0`];
}

export function parseDue(entry: string): { at: number; key: string } {
  return { at: Number(entry.slice(4, 20)), key: keyIn(entry) };
}

/** The user's key in an entry of a keyed section. */
export function keyIn(entry: string): string {
  return JSON.parse(entry.slice(entry.indexOf('"'), entry.lastIndexOf('"') + 1)) as string;
}

/** What a partition has taken over from those of an earlier count. */
export interface Formerly {
  /** The store's clock when their IDs were copied. */
  readonly clock: number;
  /** By source queue: those that are gone, and through whose queues delayed retries may still return. */
  readonly scopes: Readonly<Record<string, readonly string[]>>;
}

/** Who a lane is and how far it has come. */
export interface Meta {
  /** Drawn when the lane is first used. */
  readonly id: string;
  commits: number;
  /** The last outbox entry. */
  sequence: number;
}
