import type { FiredTimer, KeyedState, Timers } from '../core/context.js';
import { misuse, RmqStreamError } from '../core/errors.js';
import { LIMITS, MIB } from '../core/limits.js';
import { serialize } from '../core/serial.js';
import { END_OF_TIME, readMoment } from './moment.js';
import { assertStorable, decodeStored, encodeExactly, isExactlyEncoded } from './storable.js';
import type { StreamTime } from './stream-time.js';
import { upgraded, type Versioned } from './versions.js';

/** A version that is left out is 0. */
export type OpenWindow = [start: number, end: number, aggregate: unknown, version?: number];

/** `ttl` is the one that gave `expiresAt`. Format 1 does not have it. */
type Held = [] | [value: unknown, expiresAt?: number, version?: number, ttl?: number];

/** All that one key has, as it is stored. Empty parts at the end are left out. */
type Stored = [
  value: Held,
  timers?: [name: string, at: number][],
  windows?: OpenWindow[],
  line?: Line | [],
];

/** The key's messages that wait in the store, from index `first` up to `next`, and when the first is to run. */
export type Line = [first: number, next: number, dueAt: number];

export interface StatePolicy extends Versioned {
  readonly initial: () => unknown;
  readonly ttl: number | undefined;
  /** Those of all the handlers that share the state, with `Infinity` for none. */
  readonly ttls: readonly number[];
}

export interface Sealed {
  /** Absent when nothing is left of the key. */
  readonly bytes: Buffer | undefined;
  /** When the key next needs attention, before and after this change. */
  readonly wasDue: number;
  readonly due: number;
  /** How many more windows the key has open. */
  readonly openedWindows: number;
}

/** One attempt's own copy of a key's state, timers and windows. Dropping it undoes the attempt. */
export class StateTransaction implements KeyedState<unknown> {
  /** Ordered by their ends. */
  windows: OpenWindow[];
  line: Line | undefined;
  private held: Held;
  private readonly alarms: Map<string, number>;
  private readonly wasDue: number;
  private readonly hadWindows: number;
  /** Whether some part may be one that MessagePack would change. */
  private isDelicate: boolean;
  private wasSet = false;
  /** An object that `get` gave out, and its bytes then, to see a change made in place. */
  private lent: { value: unknown; bytes: Buffer } | undefined;

  readonly timers: Timers = {
    set: (name, at) => {
      const ms = readMoment(at, this.now);
      if (typeof name !== 'string' || !name.isWellFormed())
        throw misuse('timers.set needs a name.');
      if (typeof ms === 'string') throw misuse(`timers.set was given ${ms}.`);
      if (!this.alarms.has(name) && this.alarms.size >= LIMITS.timersPerKey)
        throw misuse(`A key can have ${LIMITS.timersPerKey} timers. Use a finer key.`);
      this.check(name, 'timer');
      this.alarms.set(name, ms);
    },
    cancel: (name) => void this.alarms.delete(name),
  };

  constructor(
    bytes: Buffer | undefined,
    private readonly policy: StatePolicy,
    private readonly now: number,
  ) {
    const [held, timers, windows = [], line]: Stored = bytes ? decodeStored<Stored>(bytes) : [[]];
    this.held = held;
    this.alarms = new Map(timers);
    this.windows = windows;
    this.hadWindows = windows.length;
    this.line = line as Line | undefined;
    this.wasDue = this.nextDue();
    this.isDelicate = isExactlyEncoded(bytes);
  }

  get hasValue(): boolean {
    return this.held.length > 0;
  }

  /** The highest version among its value and its windows. */
  get version(): number {
    return Math.max(this.held[2] ?? 0, ...this.windows.map((it) => it[3] ?? 0));
  }

  /** Earliest first. */
  get pendingTimers(): [name: string, at: number][] {
    return [...this.alarms].sort(([, a], [, b]) => a - b);
  }

  get(): unknown {
    if (this.lent) return this.lent.value;
    const value = this.hasValue ? this.migrated() : this.policy.initial();
    if (typeof value === 'object' && !this.wasSet) this.lent = { value, bytes: this.encode(value) };
    return value;
  }

  set(value: unknown): void {
    const { ttl, version } = this.policy;
    if (ttl !== undefined) this.held = [value, Math.min(this.now + ttl, END_OF_TIME), version, ttl];
    else this.held = version > 0 ? [value, undefined, version] : [value];
    this.wasSet = true;
    this.lent = undefined;
  }

  clear(): void {
    this.held = [];
    this.wasSet = false;
    this.lent = undefined;
  }

  /** Throws unless the value can be stored. Call it for each value that is put into `windows`. */
  check(value: unknown, name: string): void {
    if (assertStorable(value, name)) this.isDelicate = true;
  }

  /** Drops the value if its TTL has passed by then. A TTL that the options no longer have gives way to theirs. */
  expire(by: number): void {
    const [value, expiresAt = Infinity, version, ttl] = this.held;
    if (expiresAt > by) return;
    const { ttls } = this.policy;
    const longest = Math.max(0, ...ttls);
    const isCurrent = ttl === undefined ? ttls.some(Number.isFinite) : ttls.includes(ttl);
    const extended = isCurrent ? expiresAt : expiresAt - (ttl ?? 0) + longest;
    if (extended <= by) this.held = [];
    else
      this.held =
        extended > END_OF_TIME ? [value, undefined, version] : [value, extended, version, longest];
  }

  /** Removes and gives the earliest timer that is due. It sees the value that the key had at its time. */
  takeTimer(key: string, by: number): FiredTimer | undefined {
    let first: FiredTimer | undefined;
    for (const [name, at] of this.alarms) {
      if (at <= by && (!first || at < first.at)) first = { key, name, at };
    }
    if (first) this.alarms.delete(first.name);
    this.expire(first?.at ?? by);
    return first;
  }

  /** Removes and gives the earliest window, if it has closed. */
  takeWindow(time: StreamTime): OpenWindow | undefined {
    return this.windows[0] && time.hasClosed(this.windows[0][1]) ? this.windows.shift() : undefined;
  }

  seal(): Sealed {
    if (this.lent) {
      this.check(this.lent.value, 'state');
      if (!this.encode(this.lent.value).equals(this.lent.bytes)) this.set(this.lent.value);
    } else if (this.wasSet) this.check(this.held[0], 'state');

    const stored: Stored = [this.held, [...this.alarms], this.windows, this.line ?? []];
    while (stored.at(-1)?.length === 0) stored.pop();
    const bytes = stored.length > 0 ? this.encode(stored) : undefined;
    if (bytes && bytes.length > LIMITS.stateBytesPerKey) {
      throw new RmqStreamError(
        'UNSTORABLE',
        `The state of one key is over ${LIMITS.stateBytesPerKey / MIB} MiB. Use a finer key.`,
      );
    }
    const openedWindows = this.windows.length - this.hadWindows;
    return { bytes, wasDue: this.wasDue, due: this.nextDue(), openedWindows };
  }

  /** A migration is no change, so the TTL runs on. */
  private migrated(): unknown {
    const [old, expiresAt, from = 0, ttl] = this.held;
    if (from >= this.policy.version) return old;
    const value = upgraded(old, from, this.policy, 'state');
    this.check(value, 'state');
    this.held = [value, expiresAt, this.policy.version, ttl];
    return value;
  }

  private encode(value: unknown): Buffer {
    return this.isDelicate ? encodeExactly(value) : serialize(value);
  }

  private nextDue(): number {
    // Timers take their turn behind the messages that wait.
    if (this.line) return this.line[2];
    return Math.min(
      this.held[1] ?? Infinity,
      this.windows[0]?.[1] ?? Infinity,
      ...this.alarms.values(),
    );
  }
}
