import type { Journal } from '../checkpoint/journal.js';
import { KEYS } from '../checkpoint/keys.js';
import type { Clock } from '../core/clock.js';
import { sleep, whenAborted } from '../core/waiting.js';
import type { CaughtUp } from '../processing/lookups.js';
import { BacklogBarrier } from './backlog-barrier.js';
import type { Input, MessageInput } from './input.js';

/** How often the owner of a state says how far it has come, for replicas that start later. */
const EVERY = 1000;

/** Records in the store up to which time all that was queued for a named state has been committed. */
export class CatchUp implements Input {
  readonly isIdle = true;

  /** `writer` names this process. Only a store that replicas share needs the record to be renewed. */
  constructor(
    private readonly inputs: readonly MessageInput[],
    private readonly journal: Journal,
    private readonly writer: string,
    private readonly isShared: boolean,
    private readonly clock: Clock,
    private readonly draining: AbortSignal,
  ) {}

  async run(): Promise<void> {
    const { inputs, draining } = this;
    const barriers = inputs.map((it) => new BacklogBarrier(it, this.clock));
    do {
      const time = this.clock.now();
      await Promise.all(
        barriers.map((it, at) =>
          it.pass(time, draining).then(() => inputs[at]!.acknowledgedSoFar(draining)),
        ),
      );
      await this.journal.put({ [KEYS.caughtUp]: { time, writer: this.writer } satisfies CaughtUp });
      await (this.isShared ? sleep(EVERY, draining) : whenAborted(draining));
    } while (!draining.aborted);
  }

  tick(): void {}

  close(): Promise<void> {
    return Promise.resolve();
  }
}
