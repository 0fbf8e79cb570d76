import { KEYS } from '../checkpoint/keys.js';
import type { Write } from '../checkpoint/outcome.js';
import type { Clock } from '../core/clock.js';
import {
  type AddressedOutput,
  DELAY_SINK,
  type Destination,
  ownQueue,
  PERSISTENT,
} from '../core/message.js';
import { HEADERS, names } from '../core/names.js';
import { type Sealed, StateTransaction } from '../state/transaction.js';
import type { Plan } from './plan.js';
import { encodeWaiting, getDueTime, type WaitingMessage } from './waiting-message.js';
import { NOTHING, type WorkItem } from './work-item.js';

/** A wait that an error names is made of these, doubled as often as needed, so that few queues serve all. */
const SHORTEST_HOP = 125;
/** Every such delay up to the broker's longest TTL, which is ten years. */
export const HOP_DELAYS_MS = Array.from({ length: 32 }, (_, index) => SHORTEST_HOP * 2 ** index);
/** The broker's clock and this one need not tick alike. */
const TOLERANCE = 10;

/** What setting a message aside adds to a checkpoint. */
export interface Deferral {
  readonly outputs: readonly AddressedOutput[];
  readonly writes: readonly Write[];
  readonly sealed: Sealed | undefined;
}

/**
 * Sets messages aside for a delayed retry. One without a key waits in the broker. One with a key
 * waits in the store, at the head of a line that the key's later messages join.
 */
export class Deferrals {
  private readonly destinations = new Map<number, Destination>();

  constructor(
    private readonly plan: Plan,
    private readonly scope: string,
    private readonly clock: Clock,
  ) {}

  /** The queues that it has put messages in. */
  get queues(): string[] {
    return [...this.destinations.values()].map(({ queue }) => queue!);
  }

  /** Whether it came from a look at the store that later outcomes have overtaken. */
  isStale(item: WorkItem): boolean {
    if (!this.plan.waitsInStore || !item.state) return false;
    const { wait, dueBy = 0 } = item.record;
    if (!wait?.line && !item.isDue) return false;
    const { line } = this.open(item);
    return wait?.line ? line?.[0] !== wait.line.index || line[2] > dueBy : line !== undefined;
  }

  /** Whether its key has a line, or it has come back from the broker before its time. */
  mustWait(item: WorkItem): boolean {
    const { wait } = item.record;
    if (wait?.line) return false;
    const now = this.clock.now();
    if (wait && getDueTime(wait, now) > now + TOLERANCE) return true;
    return (
      this.plan.waitsInStore &&
      item.state?.value !== undefined &&
      this.open(item).line !== undefined
    );
  }

  /** `state` is the key's, if it has been changed already. */
  defer(
    item: WorkItem,
    waiting: WaitingMessage,
    listed: boolean,
    state = item.state && this.open(item),
  ): Deferral {
    const scoped = { ...waiting, wait: { ...waiting.wait, scope: this.scope } };
    if (!this.plan.waitsInStore || !state) {
      return { outputs: [this.delayed(scoped, listed, item)], writes: NOTHING, sealed: undefined };
    }
    const bytes = encodeWaiting(scoped);
    const { dueAt } = waiting.wait;
    const [first, next, lineDue] = state.line ?? [0, 0, dueAt];
    const isHead = item.record.wait?.line !== undefined;
    state.line = isHead ? [first, next, dueAt] : [first, next + 1, lineDue];
    return {
      outputs: NOTHING,
      writes: [[KEYS.waiting(item.key!, isHead ? first : next), bytes]],
      sealed: state.seal(),
    };
  }

  /** Takes an item that has ended off the head of its line. `after` is what its handler has made of the state. */
  advance(item: WorkItem, after: Sealed | undefined): Omit<Deferral, 'outputs'> {
    const state = this.open(item, after);
    const [first, next] = state.line!;
    state.line = first + 1 < next ? [first + 1, next, 0] : undefined;
    const sealed = state.seal();
    return {
      writes: [[KEYS.waiting(item.key!, first), undefined]],
      sealed: { ...sealed, wasDue: (after ?? sealed).wasDue },
    };
  }

  open({ state, handler }: WorkItem, after?: Sealed): StateTransaction {
    return new StateTransaction(
      (after ?? { bytes: state!.value }).bytes,
      (handler ?? this.plan.timerHandler).policy,
      this.clock.now(),
    );
  }

  /** `listed` says that the wait is one of `retry.delayed`, which has a queue of its own. */
  private delayed(
    waiting: WaitingMessage,
    listed: boolean,
    { handler }: WorkItem,
  ): AddressedOutput {
    const { wait } = waiting;
    const delayMs = wait.dueAt - this.clock.now();
    const hops = Math.max(1, delayMs / SHORTEST_HOP);
    const ms = listed
      ? handler!.config.retry.delayed![wait.round - 1]!
      : SHORTEST_HOP * 2 ** Math.floor(Math.log2(hops));
    const remainingMs = Math.max(0, delayMs - ms);
    const body = encodeWaiting({ ...waiting, wait: { ...wait, remainingMs } });
    const routingKey = names.delay(this.scope, ms);
    if (!this.destinations.has(ms))
      this.destinations.set(ms, {
        ...ownQueue(DELAY_SINK, this.plan.source.connection, routingKey),
        delay: { ms, then: names.retry(this.scope) },
      });
    const properties = { deliveryMode: PERSISTENT, headers: { [HEADERS.waiting]: true } };
    return { destination: this.destinations.get(ms)!, routingKey, body, properties };
  }
}
