import type {
  Broker,
  ConsumerChannel,
  Delivery,
  PublisherChannel,
  QueueInfo,
} from '../core/broker.js';
import { Condition } from '../core/condition.js';
import { newerFormat, RmqStreamError } from '../core/errors.js';
import { PERSISTENT } from '../core/message.js';
import { names } from '../core/names.js';
import { cannotWrite, publishNote } from '../core/note.js';
import { quote } from '../core/text.js';
import { limiter } from '../core/waiting.js';
import { gather, settledDepth } from '../topology/browse.js';
import { ensureQueue, KEEPING } from '../topology/ensure.js';
import type { Meta } from './keys.js';

const MARKER_FORMAT = 1;

interface Mark {
  readonly format: number;
  readonly id: string;
  readonly commits: number;
  /** Whether the store is one that replicas share. */
  readonly shared?: boolean;
}

const MOST_MARKS = 100;
/** Under a `reject-publish` policy the queue drops nothing, and its writer has to make room. */
const SPEC = {
  ...KEEPING,
  arguments: { ...KEEPING.arguments, 'x-max-length': 1, 'x-overflow': 'drop-head' },
};

/** Running replicas have idle consumers on the queue, so its consumer count does not show a reader. */
function hasMark({ messages }: QueueInfo): boolean {
  return messages > 0;
}

/**
 * A one-message queue that says which store a source queue was last read with, and how far that
 * store had come. It is what shows a store to be empty, foreign or rolled back.
 */
export class Marker {
  exists = false;
  private readonly name: string;
  private readonly inTurn = limiter(1);
  private publisher: PublisherChannel | undefined;
  private written = -1;
  /** Open once the queue is known to refuse rather than drop. */
  private taker: ConsumerChannel | undefined;

  constructor(
    private readonly broker: Broker,
    private readonly queue: string,
    lane: number,
    private readonly shared: boolean,
  ) {
    this.name = names.marker(queue, lane);
  }

  /**
   * Throws unless the store is the one that the marker names, and at least as far. `known` is how
   * far this process has seen it come, which the marker may not say yet.
   */
  async verify(
    meta: Meta,
    location: string,
    command: (action: string) => string,
    known?: Meta,
  ): Promise<void> {
    let mark: Pick<Mark, 'id' | 'commits'> | undefined = await this.read();
    if (known && known.id === mark?.id && known.commits > Math.max(mark.commits, meta.commits))
      await this.write((mark = known)).finally(() => this.close());
    if (!mark || (mark.id === meta.id && mark.commits <= meta.commits)) return;
    const state =
      meta.commits === 0
        ? 'is empty, but this queue has been read with a store before'
        : mark.id === meta.id
          ? `has been rolled back: it is at commit ${meta.commits}, and had reached ${mark.commits}`
          : 'is not the one that this queue was last read with';
    const ways = this.shared
      ? 'Point the app at the database that holds the current store'
      : 'Mount the volume that holds the current store, or use a shared store such as PostgresStore';
    const onPurpose =
      meta.commits === 0
        ? `To go on without its IDs and state, run: ${command('reset --yes')}`
        : `If you restored it on purpose, run: ${command('accept --yes')}`;
    throw new RmqStreamError(
      'STORE_MISMATCH',
      `The checkpoint store for ${quote(this.queue)} (${location}) ${state}. Going on could repeat ` +
        `results or use wrong state. ${ways}. For development, set checkpoint.acceptFreshStore. ${onPurpose}`,
    );
  }

  /** Records a commit that is already durable. Writes take turns, so that the last mark is the latest. */
  write({ id, commits }: Pick<Meta, 'id' | 'commits'>): Promise<void> {
    return this.inTurn(() => this.replace(id, commits));
  }

  async read(): Promise<Mark | undefined> {
    this.exists = (await this.broker.inspectQueue(this.name)) !== undefined;
    if (!this.exists) return undefined;
    const channel = await this.broker.openConsumer();
    try {
      const depth = await settledDepth(this.broker, this.name, channel.lost, hasMark);
      // A queue that is between leaders reports no messages, but starts no consumer until it has one.
      const held: Delivery[] = [];
      const arrived = new Condition();
      await channel.consume(this.name, MOST_MARKS, (delivery) => {
        held.push(delivery);
        arrived.notify();
      });
      await gather(() => held.length, Math.min(depth, MOST_MARKS), arrived, channel.lost);
      await channel.cancel();
      const last = held.at(-1);
      const mark = last && (JSON.parse(last.content.toString()) as Mark);
      if (mark && mark.format > MARKER_FORMAT)
        throw newerFormat(quote(this.name), mark.format, MARKER_FORMAT);
      // Each reading counts towards a delivery limit that a policy may have set. A fresh copy starts at none.
      if (mark && Number(last.properties.headers?.['x-delivery-count']) > 0)
        await this.renew(last, channel);
      return mark;
    } finally {
      await channel.close();
    }
  }

  async close(): Promise<void> {
    await Promise.all([this.publisher?.close(), this.taker?.close()]);
  }

  private async replace(id: string, commits: number): Promise<void> {
    if (commits === this.written) return;
    if (!this.publisher || this.publisher.lost.aborted)
      this.publisher = await this.broker.openPublisher();
    if (!this.exists) await ensureQueue(this.broker, this.name, undefined, SPEC);
    this.exists = true;
    const body = Buffer.from(
      JSON.stringify({ format: MARKER_FORMAT, id, commits, shared: this.shared } satisfies Mark),
    );
    const properties = { contentType: 'application/json', deliveryMode: PERSISTENT };
    const mark = { routingKey: this.name, body, properties };

    const older = await this.takeOlder();
    let refusal = await publishNote(this.publisher, mark);
    if (refusal?.kind === 'unroutable') await this.broker.declareQueue(this.name, SPEC);
    if (refusal?.kind === 'full') {
      this.taker ??= await this.broker.openConsumer();
      older.push(...(await this.takeOlder()));
    }
    if (refusal) refusal = await publishNote(this.publisher, mark);
    if (refusal) throw cannotWrite(refusal);
    if (older.length > 0) this.taker!.ack(older.at(-1)!, true);
    this.written = commits;
  }

  private async renew(last: Delivery, channel: ConsumerChannel): Promise<void> {
    const publisher = await this.broker.openPublisher();
    const copy = {
      routingKey: this.name,
      body: last.content,
      properties: { contentType: 'application/json', deliveryMode: PERSISTENT },
    };
    const refusal = await publishNote(publisher, copy).finally(() => publisher.close());
    if (!refusal) channel.ack(last, true);
  }

  /** Messages that are held do not count towards the limit, and return if this process dies. */
  private async takeOlder(): Promise<Delivery[]> {
    if (this.taker?.lost.aborted) this.taker = undefined;
    const older: Delivery[] = [];
    for (let one; (one = await this.taker?.get(this.name));) older.push(one);
    return older;
  }
}
