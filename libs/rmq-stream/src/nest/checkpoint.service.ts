import { Injectable } from '@nestjs/common';
import { CheckpointCoordinator } from '../runtime/checkpoint-coordinator.js';
import { Runtime } from '../runtime/runtime.js';
import type { SourceStatus } from '../runtime/status.js';
import { forgetRecord, isRecorded } from '../runtime/stored-ids.js';
import { idKey } from '../state/dedup.js';

/** Every stream task gets from here the checkpointer that acknowledges its messages, and the dedup that drops repeats. */
@Injectable()
export class CheckpointService extends CheckpointCoordinator {
  readonly #runtime: Runtime;

  constructor(runtime: Runtime) {
    super(runtime.config.checkpoint.interval, runtime.clock);
    this.#runtime = runtime;
  }

  /** Resolves once the queues of all running sources are empty and nothing is in flight. */
  drain(options: { signal?: AbortSignal } = {}): Promise<void> {
    return this.#runtime.drain(options.signal);
  }

  /** By source name. */
  async status(): Promise<Record<string, SourceStatus>> {
    const entries = [...this.#runtime.sources].map(
      async ([name, source]) => [name, await source.status()] as const,
    );
    return Object.fromEntries(await Promise.all(entries));
  }

  /** Whether the source has committed a result or a dead letter for this ID, within its retention. */
  async hasSeen(source: string, id: string): Promise<boolean> {
    return this.#runtime.source(source).inAnyTask((task, part) => isRecorded(task, part, id));
  }

  /** Lets the next message with this ID run as a new one. Tells whether the source had seen it. */
  async forget(source: string, id: string): Promise<boolean> {
    const key = idKey(id);
    const wasSeen = await this.#runtime
      .source(source)
      .inAnyTask((task, part) => forgetRecord(task, part, id));
    this.evict(source, key);
    return wasSeen;
  }
}
