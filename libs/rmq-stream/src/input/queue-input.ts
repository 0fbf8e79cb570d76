import type { OutboxEntry } from '../checkpoint/outbox.js';
import type { Delivery } from '../core/broker.js';
import { LIMITS } from '../core/limits.js';
import type { IncomingMessage } from '../core/message.js';
import { ignore } from '../core/waiting.js';
import { type Arrival, recordsOf } from '../processing/record.js';
import { settledDepth } from '../topology/browse.js';
import { ensureQueue, KEEPING } from '../topology/ensure.js';
import { BrokerInput, type Consuming } from './broker-input.js';
import type { Consumer } from './consumer.js';
import type { HoldingQueue } from './holding-queue.js';
import { arrivalOf, type Emit, messageOf, openMessage } from './input.js';
import { identityOf } from './probation.js';
import { MOVE_AT, redeliveriesOf } from './source-queue.js';
import type { HeldMessage } from './wrapping.js';

/** How often a competing replica looks for what another has left in the holding queue. */
const HOLDING_POLL = 3000;
const LONE_POLLS = 20;
/** The most that is moved at once when it is not known how many messages were redelivered. */
const UNKNOWN_BATCH = 1000;

/** The holding queue, and the way into it. */
export interface Holding {
  readonly queue: HoldingQueue;
  /** Whether other replicas may put messages there. */
  readonly isShared: boolean;
  publish(entry: OutboxEntry): Promise<void>;
}

/**
 * Reads a classic or quorum queue. Redelivered messages that are near the queue's delivery limit, or
 * that a crash loop keeps returning, are first moved to the holding queue, which is read before the source.
 */
export class QueueInput extends BrokerInput {
  private onHeld: (() => void) | undefined;
  private sincePoll = 0;
  private polls = 0;

  constructor(
    parts: Consuming,
    private readonly holding: Holding,
  ) {
    super(parts);
  }

  async run(emit: Emit): Promise<void> {
    await this.parts.probation.begin();
    do while (await this.readHolding(emit));
    while (await this.readSource(emit));
  }

  async backlog(): Promise<number> {
    const { consumer } = this;
    if (!this.isFlowing) return Infinity;
    await consumer!.channel.ping();
    const found = await this.parts.queue.inspect();
    await consumer!.channel.ping();
    return found && this.isFlowing ? found.messages + consumer!.waiting : Infinity;
  }

  override tick(elapsed: number): void {
    super.tick(elapsed);
    if (!this.holding.isShared || (this.sincePoll += elapsed) < HOLDING_POLL) return;
    this.sincePoll = 0;
    this.pollHolding().catch(ignore);
  }

  /** The broker logs an error for each look at a missing queue, so a replica with no company seldom looks. */
  private async pollHolding(): Promise<void> {
    const { broker } = this.parts.queue;
    const { queue } = this.holding;
    if (!queue.isKnown && ((await this.parts.queue.inspect())?.consumers ?? 0) > 1)
      await ensureQueue(broker, queue.name, undefined, KEEPING);
    else if (!queue.isKnown && ++this.polls % LONE_POLLS !== 0) return;
    const found = await broker.inspectQueue(queue.name);
    queue.isKnown = found !== undefined;
    if (found?.messages) this.onHeld?.();
  }

  /** Takes all of the holding queue at once, which keeps its order. False if it is empty. */
  private async readHolding(emit: Emit): Promise<boolean> {
    const { queue, probation, halts } = this.parts;
    const { name } = this.holding.queue;
    await this.consumer?.acknowledged(halts.draining);
    await this.closeConsumer();
    const depth = Math.min(
      await this.holding.queue.depth(queue.broker, halts.draining),
      LIMITS.prefetch,
    );
    if (depth === 0) return false;
    await probation.begin();
    const { isCrashLoop } = probation;
    const consumer = await this.openConsumer(name);
    const unwrap = (delivery: Delivery): HeldMessage => this.holding.queue.unwrap(delivery);
    const batch = await probation.guard('holding', async (crashes) => {
      await consumer.start(depth);
      const taken = await consumer.gather(depth, halts.draining);
      // A policy may give this queue a delivery limit too, and a move starts the count again.
      const isWorn = taken.some((it) => redeliveriesOf(it) >= MOVE_AT);
      const isUnmarked = isCrashLoop && !taken.every((it) => unwrap(it).isSuspect);
      if (crashes > 0 || taken.length < depth || !(isWorn || isUnmarked)) return taken;
      const marked = (it: Delivery): HeldMessage => ({
        ...unwrap(it),
        ...(isCrashLoop && { isSuspect: true }),
      });
      // The consumer is full. It is cancelled only once its messages are copied, so that none can be stranded.
      await this.holding.publish(this.holding.queue.entryFor(taken.map(marked)));
      await consumer.cancel();
      this.acknowledgeAll(taken);
      return [];
    });
    this.onStarted();
    for (let rest = batch, left = batch.length && depth; rest.length > 0;) {
      for (const delivery of rest) {
        const { message, isSuspect } = unwrap(delivery);
        const arrival = this.arrivalOf(delivery, message, true);
        if (!isSuspect && !isCrashLoop) emit(probation.watch(arrival));
        else
          for (const record of recordsOf(arrival))
            await probation.isolate(record, identityOf(record), emit);
      }
      rest = (left -= rest.length) > 0 ? await consumer.gather(1, halts.draining) : [];
    }
    return true;
  }

  /** Tells whether to look at the holding queue and read on. */
  private async readSource(emit: Emit): Promise<boolean> {
    const { queue, probation, halts } = this.parts;
    // The last consumer's messages come first, and its channel may still be closing.
    if (!this.holding.isShared) await settledDepth(queue.broker, queue.name, halts.draining);
    const { messages = 0, consumers = 0 } = (await queue.inspect()) ?? {};

    const size = await this.firstPrefetch(messages > 0, consumers > 0);
    const consumer = await this.openConsumer(queue.name);
    if ((await queue.getType()) !== 'classic') {
      consumer.observer = queue.monitor?.createObserver(queue, consumers + 1);
    }
    const redelivered = Math.min(messages, size > 1 ? size : UNKNOWN_BATCH);
    const first =
      messages > 0
        ? await this.takeFirst(consumer, size, redelivered)
        : await consumer.start(size).then(() => []);
    if (!first) return true;
    this.onStarted();
    if (!first[0]?.fields.redelivered) probation.pass();
    this.emitAll(first, emit, redeliveriesOf);

    let endangered: Delivery[] = [];
    const givesBack = await this.flow(async (signal) => {
      const held = new Promise<void>((resolve) => (this.onHeld = resolve));
      const reading = async (): Promise<void> => {
        for (;;) {
          const batch = await consumer.next(signal);
          // Another replica has died or stopped with these in hand.
          const returned = batch.filter((it) => ownRedeliveriesOf(it) > 0);
          endangered = batch;
          if (returned.length > 0 && (await this.mustMove(returned))) return;
          signal.throwIfAborted();
          endangered = [];
          this.emitAll(batch, emit, ownRedeliveriesOf);
        }
      };
      await Promise.race([held, reading()]);
    });
    if (givesBack) return false;
    await consumer.cancel();
    await this.move([...endangered, ...consumer.take()], (it) => this.setAside(it));
    return true;
  }

  /** Gives the first deliveries, or nothing if they had to be moved. */
  private takeFirst(
    consumer: Consumer,
    size: number,
    redelivered: number,
  ): Promise<Delivery[] | undefined> {
    const { queue, probation, halts } = this.parts;
    return probation.guard('move', async (crashes) => {
      // If taking them is what kills, each try costs one message a redelivery, and not all of them.
      const isRisky = crashes > 0 && crashes >= (await queue.deliveryLimit()) / 4;
      // Each delivery counts towards the limit, so a stop takes none, or waits for their move.
      halts.draining.throwIfAborted();
      await consumer.start(isRisky ? 1 : size);
      let batch = await consumer.gather(Math.min(consumer.size, redelivered), halts.abandoned);
      if (!batch[0]?.fields.redelivered || !(await this.mustMove(batch))) return batch;
      for (
        let left = redelivered;
        (left -= batch.length) > 0 && batch.at(-1)?.fields.redelivered;
      ) {
        await this.move(batch, (it) => this.setAside(it));
        batch = await consumer.gather(1, halts.abandoned);
      }
      await consumer.cancel();
      await this.move([...batch, ...consumer.take()], (it) => this.setAside(it));
      return undefined;
    });
  }

  private async mustMove(redelivered: readonly Delivery[]): Promise<boolean> {
    const { queue, probation } = this.parts;
    await probation.begin();
    return probation.isCrashLoop || queue.endangers(redelivered);
  }

  private setAside(delivery: Delivery): HeldMessage {
    return { message: messageOf(delivery), isSuspect: this.parts.probation.isCrashLoop };
  }

  /** A stop waits for this, and a crash in the middle of it only repeats some of the messages. */
  private async move(batch: Delivery[], open: (delivery: Delivery) => HeldMessage): Promise<void> {
    if (batch.length > 0) await this.holding.publish(this.holding.queue.entryFor(batch.map(open)));
    this.acknowledgeAll(batch);
  }

  private acknowledgeAll(batch: readonly Delivery[]): void {
    for (const delivery of batch) this.consumer!.receiptFor(delivery, 1).settle();
  }

  private emitAll(
    batch: readonly Delivery[],
    emit: Emit,
    count: (delivery: Delivery) => number,
  ): void {
    const { probation } = this.parts;
    for (const delivery of batch)
      emit(probation.watch(this.arrivalOf(delivery, messageOf(delivery), count(delivery) > 0)));
  }

  private arrivalOf(delivery: Delivery, whole: IncomingMessage, isReturned: boolean): Arrival {
    const { member, queue, prefetch } = this.parts;
    const opened = openMessage(whole, queue.name);
    const receipt = this.consumer!.receiptFor(delivery, opened.records?.size ?? 1, prefetch);
    this.emitted++;
    return arrivalOf(opened, member, receipt, isReturned);
  }
}

/** Before 4.3, a message that a quorum queue has dead-lettered arrives as redelivered, with that queue's count. */
function ownRedeliveriesOf(delivery: Delivery): number {
  const count = redeliveriesOf(delivery);
  return count === 1 && delivery.properties.headers?.['x-death'] ? 0 : count;
}
