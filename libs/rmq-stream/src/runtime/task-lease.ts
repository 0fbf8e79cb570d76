import type { CheckpointStorage } from '../checkpoint/checkpointer.js';
import { recoverCommitRecords } from '../checkpoint/commit-record.js';
import { Journal } from '../checkpoint/journal.js';
import { type Formerly, KEYS, rangeOf } from '../checkpoint/keys.js';
import { Marker } from '../checkpoint/marker.js';
import { Outbox } from '../checkpoint/outbox.js';
import type { BrokerLock, Delivery } from '../core/broker.js';
import { hasCode, RmqStreamError } from '../core/errors.js';
import type { Destination } from '../core/message.js';
import { names } from '../core/names.js';
import type { Lease } from '../core/store.js';
import { describe } from '../core/text.js';
import { abortable, atMost, childOf, ignore, stopped } from '../core/waiting.js';
import { messageOf } from '../input/input.js';
import type { SourceQueue } from '../input/source-queue.js';
import { DEFAULT_RETENTION } from '../options/endpoint-schemas.js';
import type { StagingRecord } from '../output/epochs.js';
import { Parking } from '../output/parking.js';
import { OutboxRelay, type RelayLease } from '../output/relay.js';
import { type Target, targetOf } from '../output/targets.js';
import type { Members, TaskSetup } from './task-setup.js';
import { checkDescription, checkDescriptionFromOutside } from './upgrade-check.js';

const STILL_HELD =
  'waiting for the last owner to give its messages back. If it is frozen or cut off, the broker ' +
  'takes them after about three heartbeats';

const STORE_TIMEOUT_MS = 10_000;

/** When a lease also needs the broker's lock. 'if-staged' is for a lane that has used a staging queue. */
export type LockMode = 'always' | 'if-staged' | 'never';

interface Stored extends CheckpointStorage {
  readonly lease: Lease;
  readonly marker: Marker;
}

/**
 * The right to work on a queue, and what goes with it: a journal, an outbox and staging queues.
 * Replicas that compete for one queue each lease a lane of the store. Any other source has only lane 0.
 */
export class TaskLease implements RelayLease {
  readonly scope: string;
  readonly relay: OutboxRelay;
  readonly ended: AbortSignal;
  /** Aborts when the lease should be given up, once the work in hand is done. */
  readonly lost: AbortSignal;
  /** Known once it has recovered. */
  formerly: Formerly | undefined;
  private readonly setup: TaskSetup;
  private recovered = false;
  private marking: Promise<unknown> | undefined;
  private pruning: Promise<unknown> | undefined;

  private constructor(
    private readonly members: Members,
    readonly queues: readonly SourceQueue[],
    readonly lane: number,
    private readonly end: AbortController,
    private readonly lock: BrokerLock | undefined,
    readonly storage: Stored | undefined,
  ) {
    const [setup] = members;
    const { config, plan, queue, clock, health, counts } = setup;
    this.setup = setup;
    this.scope = setup.home;
    this.ended = end.signal;
    this.lost = childOf(end.signal, ...(lock ? [lock.lost] : [])).signal;
    const target = (to: Destination): Target =>
      targetOf(
        to,
        config.sinks,
        setup.broker,
        members.find((it) => it.plan.deadLetters.queue === to.queue)?.plan.source,
      );
    const parking = new Parking(
      target({ ...plan.deadLetters, staged: false }),
      queue,
      clock,
      health,
      counts,
    );
    this.relay = new OutboxRelay(this, target, parking, health);
  }

  /** Resolves with nothing while another instance has the lane. `last` is the task's lease before this one. */
  static async acquire(
    members: Members,
    queues: readonly SourceQueue[],
    lane: number,
    lockMode: LockMode,
    killed: AbortSignal,
    last?: TaskLease,
  ): Promise<TaskLease | undefined> {
    const [setup, queue] = [members[0], queues[0]!];
    const { store, home: scope, config, health } = setup;
    const takeLock = (): Promise<BrokerLock | undefined> => queue.broker.lock(names.lock(scope));
    // Instances with stores of their own can see each other only in the broker, so the lock comes
    // first. On a shared store the lease decides, and the lock only waits for a fenced owner.
    const locksFirst = store ? !store.sharing : lockMode === 'always';
    let lock = locksFirst ? await takeLock() : undefined;
    if (locksFirst && !lock) return undefined;
    if (!store) return new TaskLease(members, queues, lane, childOf(killed), lock, undefined);
    let lease: Lease | undefined;
    let end: AbortController | undefined;
    let acquired: TaskLease | undefined;
    try {
      const reason = `the checkpoint store has not answered in ${STORE_TIMEOUT_MS} ms`;
      lease = await health.raiseIfSlow(
        { topic: `acquire ${lane}`, reason, timeoutMs: STORE_TIMEOUT_MS, signal: killed },
        store.acquire(scope, lane),
      );
      if (!lease) return undefined;
      const needsLock =
        lockMode === 'always' ||
        (lockMode === 'if-staged' && (await lease.scan(...rangeOf('staging'), 1)).length > 0);
      // A fenced owner may still hold messages, which must come before those that are in the queue.
      if (needsLock && !(lock ??= await takeLock())) return void health.notice('lock', STILL_HELD);
      end = childOf(killed, lease.lost);
      const journal = await Journal.open(lease, health, end);
      const marker = new Marker(queue.broker, scope, lane, !!store.sharing);
      if (!config.checkpoint.acceptFreshStore)
        await marker.verify(
          journal.meta,
          store.location,
          setup.command,
          last?.lane === lane ? last.storage?.journal.meta : undefined,
        );
      const stored = { lease, marker, journal, outbox: new Outbox(journal) };

      return (acquired = new TaskLease(members, queues, lane, end, lock, stored));
    } catch (error) {
      if (!hasCode(error, 'STORE_DAMAGED')) throw error;
      const advice = `${error.message}. To give up its IDs and state instead, run: ${setup.command('reset --yes --force')}`;
      throw new RmqStreamError('STORE_DAMAGED', advice);
    } finally {
      if (!acquired) {
        end?.abort();
        await lease?.release(false);
        await lock?.release();
      }
    }
  }

  /** Throws unless the stored data fits today's options. */
  async checkOptions(): Promise<void> {
    if (this.storage)
      await (this.lane === 0
        ? checkDescription(this.members, this.storage)
        : checkDescriptionFromOutside(this.members));
  }

  /** Whether no other instance consumes the queue. */
  get isAlone(): boolean {
    return this.lock !== undefined;
  }

  /** Whether the store may still have IDs from before a repartition. */
  get hasFormerIds(): boolean {
    return !!this.formerly && this.storage!.lease.clock < this.formerly.clock + 2 * this.retention;
  }

  private get retention(): number {
    return Math.max(
      ...this.members.map((it) => it.plan.source.dedup?.retention ?? DEFAULT_RETENTION),
    );
  }

  /** Ends the lease as a crash would, so that its task reports the error and recovers. */
  readonly fail = (error: unknown): void => this.end.abort(error);

  /** Finishes what the last owner left. Nothing may be consumed before. */
  async recover(): Promise<void> {
    if (!this.storage) return;
    const { journal } = this.storage;
    const { config, holding } = this.setup;
    this.formerly = await journal.get<Formerly>(KEYS.formerly);
    const current = this.members.flatMap(({ plan }) => plan.stagedDestinations);
    const staged = journal.meta.commits === 0 ? [...current] : [];
    // A commit of its own, so that any copy of the store from before this start is seen to be old.
    await journal.flush();
    await abortable(this.mark(), this.ended);
    await recoverCommitRecords(journal, this.storage.outbox);
    for await (const [, { destination }] of journal.entries<StagingRecord>('staging'))
      if (config.connections.has(destination.connection)) staged.push(destination);
    await abortable(this.relay.recover(staged, current), this.lost);
    // Format 1 may have copies of redelivered messages, which belong in the holding queue.
    for await (const [key, copy] of journal.entries<Delivery>('copy')) {
      await this.relay.publish([holding.entryFor([{ message: messageOf(copy), isSuspect: true }])]);
      journal.forget(key);
    }
    this.recovered = true;
  }

  /** `consumedFor` is the part of the time since the last tick that counts towards retention. */
  tick(consumedFor: number): void {
    this.relay.tick();
    if (!this.storage || !this.recovered) return;
    const { plan, health } = this.setup;
    const { journal } = this.storage;
    journal.consumed(consumedFor);
    const report = (error: unknown): unknown =>
      health.reasons.length > 0 || this.lost.aborted || health.notice('marker', describe(error));
    this.marking ??= this.mark()
      .catch(report)
      .finally(() => (this.marking = undefined));
    if (plan.source.guarantee !== 'exactly-once') return;
    this.pruning ??= journal
      .prune(this.retention)
      .catch(ignore)
      .finally(() => (this.pruning = undefined));
  }

  /**
   * `settled` says that every checkpoint has completed, and `patience` bounds the tidying up.
   * Tells whether the lane has nothing left to deliver.
   */
  async release(settled: boolean, patience: number): Promise<boolean> {
    const tidy = settled && this.recovered && !this.ended.aborted;
    const finished = tidy && (await atMost(patience, this.tidy())) === true;
    this.end.abort(stopped());
    await Promise.all([this.relay.close(), this.storage?.marker.close()]);
    await this.storage?.lease.release(finished);
    await this.lock?.release();
    return finished;
  }

  /** A partition that has had no message has nothing for a marker to protect. */
  private async mark(): Promise<void> {
    const { journal, marker } = this.storage!;
    if (this.setup.isFirst || journal.hasCheckpoints || marker.exists)
      await marker.write(journal.meta);
  }

  private async tidy(): Promise<boolean> {
    const released = await abortable(this.relay.finish(), this.lost).catch(() => false);
    await this.storage!.journal.flush();
    if (!this.lost.aborted) await this.mark();
    return released;
  }
}
