import type { ChannelHook } from '../core/broker.js';
import type { Cancel } from '../core/clock.js';
import { childOf, ignore, onAbort, stopped } from '../core/waiting.js';
import type { Halts } from '../processing/work-item.js';
import { Consumer, type Resizing } from './consumer.js';
import type { Emit, MessageInput } from './input.js';
import type { PrefetchRecord } from './prefetch-record.js';
import type { Prefetch } from './prefetch.js';
import type { Probation } from './probation.js';
import type { SourceQueue } from './source-queue.js';

/** After this long with nothing delivered or held, no delivery is taken to be on its way. */
const QUIET_AFTER = 1500;

/** What it takes to consume a source's queue or stream. */
export interface Consuming {
  readonly member: number;
  readonly queue: SourceQueue;
  readonly hook: ChannelHook | undefined;
  readonly prefetch: Prefetch;
  readonly record: PrefetchRecord;
  readonly probation: Probation;
  readonly halts: Halts;
  /** Told at once when a channel is lost, whatever the input is waiting for. */
  readonly onLoss: (error: unknown) => void;
}

/** What reading a queue and reading a stream have in common: one channel at a time, with a prefetch that adapts. */
export abstract class BrokerInput implements MessageInput {
  emitted = 0;
  isFlowing = false;
  protected onStarted!: () => void;
  readonly started = new Promise<void>((resolve) => (this.onStarted = resolve));
  protected consumer: Consumer | undefined;
  private unlink: Cancel | undefined;
  private quietFor = 0;
  private emittedAtTick = 0;

  constructor(protected readonly parts: Consuming) {}

  get inFlight(): number {
    return this.consumer?.held ?? 0;
  }

  get isIdle(): boolean {
    return this.isFlowing && this.consumer!.waiting === 0;
  }

  async acknowledgedSoFar(signal: AbortSignal): Promise<void> {
    await this.consumer?.acknowledgedSoFar(signal);
  }

  abstract run(emit: Emit): Promise<void>;

  abstract backlog(): Promise<number>;

  tick(elapsed: number): void {
    const isQuiet = this.isFlowing && this.inFlight === 0 && this.emitted === this.emittedAtTick;
    this.quietFor = isQuiet ? this.quietFor + elapsed : 0;
    this.emittedAtTick = this.emitted;
    if (isQuiet) this.parts.probation.pass();
    this.parts.prefetch.review();
    this.consumer?.tick();
  }

  async close(): Promise<void> {
    const { probation, record } = this.parts;
    probation.close();
    // With nothing to be redelivered, the next start can look at one message before it takes many.
    const isEmpty =
      this.quietFor >= QUIET_AFTER && this.inFlight === 0 && this.emitted === this.emittedAtTick;
    if (isEmpty && !this.consumer?.channel.lost.aborted) record.write(undefined).catch(ignore);
    await this.closeConsumer();
  }

  protected async openConsumer(
    queue: string,
    args?: () => Record<string, unknown>,
  ): Promise<Consumer> {
    const { halts, hook, onLoss } = this.parts;
    await this.closeConsumer();
    const channel = await this.parts.queue.broker.openConsumer(hook);
    if (halts.draining.aborted) await channel.close();
    halts.draining.throwIfAborted();
    this.unlink = onAbort(channel.lost, () => onLoss(channel.lost.reason));
    return (this.consumer = new Consumer(channel, queue, args));
  }

  /** Chooses the first prefetch, and resolves once the next owner would know of it. */
  protected async firstPrefetch(hasBacklog: boolean, isShared: boolean): Promise<number> {
    const { prefetch, record, queue } = this.parts;
    const isPinned = await queue.hasSingleActiveConsumer();
    const size = prefetch.open(await record.read(), hasBacklog || isShared, isPinned);
    await record.write(size);
    return size;
  }

  /**
   * Runs `read` while the prefetch adapts, until `read` returns or the signal that it gets aborts.
   * Tells whether what is held should go back to the queue.
   */
  protected async flow(read: (signal: AbortSignal) => Promise<void>): Promise<boolean> {
    const { queue, prefetch, record, halts } = this.parts;
    const resizing: Resizing = {
      isDelicate: (await queue.deliveryLimit()) < Infinity,
      hasCompany: async () => {
        // Unless it is a classic queue, the count includes this cancelled consumer.
        const ownCount = (await queue.getType()) === 'classic' ? 0 : 1;
        return ((await queue.inspect())?.consumers ?? 0) > ownCount;
      },
      remember: (capacity) => record.write(capacity),
    };
    const over = childOf(halts.draining);
    this.isFlowing = true;
    const adapting = this.consumer!.adapt(prefetch, resizing, over.signal).then(() => true);
    try {
      const givesBack = await Promise.race([adapting, read(over.signal).then(() => false)]);
      if (givesBack) await record.write(undefined);
      return givesBack;
    } finally {
      over.abort(stopped());
      this.isFlowing = false;
      await adapting.catch(ignore);
    }
  }

  protected async closeConsumer(): Promise<void> {
    this.unlink?.();
    await this.consumer?.close();
  }
}
