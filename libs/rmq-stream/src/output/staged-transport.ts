import type { Outbox } from '../checkpoint/outbox.js';
import type { ConsumerChannel, PublisherChannel, Refusal } from '../core/broker.js';
import { Condition } from '../core/condition.js';
import type { HealthReporter } from '../core/health.js';
import { MIB } from '../core/limits.js';
import type { Destination, Output } from '../core/message.js';
import { queuesOf } from '../core/names.js';
import { describe, quote } from '../core/text.js';
import { abortable, childOf, ignore, onAbort, sleep } from '../core/waiting.js';
import { settledDepth } from '../topology/browse.js';
import type { Epochs } from './epochs.js';
import { explainStaging, HELD_BY_BROKER, MoverWatch } from './mover-watch.js';
import { PendingCountSchedule, runCheckSequentially } from './pending-count-schedule.js';
import { SinkGauge } from './sink-gauge.js';
import type { StagingQueue } from './staging-queue.js';
import type { Target } from './targets.js';
import { cannotDeliver, type Link, type Transport } from './writer.js';

/** Staging waits while this much is staged and not released, and that holds the input back. */
const BACKLOG = { outputs: 3000, bytes: 32 * MIB };
/** The dead-letter worker settles an output shortly after it has delivered it. So a pending output counts only if it outlasts these waits. */
const CONFIRMATION_DELAYS_MS = [100, 500, 1500];

interface Epoch {
  readonly watch: MoverWatch;
  readonly publisher: PublisherChannel;
  readonly failed: AbortController;
  /** Resolves when the entries so far are decided or have failed. */
  previous: Promise<unknown>;
  /** Resolves when they have been handed to the publisher, and no census is under way. */
  sent: Promise<unknown>;
  /** How many outputs had been released at the last census that found the mover empty. */
  clearAt: number;
  /** Set once the consumer is cancelled for good, after which no check may start. */
  isFinished: boolean;
}

/**
 * Delivers each output once, by a two-phase commit: prepare in the staging queue, decide in the
 * store, release in the broker. Each link is one epoch, and starts as it would after a crash.
 */
export class StagedTransport implements Transport {
  readonly destination: Destination;
  readonly staysOpen = true;
  readonly grace = 3000;
  /** Decided entries that are still in the outbox, in case the staging queue disappears. */
  private readonly kept = new Set<number>();
  private readonly gauge: SinkGauge;
  private epoch: Epoch | undefined;
  private lingering = 0;
  private readonly schedule = new PendingCountSchedule();
  /** The pending-count check that is queued or running. */
  private pendingCheck: Promise<boolean> | undefined;
  private sinkRepair: Promise<void> | undefined;
  private readonly opened = new Condition();

  constructor(
    private readonly target: Target,
    private readonly staging: StagingQueue,
    private readonly epochs: Epochs,
    private readonly outbox: Outbox,
    private readonly health: HealthReporter,
    private readonly ended: AbortSignal,
  ) {
    this.destination = target.destination;
    this.gauge = new SinkGauge(target, staging);
  }

  /** Why outputs that were decided have not arrived. */
  get obstacle(): string | undefined {
    const pendingReason = this.schedule.hasPendingOutputs ? HELD_BY_BROKER : undefined;
    const reason = this.epoch?.watch.blockedReason ?? pendingReason;
    return reason && cannotDeliver(this.destination, reason);
  }

  /** Outputs that are staged and not released. */
  get backlog(): number {
    return this.epoch?.watch.releaser.size ?? 0;
  }

  /** Whether it will forget this entry itself, once that has left the staging queue. */
  keeps(sequence: number): boolean {
    return this.kept.has(sequence);
  }

  /** Call for the whole outbox of an earlier owner, before the first link. False if the entry must be sent. */
  inherit(sequence: number): boolean {
    return sequence <= this.epochs.through && !!this.kept.add(sequence);
  }

  async open(): Promise<Link> {
    const broker = this.target.broker();
    const leftovers = await this.prepareQueues();
    const publisher = await broker.openPublisher(this.target.sink?.setupChannel);
    const failed = childOf(this.ended, publisher.lost);
    const channels: Pick<ConsumerChannel, 'close'>[] = [publisher];
    const close = async (): Promise<void> => {
      failed.abort();
      [this.epoch, this.lingering] = [undefined, 0];
      await Promise.all(channels.map((it) => it.close()));
    };
    const consumer = async (): Promise<ConsumerChannel> => {
      const channel = await broker.openConsumer();
      channels.push(channel);
      onAbort(channel.lost, () => failed.abort(channel.lost.reason));
      return channel;
    };
    try {
      const { staging, gauge, epochs } = this;
      const watch = new MoverWatch(await consumer(), publisher, staging, gauge, epochs, failed);
      await watch.listen(await consumer());
      await watch.releaser.consume(leftovers);
      await this.epochs.begin();
      watch.releaser.open();
      watch.run().catch((error: unknown) => failed.abort(error));

      const epoch: Epoch = {
        watch,
        publisher,
        failed,
        previous: Promise.resolve(),
        sent: Promise.resolve(),
        clearAt: -1,
        isFinished: false,
      };
      this.epoch = epoch;
      for (const sequence of [...this.kept].filter((it) => it > this.epochs.through))
        await this.stage(epoch, await this.outbox.read(sequence), sequence);
      failed.signal.throwIfAborted();
      this.opened.notify();
      return {
        lost: failed.signal,
        get blocked() {
          return publisher.blocked;
        },
        send: (outputs, sequence) => this.stage(epoch, outputs, sequence),
        close,
      };
    } catch (error) {
      await close();
      throw error;
    }
  }

  /** Forgets the entries whose release the broker has had for a tick, and checks that they have arrived. */
  tick(): void {
    const { epoch } = this;
    const through = this.lingering;
    this.lingering = epoch?.watch.releaser.released ?? 0;
    this.forget(through).catch(ignore);
    if (!epoch) return;
    epoch.watch.tick();
    if (this.obstacle) {
      this.sinkRepair ??= this.recreateMissingSink().finally(() => (this.sinkRepair = undefined));
    }
    if (this.schedule.tick(epoch.watch.releaser.count, epoch.clearAt)) {
      void this.requestCheck();
    }
  }

  /** Whether every output that was decided is in the sink. */
  async hasArrived(): Promise<boolean> {
    const { epoch } = this;
    const releaser = epoch?.watch.releaser;
    if (!epoch || releaser!.released < this.epochs.through) return false;
    await this.forget(releaser!.released);
    if (epoch.clearAt === releaser!.count) return true;
    if (this.schedule.hasPendingOutputs && !this.schedule.hasIntervalPassed) {
      return false;
    }
    return this.requestCheck();
  }

  /**
   * Stops releasing. Returns true if the staging queue is empty, with nothing held by an earlier
   * consumer, and the last pending-count check covers every released output.
   */
  async finish(): Promise<boolean> {
    await this.opened.until(() => this.epoch !== undefined, this.ended);
    const { epoch } = this;
    const { releaser } = epoch!.watch;
    await this.allReleased(epoch!);
    epoch!.isFinished = true;
    // This includes a pending-count check that has started.
    await epoch!.sent;
    await this.forget(releaser.released);
    const found = await this.staging.inspect();
    await releaser.channel.cancel();
    const isChecked = this.epoch === epoch && epoch!.clearAt === releaser.count;
    return isChecked && found?.messages === 0 && found.consumers === 1;
  }

  /** The broker holds the outputs for a deleted sink until it exists again, and no later output may come to create it. */
  private async recreateMissingSink(): Promise<void> {
    const { queue, partitions } = this.destination;
    const queues = queue === undefined ? [] : queuesOf(queue, partitions);
    await this.gauge
      .check(queues)
      .catch(() => this.target.ensure())
      .catch(ignore);
  }

  private allReleased({ watch: { releaser }, failed }: Epoch): Promise<void> {
    return releaser.changed.until(() => releaser.released >= this.epochs.through, failed.signal);
  }

  /** Queues a pending-count check, and returns true if it finds every released output delivered. */
  private requestCheck(): Promise<boolean> {
    const startCheck = (): Promise<boolean> => {
      const { epoch } = this;
      if (!epoch || epoch.isFinished) {
        return Promise.resolve(false);
      }
      const result = this.checkPendingCount(epoch).catch((error: unknown) => {
        epoch.failed.abort(error);
        return false;
      });
      epoch.sent = result;
      return result;
    };
    this.pendingCheck ??= runCheckSequentially(this.target.broker(), startCheck).finally(() => {
      this.pendingCheck = undefined;
    });
    return this.pendingCheck;
  }

  /** A probe message passes up to 31 outputs that the dead-letter worker retains, so only a count finds those. Staging waits meanwhile. */
  private async checkPendingCount(epoch: Epoch): Promise<boolean> {
    const { watch, failed, previous, sent } = epoch;
    await Promise.all([sent, previous]);
    await this.allReleased(epoch);
    await watch.passes(watch.releaser.count);
    let isClear = await this.fillStagingQueue(epoch);
    if (isClear === undefined) {
      // Another consumer, such as one that keeps the queue from expiring, may have been there for a moment.
      isClear = await this.fillStagingQueue(epoch);
    }
    // Pending outputs count until a conclusive result shows none.
    isClear ??= this.schedule.hasPendingOutputs ? false : undefined;
    // A recheck waits once too, or the probe that has just passed would count as a pending output.
    const delaysMs = CONFIRMATION_DELAYS_MS.slice(
      0,
      this.schedule.hasPendingOutputs ? 1 : undefined,
    );
    for (const delayMs of delaysMs) {
      if (isClear !== false) {
        break;
      }
      await sleep(delayMs, failed.signal);
      isClear = (await this.fillStagingQueue(epoch)) ?? false;
    }
    // An inconclusive check may have missed outputs, and a first-form queue may outlast this one.
    const needsRecheck = isClear === undefined || this.staging.isFirstForm;
    this.schedule.recordResult(isClear === false, needsRecheck);
    if (isClear === false) {
      return false;
    }
    epoch.clearAt = watch.releaser.count;
    if (this.staging.isFirstForm && isClear) {
      await this.replaceQueue(epoch);
    }
    return true;
  }

  /** Returns the result of `StagingQueue.isClear`, once the consumer has discarded the padding messages. */
  private async fillStagingQueue({ watch, failed }: Epoch): Promise<boolean | undefined> {
    const { releaser } = watch;
    await releaser.channel.cancel();
    const isClear = await abortable(this.staging.isClear(), failed.signal);
    await releaser.consume((await this.staging.inspect())?.messages ?? 0);
    return isClear;
  }

  /** The next link makes it anew, in the form that can be watched. */
  private async replaceQueue({ watch, failed }: Epoch): Promise<void> {
    await this.forget(watch.releaser.released);
    await this.epochs.decide(this.epochs.through);
    if (this.kept.size > 0) return;
    await this.staging.delete();
    failed.abort(new Error('its staging queue is being replaced'));
  }

  private async forget(through: number): Promise<void> {
    const { epoch } = this;
    const released = [...this.kept].filter((sequence) => sequence <= through);
    if (!epoch || released.length === 0) return;
    await epoch.watch.releaser.channel.ping();
    if (this.epoch !== epoch) return;
    for (const sequence of released) if (this.kept.delete(sequence)) this.outbox.forget(sequence);
  }

  /** Gives the number of messages that earlier epochs left in the staging queue. */
  private async prepareQueues(): Promise<number> {
    const { name } = this.staging;
    this.gauge.reset();
    await this.target.ensure();
    const found = await this.staging.inspect();
    if (!found && this.kept.size > 0) {
      const text = `${quote(name)} has disappeared. Its last outputs are sent again, and may repeat`;
      this.health.notice('staging', text);
      // The store is told first: after a crash, a queue that exists is taken to hold the outputs.
      await this.epochs.begin(0);
    }
    await this.staging.ensure();
    return found?.consumers
      ? settledDepth(this.target.broker(), name, this.ended)
      : (found?.messages ?? 0);
  }

  /** An entry is staged whole or not at all, and one that fails ends the epoch. */
  private stage(epoch: Epoch, outputs: readonly Output[], sequence: number): Promise<Refusal[]> {
    const { watch, publisher, failed, previous } = epoch;
    const { releaser } = watch;
    const stamped = this.staging.stamp(outputs, this.epochs.current, sequence);
    const hasRoom = (): boolean =>
      releaser.size < BACKLOG.outputs && releaser.heldBytes < BACKLOG.bytes;
    const turn = (epoch.sent = epoch.sent
      .then(() => releaser.changed.until(hasRoom, failed.signal))
      .catch(ignore));
    const exists = this.gauge
      .check(new Set(outputs.map((it) => it.routingKey)))
      .catch((error: unknown) => failed.abort(error));
    const published = turn.then(() =>
      failed.signal.aborted
        ? []
        : publisher.publish(this.staging.name, watch.withCanaries(stamped)),
    );

    const prepared = Promise.all([published, exists, previous]);
    epoch.previous = prepared.then(ignore);

    const decide = async (): Promise<Refusal[]> => {
      const [refusals] = await prepared;
      if (refusals[0]) failed.abort(new Error(explainStaging(refusals[0])));
      if (failed.signal.aborted) {
        const impossible = new Map(
          refusals.map((it) => [it.output, it.kind === 'impossible' && it]),
        );
        return interrupted(outputs, failed.signal).map((refusal, index) => ({
          ...(impossible.get(stamped[index]!) || refusal),
          output: refusal.output,
        }));
      }
      this.kept.add(sequence);
      await this.epochs.decide(sequence).catch((error: unknown) => failed.abort(error));
      if (!this.ended.aborted) releaser.decide(sequence);
      return this.ended.aborted ? interrupted(outputs, this.ended) : [];
    };
    return decide();
  }
}

function interrupted(outputs: readonly Output[], cause: AbortSignal): Refusal[] {
  const reason = describe(cause.reason);
  return outputs.map((output) => ({ output, kind: 'interrupted', reason }));
}
