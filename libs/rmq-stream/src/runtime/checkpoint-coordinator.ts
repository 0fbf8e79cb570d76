import { type Observable, Subject } from 'rxjs';
import { Checkpointer, type CheckpointStorage } from '../checkpoint/checkpointer.js';
import { Collector } from '../checkpoint/collector.js';
import type { Outcome, Position } from '../checkpoint/outcome.js';
import type { Clock } from '../core/clock.js';
import { onAbort } from '../core/waiting.js';
import type { SourceConfig } from '../options/endpoint-schemas.js';
import { Dedup } from '../state/dedup.js';

export interface CompletedCheckpoint {
  readonly source: string;
  readonly queue: string;
  /** The messages, timers and windows that it settled, duplicates and dead letters included. */
  readonly messages: number;
  readonly outputs: number;
  readonly durationMs: number;
  readonly completedAt: Date;
}

/** What a stream task says when it asks for a checkpointer. */
export interface CheckpointerRequest<O extends Outcome> {
  readonly members: readonly {
    readonly source: SourceConfig;
    readonly queue: string;
    readonly part: string;
  }[];
  readonly storage: CheckpointStorage | undefined;
  readonly positions: readonly Position<O>[];
  readonly isFull: (outcomes: number) => boolean;
  /** Aborts when the task has finished with it. */
  readonly closed: AbortSignal;
}

/** Gives each stream task its checkpointer and dedup, and keeps hold of those that are in use. */
export class CheckpointCoordinator {
  readonly #completed = new Subject<CompletedCheckpoint>();
  /** Each checkpoint, once its outputs are confirmed and its inputs acknowledged. */
  readonly completed$: Observable<CompletedCheckpoint> = this.#completed.asObservable();
  readonly #live = new Set<
    Pick<CheckpointerRequest<Outcome>, 'members'> & {
      dedup: Dedup | undefined;
      flush(): Promise<void>;
    }
  >();
  readonly #interval: number;
  readonly #clock: Clock;

  constructor(interval: number, clock: Clock) {
    this.#interval = interval;
    this.#clock = clock;
  }

  /** Checkpoints the messages that have been handled so far, and resolves when they are acknowledged. */
  async flush(): Promise<void> {
    await Promise.all([...this.#live].map((it) => it.flush()));
  }

  /** @internal */
  open<O extends Outcome>(request: CheckpointerRequest<O>): Checkpointer<O> {
    const { members, storage, positions, isFull, closed } = request;
    const isExact = members[0]!.source.guarantee === 'exactly-once';
    const dedup = isExact ? new Dedup((keys) => storage!.journal.readIds(keys)) : undefined;
    const collector = new Collector<O>(this.#interval, isFull, closed);
    const entry = { members, dedup, flush: () => collector.flush() };
    this.#live.add(entry);
    onAbort(closed, () => this.#live.delete(entry));
    return new Checkpointer(collector, storage, dedup, positions, ({ counts, sealedAt }) =>
      counts.forEach((own, member) => {
        const { source, queue } = members[member]!;
        const [durationMs, completedAt] = [
          performance.now() - sealedAt,
          new Date(this.#clock.now()),
        ];
        this.#completed.next({ source: source.name, queue, ...own!, durationMs, completedAt });
      }),
    );
  }

  /** @internal */
  close(): void {
    this.#completed.complete();
  }

  /** Makes the source's next message with this ID read the store again. */
  protected evict(source: string, key: string): void {
    for (const { members, dedup } of this.#live)
      for (const member of members)
        if (member.source.name === source) dedup?.evict(member.part + key);
  }
}
