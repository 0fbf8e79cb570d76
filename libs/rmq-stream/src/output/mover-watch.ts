import { randomBytes } from 'node:crypto';
import {
  blockedBy,
  type ConsumerChannel,
  type Delivery,
  type PublisherChannel,
  type Refusal,
} from '../core/broker.js';
import { Fifo } from '../core/fifo.js';
import type { Output } from '../core/message.js';
import { HEADERS } from '../core/names.js';
import { ignore, sleep } from '../core/waiting.js';
import type { Epochs } from './epochs.js';
import { Releaser } from './releaser.js';
import type { SinkGauge } from './sink-gauge.js';
import { canaryFor, STAGING_LIMIT, type StagingQueue } from './staging-queue.js';

/** A canary follows this many outputs. */
const STRIDE = 128;
/** The most that `dead_letter_worker_consumer_prefetch` may let the mover have in hand. Its default is 32. */
const IN_HAND = 1000;
/** How many outputs may wait for the mover. Those in its hand, and the canaries, must fit in the limit too. */
const WINDOW = STAGING_LIMIT - IN_HAND - 56;
const FULL_POLL = 50;
/** A wait that lasts this long is reported in health. */
const REPORT_DELAY_MS = 4000;

/** What the release of outputs is waiting for. */
type Wait =
  | { readonly kind: 'capacity'; readonly since: number }
  /** For the probe message behind `count` outputs. `hasReply` is true once the broker has answered a command sent after its release. */
  | { readonly kind: 'probe'; readonly since: number; readonly count: number; hasReply: boolean };

/**
 * Feeds the broker's mover, and watches it. The mover has 32 outputs in hand, and keeps one that the sink
 * refuses for three minutes or more. So this releases only what the sink has room for, and sends a canary
 * behind the outputs, which arrives unless the mover is blocked.
 */
export class MoverWatch {
  readonly releaser: Releaser;
  /** How many outputs the mover has taken up. It may still have some of an earlier epoch at first. */
  private passed = -Infinity;
  /** By name: how many outputs go before each canary. Nothing while it is on its way into the staging queue. */
  private readonly canaries = new Map<unknown, number | undefined>();
  /** The places of those that wait among the outputs. The release of a later output takes them along. */
  private readonly among = new Fifo<number>();
  /** The place of the last canary that has been released. */
  private marked = -Infinity;
  private sinceCanary = 0;
  private readonly urgent = new Set<unknown>();
  private waiting: Wait | undefined;

  constructor(
    channel: ConsumerChannel,
    private readonly publisher: PublisherChannel,
    private readonly staging: StagingQueue,
    private readonly gauge: SinkGauge,
    private readonly epochs: Epochs,
    private readonly failed: AbortController,
  ) {
    const onStranger = (): void =>
      failed.abort(new Error('outputs of an earlier epoch have come back'));
    this.releaser = new Releaser(
      channel,
      staging.name,
      epochs,
      (it, name) => this.onStaged(it, name),
      onStranger,
    );
  }

  /** What has been observed about a wait that has outlasted `REPORT_DELAY_MS`. */
  get blockedReason(): string | undefined {
    const { waiting, publisher } = this;
    if (!waiting || performance.now() - waiting.since <= REPORT_DELAY_MS) {
      return undefined;
    }
    if (waiting.kind === 'capacity') {
      return 'the sink is full';
    }
    if (publisher.blocked) {
      return blockedBy(publisher.blocked);
    }
    return waiting.hasReply
      ? HELD_BY_BROKER
      : `the broker has not answered for over ${REPORT_DELAY_MS / 1000} s`;
  }

  /** Distinguishes a broker that retains a released probe message from one that cannot be reached. */
  tick(): void {
    const { waiting } = this;
    if (waiting?.kind !== 'probe' || waiting.hasReply || this.marked < waiting.count) {
      return;
    }
    this.releaser.channel.ping().then(() => {
      waiting.hasReply = true;
    }, ignore);
  }

  /** Takes the canaries that the mover delivers. The priority keeps them from an earlier epoch's consumer. */
  async listen(channel: ConsumerChannel): Promise<void> {
    if (this.staging.isFirstForm) return;
    const onArrived = (delivery: Delivery): void => {
      const name = delivery.properties.headers?.[HEADERS.canary];
      this.passed = Math.max(this.passed, this.canaries.get(name) ?? -Infinity);
      this.canaries.delete(name);
      channel.ack(delivery, false);
      this.releaser.changed.notify();
    };
    await channel.consume(this.staging.canaries, STAGING_LIMIT, onArrived, {
      'x-priority': this.epochs.rank,
    });
  }

  /** Puts canaries among outputs that are to be staged. One sent when it is needed would wait behind them all. */
  withCanaries(outputs: readonly Output[]): readonly Output[] {
    if (this.staging.isFirstForm) return outputs;
    const all: Output[] = [];
    for (const output of outputs) {
      if (this.sinceCanary++ === STRIDE) {
        this.sinceCanary = 1;
        all.push(this.newCanary().canary);
      }
      all.push(output);
    }
    return all;
  }

  /** Releases what is decided, until the epoch fails. */
  async run(): Promise<never> {
    const { releaser, gauge } = this;
    const { signal } = this.failed;
    for (;;) {
      await releaser.changed.until(() => releaser.hasDecided, signal);
      const isWatched = !this.staging.isFirstForm;
      const isBounded = isWatched && (await gauge.isBounded());
      if (isWatched) await this.passes(isBounded ? releaser.count : releaser.count + 1 - WINDOW);
      const next = releaser.next(
        isWatched ? Math.min(WINDOW, this.passed + WINDOW - releaser.count) : Infinity,
      );
      if (isWatched && !isBounded)
        await gauge.check(new Set(next.map(({ fields }) => fields.routingKey)));
      const count = isBounded ? await gauge.roomFor(next) : next.length;
      signal.throwIfAborted();
      this.waiting =
        count > 0 ? undefined : (this.waiting ?? { kind: 'capacity', since: performance.now() });
      if (count === 0) await sleep(FULL_POLL, signal);
      else releaser.release(count);
      while (this.among.peek()! < releaser.count)
        this.marked = Math.max(this.marked, this.among.shift()!);
    }
  }

  /** Resolves once the mover has taken up that many outputs. */
  async passes(count: number): Promise<void> {
    if (this.passed >= count || this.staging.isFirstForm) return;
    this.waiting = { kind: 'probe', since: performance.now(), count, hasReply: false };
    if (this.marked < count) this.mark();
    await this.releaser.changed.until(() => this.passed >= count, this.failed.signal);
    this.waiting = undefined;
  }

  /** Sends a canary behind all that has been released. */
  private mark(): void {
    const { name, canary } = this.newCanary();
    this.urgent.add(name);
    void this.publisher.publish(this.staging.name, [canary]).then(([refusal]) => {
      if (refusal) this.failed.abort(new Error(explainStaging(refusal)));
    });
  }

  private newCanary(): { name: string; canary: Output } {
    const name = randomBytes(6).toString('base64url');
    this.canaries.set(name, undefined);
    return { name, canary: canaryFor(this.staging.canaries, name) };
  }

  /** One that this epoch does not know is a filler, or an earlier epoch's. */
  private onStaged(delivery: Delivery, name: unknown): void {
    const { channel, count, size } = this.releaser;
    if (!this.canaries.has(name)) return channel.ack(delivery, false);
    const isUrgent = this.urgent.delete(name);
    this.canaries.set(name, isUrgent ? (this.marked = count) : count + size);
    if (isUrgent) channel.reject(delivery, false);
    else this.among.push(count + size);
  }
}

export const HELD_BY_BROKER =
  'the broker is holding outputs that it has not moved to the sink. If the sink is full or missing, or no binding ' +
  "matches, it tries again every three minutes. If a policy limits the sink's length, set the sink's maxLength";

export function explainStaging({ kind, reason }: Refusal): string {
  return kind === 'full' ? `its staging queue rejects outputs (${reason})` : reason;
}
