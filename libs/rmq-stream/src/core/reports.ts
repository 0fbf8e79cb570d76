// What an operator can see. All of it is plain JSON, since it travels between instances and to the dashboard.

export type SourceState =
  'starting' | 'running' | 'standby' | 'paused' | 'ended' | 'stopped' | 'stalled' | 'idle';

/** A message, timer or window that has no result yet. */
export interface PendingMessage {
  /** The queue, or the partition. */
  readonly queue: string;
  readonly id: string | undefined;
  readonly key: string | undefined;
  readonly handler: string | undefined;
  /** `retrying` waits for its next attempt, `waiting` for its turn, and `delayed` for a delayed retry of its key. */
  readonly state: 'running' | 'retrying' | 'waiting' | 'delayed';
  /** The attempt that is running, or that comes next. */
  readonly attempt: number;
  /** Since this instance took it, or since it was delayed. */
  readonly ageMs: number;
  readonly lastError: string | undefined;
  /** For a delayed one. */
  readonly dueInMs?: number;
}

/** Each is a number a second. */
export interface Rates {
  readonly received: number;
  readonly published: number;
  readonly retries: number;
  readonly deadLetters: number;
}

/** What one instance knows of one source. */
export interface SourceShare {
  readonly instance: string;
  readonly state: SourceState;
  readonly reasons: readonly string[];
  readonly rates: Rates;
  /** Outputs a second, by the name of each sink that it has emitted to. */
  readonly emitted: Readonly<Record<string, number>>;
  readonly inFlight: number;
  /** Outputs that are committed or about to be, and that have not been handed to their sink. */
  readonly outbox: number;
  /** The age of the oldest message that is running. */
  readonly oldestMs: number | undefined;
  /** The partitions that it owns. */
  readonly partitions: readonly number[] | undefined;
  /** Milliseconds since 1970. */
  readonly watermark: number | undefined;
  /** Messages in the stream that it has yet to read. */
  readonly streamLag: number | undefined;
  /** Given when the question is about this source alone. */
  readonly details?: {
    readonly pending: readonly PendingMessage[];
    /** How many wait in the store for a delayed retry, counted up to 1,000 for each partition. */
    readonly delayedInStore: number;
    /** The queues in which others may be waiting for one. */
    readonly delayQueues: readonly string[];
    /** For each recent second, oldest first. */
    readonly history: readonly Rates[];
  };
}

/** A source, over all the instances that have answered. */
export interface SourceReport extends Omit<
  SourceShare,
  'instance' | 'partitions' | 'details' | 'watermark'
> {
  readonly instances: readonly Pick<SourceShare, 'instance' | 'state' | 'inFlight'>[];
  /** The instance that owns each partition, or `null`. */
  readonly owners: readonly (string | null)[] | undefined;
  /** ISO 8601. The slowest partition's. */
  readonly watermark: string | undefined;
  readonly watermarkLagMs: number | undefined;
  /** Messages in its queues. Absent for a stream, and when the broker does not answer. */
  readonly backlog: number | undefined;
  readonly deadLetters: number | undefined;
}

export interface InFlightReport extends SourceReport {
  /** The oldest of each state, oldest first. */
  readonly pending: readonly PendingMessage[];
  /** How many messages wait for a delayed retry. */
  readonly delayed: number | undefined;
  readonly history: readonly Rates[];
}

/** All that is stored for one key. Times are ISO 8601. */
export interface KeyReport {
  readonly key: string;
  readonly partition: number | undefined;
  /** Absent if the key has no value. A Map is a list of pairs, a Set a list, and a bigint a string. */
  readonly state: unknown;
  readonly timers: readonly { readonly name: string; readonly at: string }[];
  readonly windows: readonly {
    readonly start: string;
    readonly end: string;
    readonly value: unknown;
  }[];
  /** Messages of the key that wait for a delayed retry, or behind one. */
  readonly delayed: number;
}

export interface SourceOutline {
  readonly name: string;
  readonly connection: string;
  readonly queue: string;
  readonly guarantee: string;
  readonly isStream: boolean;
  readonly isStateful: boolean;
  readonly handlers: readonly string[];
  /** Those that its handlers name or have emitted to. */
  readonly sinks: readonly string[];
}

export interface SinkReport {
  readonly name: string;
  readonly connection: string;
  readonly queue: string | undefined;
  readonly exchange: string | undefined;
  readonly backlog: number | undefined;
  readonly reasons: readonly string[];
}

export interface Overview {
  readonly sources: readonly (SourceOutline & SourceReport)[];
  readonly sinks: readonly SinkReport[];
  /** Messages from `sendOnCommit` that are not delivered yet. */
  readonly outbox: { readonly backlog: number; readonly oldestMs: number } | undefined;
}

export interface LetterSummary {
  readonly id: string;
  readonly correlationId: string | undefined;
  readonly failedAt: string;
  readonly attempts: number;
  readonly error: string;
}

/** Dead letters with one reason, whose errors differ only in numbers and quoted text. */
export interface LetterGroup {
  readonly reason: string;
  /** Absent for the group that takes the rest, once there are too many. */
  readonly pattern: string | undefined;
  count: number;
  firstAt: string;
  lastAt: string;
  /** The first few. */
  readonly letters: LetterSummary[];
}

export interface LetterView {
  readonly id: string;
  readonly details: Readonly<Record<string, string>>;
  readonly stack: string | undefined;
  readonly properties: string;
  readonly body: string;
  readonly bodyEncoding: 'utf8' | 'base64';
  readonly bytes: number;
  /** False if `body` is only the start of it. */
  readonly isWhole: boolean;
}
