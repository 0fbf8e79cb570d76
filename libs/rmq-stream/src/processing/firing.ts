import type { Clock } from '../core/clock.js';
import type { ClosedWindow, FiredTimer } from '../core/context.js';
import { RejectedError, RmqStreamError } from '../core/errors.js';
import { digest } from '../core/text.js';
import { readMoment } from '../state/moment.js';
import { decodeStored } from '../state/storable.js';
import type { StreamTime } from '../state/stream-time.js';
import { StateTransaction } from '../state/transaction.js';
import type { Watermark } from '../state/watermark.js';
import type { Context } from './context.js';
import { refusal } from './failure.js';
import type { Plan } from './plan.js';
import { emitResult } from './return-values.js';
import type { Admitted, WorkItem } from './work-item.js';

/** `version` is that of a window's aggregate. */
export type Firing = FiredTimer | (ClosedWindow<unknown> & { readonly version?: number });

const iso = (time: number): string => new Date(time).toISOString();

/** Puts messages into windows, and fires the timers and windows that have come due. */
export class Firings {
  private count = 0;

  /** `epoch` is a text that no earlier session of this store has had. */
  constructor(
    private readonly plan: Plan,
    private readonly time: StreamTime,
    private readonly watermark: Watermark | undefined,
    private readonly clock: Clock,
    private readonly epoch: string,
  ) {}

  admit(key: string): Admitted {
    const id = digest(`${this.epoch}.${this.count++}`, 22);
    return { handler: this.plan.timerHandler, key, id, digest: id };
  }

  addToWindow(item: WorkItem, context: Context, value: unknown): void {
    const windows = this.plan.windows!;
    const { watermark } = this;
    const time = watermark ? this.eventTime(value) : this.time.now();
    if (watermark && windows.isLate(time, this.time.now())) {
      const { late } = windows.config;
      if (late !== undefined) return context.emit(late, value);
      context.failure = refusal(
        'late',
        `The message's time is ${iso(time)}, and the watermark has reached ${iso(this.time.now())}. ` +
          'Raise window.grace, or name a sink in window.late.',
      );
      return;
    }
    let uses = 0;
    windows.add(context.openState(), time, () => (uses++ ? item.value(this.plan.decode) : value));
    watermark?.observe(time, this.clock.now());
  }

  /** Runs the method for the key's earliest due timer or window, or for a replayed one. */
  fire(item: WorkItem, context: Context): Promise<void> | undefined {
    const { call, onTimer, config } = item.handler!;
    const { windows } = this.plan;
    const firing = item.isDue
      ? this.take(context.openState(), item)
      : decodeStored<Firing>(item.record.message.body);
    if (!firing) return undefined;
    if ('name' in firing) {
      if (onTimer) return emitResult(onTimer(firing, context), context, config.sink);
    } else if (windows) {
      const { key, start, end, value, version } = firing;
      const closed = { key, start, end, value: windows.aggregateOf([start, end, value, version]) };
      return emitResult(call(closed, context), context, config.sink);
    }
    throw new RmqStreamError(
      'INVALID_USE',
      'A stored timer or window is due, but no handler takes it any more.',
    );
  }

  /** The key's state without the firing that failed, so that it does not fire for ever. */
  without(item: WorkItem): { firing: Firing | undefined; state: StateTransaction } {
    const transaction = new StateTransaction(
      item.state!.value,
      item.handler!.policy,
      this.clock.now(),
    );
    return { firing: this.take(transaction, item), state: transaction };
  }

  private take(transaction: StateTransaction, { key = '', record }: WorkItem): Firing | undefined {
    const window = transaction.takeWindow(this.time);
    if (!window) return transaction.takeTimer(key, record.dueBy!);
    const [start, end, value, version] = window;
    return { key, start, end, value, ...(version && { version }) };
  }

  private eventTime(value: unknown): number {
    const { time, maxAhead } = this.plan.windows!.config;
    const now = this.clock.now();
    const ms = readMoment(time!(value), now);
    if (typeof ms === 'string') throw new RejectedError('invalid', `window.time gave ${ms}.`);
    if (ms <= now + maxAhead) return ms;
    throw new RejectedError(
      'invalid',
      `The message's time, ${iso(ms)}, is further in the future than window.maxAhead allows.`,
    );
  }
}
