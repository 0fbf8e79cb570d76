import type { CheckpointStorage } from '../checkpoint/checkpointer.js';
import { Journal } from '../checkpoint/journal.js';
import { entriesOf, Outbox, type OutboxEntry } from '../checkpoint/outbox.js';
import type { Clock } from '../core/clock.js';
import { newerFormat } from '../core/errors.js';
import { HealthReporter, type Log } from '../core/health.js';
import {
  type AddressedOutput,
  DEAD_LETTER_SINK,
  type Destination,
  type MessageProperties,
  ownQueue,
} from '../core/message.js';
import { names } from '../core/names.js';
import { Retrier } from '../core/retrier.js';
import { deserialize, serialize } from '../core/serial.js';
import {
  type CheckpointStore,
  type Lease,
  type OutboxRow,
  type OutboxTable,
  TOPIC_PREFIX,
} from '../core/store.js';
import { Counts } from '../core/telemetry.js';
import { describe, quote } from '../core/text.js';
import { atMost, childOf, sleep, stopped } from '../core/waiting.js';
import type { Config } from '../options/config.js';
import type { StagingRecord } from '../output/epochs.js';
import { Parking } from '../output/parking.js';
import { OutboxRelay } from '../output/relay.js';
import { type Target, targetOf } from '../output/targets.js';
import type { Connections } from './connections.js';

/** The waits between looks at the table: short after activity, and growing with the quiet. */
const POLL = { shortest: 2, longest: 100 };
const STANDBY_POLL = 500;

export interface OutboxSetup {
  readonly config: Config;
  readonly store: CheckpointStore;
  readonly table: OutboxTable;
  readonly connections: Connections;
  readonly clock: Clock;
  readonly log: Log;
}

/** A row of the table. */
type Payload = [
  format: number,
  destination: Destination,
  routingKey: string,
  properties: MessageProperties,
  body: Buffer,
];
const PAYLOAD_FORMAT = 1;

export function topicOf({
  connection,
  queue,
  exchange,
}: Pick<Destination, 'connection' | 'queue' | 'exchange'>): string {
  return TOPIC_PREFIX + JSON.stringify([connection, names.outbox(queue ?? exchange)]);
}

export function parseTopic(topic: string): [connection: string, scope: string] {
  return JSON.parse(topic.slice(TOPIC_PREFIX.length)) as [string, string];
}

export function payloadOf({ destination, routingKey, properties, body }: AddressedOutput): Buffer {
  return serialize([PAYLOAD_FORMAT, destination, routingKey, properties, body] satisfies Payload);
}

/** Delivers the rows of one destination, on whichever replica has its lease. A row is deleted in the commit that puts it in a checkpoint. */
export class OutboxTask {
  readonly scope: string;
  readonly health: HealthReporter;
  relay: OutboxRelay | undefined;
  inFlight = 0;
  /** The pages that have left the table, and that the broker has not confirmed. */
  readonly unconfirmed = new Set<{ readonly count: number; readonly since: number }>();
  private readonly connection: string;
  private activeAt = performance.now();
  private nap: AbortController | undefined;
  private readonly stopping = new AbortController();
  private readonly killed = new AbortController();
  private readonly done: Promise<void>;

  constructor(
    private readonly topic: string,
    private readonly setup: OutboxSetup,
  ) {
    [this.connection, this.scope] = parseTopic(topic);
    this.health = new HealthReporter(`outbox ${quote(this.scope)}`, setup.log);
    this.done = this.live();
  }

  /** A row has been written here, and will probably be committed in a moment. */
  expect(): void {
    const wasQuiet = performance.now() - this.activeAt > 4 * POLL.shortest;
    this.activeAt = performance.now();
    if (wasQuiet) this.nap?.abort();
  }

  async stop(patience: number): Promise<void> {
    this.stopping.abort(stopped());
    await atMost(patience, this.done);
    this.killed.abort(stopped());
    await atMost(2000, this.done);
  }

  private async live(): Promise<void> {
    const { signal } = this.stopping;
    const retrier = new Retrier(this.health, 'relay');
    while (!signal.aborted) {
      try {
        const lease = await this.setup.store.acquire(this.topic, 0);
        retrier.succeeded();
        await (lease ? this.own(lease) : sleep(STANDBY_POLL, signal));
      } catch (error) {
        await retrier.failed(describe(error), signal);
      }
    }
  }

  private async own(lease: Lease): Promise<void> {
    const { config, connections, clock } = this.setup;
    const { scope, connection, health } = this;
    const end = childOf(this.killed.signal, lease.lost);
    const stopTicking = clock.every(1000, () => this.relay?.tick());
    let isFinished = false;
    try {
      const journal = await Journal.open(lease, health, end);
      const storage = { journal, outbox: new Outbox(journal) };
      const target = (to: Destination): Target =>
        targetOf(to, config.sinks, (name) => connections.get(name));
      const letters = target(ownQueue(DEAD_LETTER_SINK, connection, names.deadLetter(scope)));
      const parking = new Parking(letters, scope, clock, health, new Counts());
      const relay = new OutboxRelay(
        { scope, lane: 0, storage, ended: end.signal, lost: end.signal },
        target,
        parking,
        health,
      );
      this.relay = relay;
      this.inFlight++;
      await this.recover(journal, relay).finally(() => this.inFlight--);
      await this.deliver(storage, relay, end);
      isFinished = await relay.finish();
      await journal.flush();
    } finally {
      stopTicking();
      end.abort(stopped());
      await this.relay?.close();
      this.relay = undefined;
      await lease.release(isFinished);
    }
  }

  private async recover(journal: Journal, relay: OutboxRelay): Promise<void> {
    // The count of commits is the staging consumer's priority, which must exceed that of a fenced owner.
    await journal.flush();
    const staged: Destination[] = [];
    for await (const [, { destination }] of journal.entries<StagingRecord>('staging')) {
      staged.push(destination);
    }
    await relay.recover(staged, staged);
  }

  private async deliver(
    storage: CheckpointStorage,
    relay: OutboxRelay,
    end: AbortController,
  ): Promise<void> {
    const destinations = new Map<string, Destination>();
    let publishing: Promise<unknown> = Promise.resolve();
    while (!this.stopping.signal.aborted) {
      end.signal.throwIfAborted();
      const rows = await this.setup.table.read(this.topic);
      if (rows.length === 0) {
        const nap = (this.nap = childOf(this.stopping.signal));
        await sleep(
          Math.min(Math.max((performance.now() - this.activeAt) / 4, POLL.shortest), POLL.longest),
          nap.signal,
        );
        nap.abort();
        continue;
      }
      this.inFlight++;
      const earlier = publishing;
      const taking = this.take(storage, rows, destinations);
      publishing = taking
        .then((entries) => Promise.all([earlier, this.publish(relay, entries)]))
        .finally(() => this.inFlight--);
      publishing.catch((error: unknown) => end.abort(error));
      // One page is taken while the one before it is published.
      await Promise.all([taking, earlier]);
      this.activeAt = performance.now();
    }
    await publishing;
  }

  private async publish(relay: OutboxRelay, entries: OutboxEntry[]): Promise<void> {
    const page = {
      count: entries.reduce((sum, { outputs }) => sum + outputs.length, 0),
      since: performance.now(),
    };
    this.unconfirmed.add(page);
    await relay.publish(entries).finally(() => this.unconfirmed.delete(page));
  }

  /** Moves `rows` from the table into the lane's outbox, in one commit. */
  private async take(
    { journal, outbox }: CheckpointStorage,
    rows: readonly OutboxRow[],
    destinations: Map<string, Destination>,
  ): Promise<OutboxEntry[]> {
    const outputs = rows.map(({ payload }): AddressedOutput => {
      const [format, stored, routingKey, properties, body] = deserialize<Payload>(payload);
      if (format !== PAYLOAD_FORMAT)
        throw newerFormat('A row of the outbox', format, PAYLOAD_FORMAT);
      // Two sinks for one queue go through one writer, which keeps their order.
      const key = `${stored.exchange} ${stored.partitions} ${stored.staged} ${stored.packed} ${stored.drops} ${stored.streamed}`;
      if (!destinations.has(key)) destinations.set(key, stored);
      return { destination: destinations.get(key)!, routingKey, properties, body };
    });
    const entries = entriesOf([{ outputs }]);
    const writes = new Map<string, Buffer | undefined>();
    outbox.add(entries, writes);
    const outboxRows = { topic: this.topic, ids: rows.map(({ id }) => id) };
    await journal.commit({ ids: [], writes, outboxRows });
    return entries;
  }
}
