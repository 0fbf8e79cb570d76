import type { CheckpointStorage } from '../checkpoint/checkpointer.js';
import { KEYS } from '../checkpoint/keys.js';
import type { OutboxEntry } from '../checkpoint/outbox.js';
import type { HealthReporter } from '../core/health.js';
import { DEAD_LETTER_SINK, type Destination, isOwnQueue } from '../core/message.js';
import { abortable, ignore, sleep } from '../core/waiting.js';
import { DirectTransport } from './direct-transport.js';
import { Epochs } from './epochs.js';
import type { Parking } from './parking.js';
import { StagedTransport } from './staged-transport.js';
import { StagingQueue } from './staging-queue.js';
import { StreamTransport } from './stream-transport.js';
import { isStreamed, type Target } from './targets.js';
import { type RefusalPolicy, Writer } from './writer.js';

const ARRIVAL_POLL = 50;

/** One destination's writer. */
interface Outlet {
  readonly destination: Destination;
  readonly writer: Writer;
  readonly policy: RefusalPolicy;
  readonly staged: StagedTransport | undefined;
}

/** The lease that a relay works under. */
export interface RelayLease {
  readonly scope: string;
  readonly lane: number;
  readonly storage: CheckpointStorage | undefined;
  /** Aborts when nothing more may be published. */
  readonly ended: AbortSignal;
  /**
   * Ends staging. A lock is lost with its connection, whose staged outputs the broker may hold for
   * some heartbeats more. They must be released first, which the lock's next holder waits for.
   */
  readonly lost: AbortSignal;
}

/** Gets a task's outbox entries to their destinations, through one writer for each. */
export class OutboxRelay {
  private readonly outlets = new Map<string, Promise<Outlet>>();
  private readonly byDestination = new WeakMap<Destination, Promise<Outlet>>();
  private readonly opened: Outlet[] = [];
  private readonly retirements: Promise<void>[] = [];

  constructor(
    private readonly lease: RelayLease,
    private readonly targetOf: (destination: Destination) => Target,
    private readonly parking: Parking,
    private readonly health: HealthReporter,
  ) {}

  /** The relays of adopted lanes share the task's `health` with its own relay. */
  private get healthTopic(): string {
    return `confirms ${this.lease.scope} ${this.lease.lane}`;
  }

  /** Resolves once the broker is answerable for the entries. Rejects only if the lease ends. */
  async publish(entries: readonly OutboxEntry[]): Promise<void> {
    await abortable(Promise.all(entries.map((entry) => this.deliver(entry))), this.lease.ended);
  }

  /** Creates staging queues ahead of use, so that a broker that does not allow them fails the start. */
  async prepare(destinations: readonly Destination[]): Promise<void> {
    // With an outbox to deliver, a missing staging queue means something, and is left to its writer.
    const mayCreate = (await this.lease.storage?.outbox.all().next())?.done;
    for (const [index, destination] of destinations
      .filter((it) => !this.isStreamed(it))
      .entries()) {
      const staging = this.stagingFor(destination);
      if (mayCreate || (await staging.inspect())) await staging.ensure();
      if (index === 0) await staging.refuseDropHeadPolicy();
    }
  }

  /** Delivers what an earlier owner committed, and settles what it left in staging queues. `current` are the destinations of today's options. */
  async recover(staged: readonly Destination[], current: readonly Destination[]): Promise<void> {
    const inUse = new Set(current.map((it) => this.keyOf(it)));
    const undecided: OutboxEntry[] = [];
    for await (const entry of this.lease.storage!.outbox.all()) {
      const outlet = await this.outletFor(entry.destination);
      if (!outlet.staged?.inherit(entry.sequence)) undecided.push(entry);
    }
    for (const destination of staged.filter((it) => !this.isStreamed(it))) {
      const found = await this.stagingFor(destination).inspect();
      const key = this.keyOf(destination);
      // Even an empty one may have outputs with the broker's mover.
      const mayHold = inUse.has(key) && (await this.lease.storage!.journal.get(KEYS.staging(key)));
      if (found && (found.messages + found.consumers > 0 || mayHold))
        await this.outletFor(destination);
      else if (!inUse.has(key) && !this.outlets.has(key))
        this.retirements.push(this.retire(destination, key, !!found).catch(ignore));
    }
    for (const { writer } of this.opened) writer.start();
    await this.publish(undecided);
    // Outputs over the stream protocol would overtake those that were staged before it was turned on.
    const streams = current.filter((it) => this.isStreamed(it)).map(({ queue }) => queue);
    for (const { staged } of this.opened.filter(({ destination }) =>
      streams.includes(destination.queue),
    ))
      while (staged && !this.lease.lost.aborted && !(await staged.hasArrived()))
        await sleep(ARRIVAL_POLL, this.lease.lost);
  }

  /** Whether every staged output is in its sink. */
  async hasArrived(): Promise<boolean> {
    await Promise.all(this.retirements);
    return (
      await Promise.all(this.opened.map(async ({ staged }) => staged?.hasArrived() ?? true))
    ).every(Boolean);
  }

  /** Outputs that are staged and wait to be released. */
  get staged(): number {
    return this.opened.reduce((sum, { staged }) => sum + (staged?.backlog ?? 0), 0);
  }

  /** Releases what is staged, and tells whether that leaves nothing to deliver. */
  async finish(): Promise<boolean> {
    const finished = this.opened.map(async ({ staged }) => staged?.finish() ?? true);
    return (await Promise.all(finished)).every(Boolean);
  }

  /** Parks the outputs that are stuck now, and gives their number. */
  async park(): Promise<number> {
    const counts = this.opened
      .filter(({ destination }) => !isOwnQueue(destination))
      .map(({ destination, writer }) =>
        writer.withdraw((refusals) => this.parking.park(destination, refusals, this.lease.ended)),
      );
    return (await Promise.all(counts)).reduce((sum, count) => sum + count, 0);
  }

  tick(): void {
    // After `close`, nothing would clear what this raises.
    if (this.lease.ended.aborted) {
      return;
    }
    for (const { staged } of this.opened) staged?.tick();
    const silence = this.opened
      .map(({ writer, staged }) => writer.alarm ?? staged?.obstacle ?? writer.silence)
      .find(Boolean);
    if (silence) this.health.raise(this.healthTopic, silence);
    else this.health.clear(this.healthTopic);
  }

  async close(): Promise<void> {
    this.health.forget(this.healthTopic);
    await Promise.all(this.opened.map(({ writer }) => writer.close()));
  }

  private async deliver({ destination, outputs, sequence }: OutboxEntry): Promise<void> {
    const { writer, policy, staged } = await this.outletFor(destination);
    await writer.write(outputs, sequence, policy);
    if (sequence > 0 && !staged?.keeps(sequence)) this.lease.storage!.outbox.forget(sequence);
  }

  /** Deletes the staging queue of a sink that has left the options, unless the broker still holds outputs in it. */
  private async retire(destination: Destination, key: string, exists: boolean): Promise<void> {
    const staging = this.stagingFor(destination);
    if (exists) {
      await staging.ensure();
      if (!(await staging.isClear())) {
        // Its writer reports the outputs that the broker's dead-letter worker still has.
        (await this.outletFor(destination)).writer.start();
      }
      if (this.outlets.has(key)) return;
      await staging.delete();
    }
    for (const record of [KEYS.staging(key), KEYS.abandoned(key)])
      this.lease.storage!.journal.forget(record);
  }

  /** Sinks with one destination share its staging queue, and so its writer. The store has this key. */
  private keyOf(destination: Destination): string {
    const { sink, connection, exchange, queue, partitions, staged } = destination;
    const place = this.isStreamed(destination)
      ? [queue, partitions]
      : staged
        ? this.stagingFor(destination).name
        : [sink, exchange, queue, partitions];
    return (
      (sink === DEAD_LETTER_SINK ? 'dead-letters' : 'sink') + JSON.stringify([connection, place])
    );
  }

  private isStreamed(destination: Destination): boolean {
    return isStreamed(this.targetOf(destination));
  }

  private stagingFor(destination: Destination): StagingQueue {
    return new StagingQueue(this.targetOf(destination), this.lease.scope, this.lease.lane);
  }

  private outletFor(destination: Destination): Promise<Outlet> {
    let outlet = this.byDestination.get(destination);
    if (outlet) return outlet;
    const key = this.keyOf(destination);
    outlet = this.outlets.get(key) ?? this.open(destination, key);
    this.outlets.set(key, outlet);
    this.byDestination.set(destination, outlet);
    return outlet;
  }

  private async open(destination: Destination, key: string): Promise<Outlet> {
    const { health } = this;
    const { storage, ended, lost } = this.lease;
    const target = this.targetOf(destination);
    const streamed = isStreamed(target)
      ? new StreamTransport(target, storage?.outbox, key)
      : undefined;
    const epochs =
      destination.staged &&
      !streamed &&
      (await Epochs.load(storage!.journal, key, { ...destination, streamed: undefined }));
    const staged = epochs
      ? new StagedTransport(
          target,
          this.stagingFor(destination),
          epochs,
          storage!.outbox,
          health,
          lost,
        )
      : undefined;
    const writer = new Writer(
      streamed ?? staged ?? new DirectTransport(target, health),
      health,
      staged ? lost : ended,
    );
    const outlet = { destination, writer, staged, policy: this.parking.policyFor(target, ended) };
    this.opened.push(outlet);
    return outlet;
  }
}
