import { childOf, onAbort, stopped } from '../core/waiting.js';
import type { RelayLease } from '../output/relay.js';
import type { Halts } from '../processing/work-item.js';

/** The ways in which a session ends, and the signals by which its stages learn of that. */
export class SessionControl implements Halts {
  readonly draining: AbortSignal;
  readonly stopping: AbortSignal;
  readonly abandoned: AbortSignal;
  /** Aborts when the last checkpoint is over. */
  readonly closed: AbortSignal;
  private readonly controllers: Record<keyof Halts | 'closed', AbortController>;
  private loss: { error: unknown } | undefined;

  /** `onLoss` is told at once, since winding down can take as long as a stall does. */
  constructor(
    lease: Pick<RelayLease, 'ended' | 'lost'>,
    private readonly onLoss: (error: unknown) => void,
  ) {
    const closed = childOf(lease.ended);
    const abandoned = childOf(closed.signal);
    const stopping = childOf(abandoned.signal);
    const draining = childOf(stopping.signal);
    this.controllers = { closed, abandoned, stopping, draining };
    [this.closed, this.abandoned] = [closed.signal, abandoned.signal];
    [this.stopping, this.draining] = [stopping.signal, draining.signal];
    onAbort(
      closed.signal,
      onAbort(lease.lost, () => this.lose(lease.lost.reason)),
    );
  }

  /** Running handlers finish, and the rest returns to its queue. */
  readonly stop = (): void => this.controllers.stopping.abort(stopped());

  /** Running handlers are told to stop, and what they still do is dropped. */
  readonly abandon = (): void => this.controllers.abandoned.abort(stopped());

  readonly close = (): void => this.controllers.closed.abort(stopped());

  /** A channel or the lock is gone. */
  readonly lose = (error: unknown): void => {
    if (this.draining.aborted) return;
    this.loss = { error };
    this.onLoss(error);
    this.controllers.draining.abort(error);
  };

  /** A stage has thrown, so its work cannot be seen through. */
  readonly fail = (error: unknown): void => {
    if (this.draining.aborted && error === this.draining.reason) return;
    this.lose(error);
    this.abandon();
  };

  throwIfLost(): void {
    if (this.loss) throw this.loss.error;
  }
}
