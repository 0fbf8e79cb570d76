import type { Receipt } from '../checkpoint/outcome.js';
import { Condition } from '../core/condition.js';
import { Fifo } from '../core/fifo.js';
import { MIB } from '../core/limits.js';
import type { Chunk, StreamProtocol, StreamSubscription } from '../core/stream-protocol.js';
import { type Cancel } from '../core/clock.js';
import { onAbort } from '../core/waiting.js';
import type { Consuming } from './broker-input.js';
import type { Emit, MessageInput } from './input.js';
import type { StreamOffsets } from './stream-offsets.js';
import { StreamRecords } from './stream-records.js';

/** No more is asked for while this much has come and is not committed. */
const HELD_BYTES = 16 * MIB;
/** Chunks that may be on their way. Their sizes are known only once they have come. */
const MOST_CREDIT = 16;
const SLICE_MESSAGES = 256;

/** Messages that were emitted together, and that stop counting as held together. */
class Slice implements Receipt {
  /** One more than its unsettled records, until it is complete. */
  left = 1;
  records = 0;
  messages = 0;
  /** Of the chunk that it finishes, and of its own bodies, which may have been compressed. */
  bytes = 0;
  bodyBytes = 0;

  constructor(private readonly onSettled: () => void) {}

  readonly add = (records: number): Receipt => {
    this.left += records;
    this.records += records;
    this.messages++;
    return this;
  };

  /** The committed offset is all the acknowledgement that there is. */
  settle(onAcknowledged?: () => void, records = 1): void {
    onAcknowledged?.();
    if ((this.left -= records) === 0) this.onSettled();
  }
}

/** Reads a stream over the stream protocol, from its checkpointed offset. Credit bounds what it holds in bytes. */
export class ChunkInput implements MessageInput {
  emitted = 0;
  isFlowing = false;
  private onStarted!: () => void;
  readonly started = new Promise<void>((resolve) => (this.onStarted = resolve));
  private records: StreamRecords | undefined;
  private subscription: StreamSubscription | undefined;
  private unlink: Cancel | undefined;
  private readonly chunks = new Fifo<Chunk>();
  private readonly slices = new Fifo<Slice>();
  private readonly changed = new Condition();
  private readonly held = { records: 0, bytes: 0, bodyBytes: 0 };
  private unread = 0;
  private released = 0;
  private received = 0;
  private granted = 1;
  /** About the size of the largest recent chunk. */
  private largest = 0;

  /** It emits no more while `mostRecords` are not committed. `appetite` resolves when the handlers are running out of work. */
  constructor(
    private readonly parts: Consuming,
    private readonly streams: StreamProtocol,
    private readonly offsets: StreamOffsets,
    private readonly mostRecords: number,
    private readonly appetite: () => Promise<void>,
  ) {}

  get inFlight(): number {
    return this.emitted - this.released + this.unread;
  }

  get isIdle(): boolean {
    return this.isFlowing && this.chunks.length === 0 && !this.offsets.awaitsAnchor;
  }

  async run(emit: Emit): Promise<void> {
    const { queue, prefetch, record, halts, onLoss } = this.parts;
    const records = (this.records = await StreamRecords.begin(
      this.parts,
      this.offsets,
      emit,
      'records',
    ));
    await record.write(prefetch.use(this.mostRecords));
    const from = this.offsets.resume();
    const subscription = await this.streams.subscribe(queue.name, from, (chunk) =>
      this.receive(chunk),
    );
    if (halts.draining.aborted) return subscription.close();
    this.subscription = subscription;
    this.unlink = onAbort(subscription.lost, () => onLoss(subscription.lost.reason));
    this.grant();
    if (!this.offsets.awaitsAnchor) this.onStarted();
    this.isFlowing = true;
    try {
      const isReady = (): boolean =>
        this.chunks.length > 0 &&
        this.held.records < this.mostRecords &&
        this.held.bodyBytes < HELD_BYTES;
      for (;;) {
        if (!isReady()) await this.changed.until(isReady, halts.draining);
        // Messages stay bytes until they are about to run.
        await this.appetite();
        halts.draining.throwIfAborted();
        await this.emitSlice(records, typeof from === 'number' ? from : 0);
      }
    } finally {
      this.isFlowing = false;
    }
  }

  acknowledgedSoFar(signal: AbortSignal): Promise<void> {
    const { emitted } = this;
    return this.changed.until(() => this.released >= emitted, signal);
  }

  async backlog(): Promise<number> {
    if (!this.isFlowing || this.offsets.awaitsAnchor) return Infinity;
    const { granted } = this;
    await this.subscription!.ping();
    return this.received < granted && this.unread === 0 ? 0 : this.offsets.lag();
  }

  tick(elapsed: number): void {
    if (!this.isFlowing || this.chunks.length > 0) return;
    if (this.inFlight === 0 && !this.offsets.awaitsAnchor) this.records!.caughtUp();
    this.offsets.tick(elapsed, this.parts.onLoss);
  }

  async close(): Promise<void> {
    this.parts.probation.close();
    this.unlink?.();
    await this.subscription?.close();
  }

  private receive(chunk: Chunk): void {
    this.received++;
    this.chunks.push(chunk);
    this.unread += chunk.count;
    this.held.bytes += chunk.bytes;
    this.largest = Math.max(chunk.bytes, this.largest * 0.99);
    this.grant();
    this.changed.notify();
  }

  private grant(): void {
    if (!this.subscription || this.received === 0) return;
    const room = HELD_BYTES - this.held.bytes;
    const wanted = room > 0 ? Math.min(Math.ceil(room / this.largest), MOST_CREDIT) : 0;
    const onTheirWay = this.granted - this.received;
    if (2 * onTheirWay > wanted || wanted === 0) return;
    this.subscription.credit(wanted - onTheirWay);
    this.granted += wanted - onTheirWay;
  }

  /** The chunk that holds the offset `from` may begin before it. */
  private async emitSlice(records: StreamRecords, from: number): Promise<void> {
    const chunk = this.chunks.peek()!;
    this.offsets.verifyChunk(chunk);
    const slice = new Slice(() => this.release());
    this.slices.push(slice);
    const room = this.mostRecords - this.held.records;
    while (
      slice.records < room &&
      slice.messages < SLICE_MESSAGES &&
      slice.bodyBytes < HELD_BYTES
    ) {
      const { value: message } = chunk.messages.next();
      if (!message) {
        this.chunks.shift();
        // A batch that cannot be read comes as one message, whatever it counts for.
        if (this.chunks.length === 0) this.unread = 0;
        slice.bytes = chunk.bytes;
        break;
      }
      this.unread--;
      if (message.offset < from) continue;
      slice.bodyBytes += message.body.length;
      const wait = records.take(message.offset, message, slice.add, message.problem);
      if (wait) await wait;
      this.emitted++;
    }
    if (!this.offsets.awaitsAnchor) this.onStarted();
    this.held.records += slice.records;
    this.held.bodyBytes += slice.bodyBytes;
    slice.settle();
  }

  /** In order, which bounds what a checkpoint must list beyond its offset. */
  private release(): void {
    while (this.slices.peek()?.left === 0) {
      const { records, messages, bytes, bodyBytes } = this.slices.shift()!;
      this.held.bodyBytes -= bodyBytes;
      this.held.records -= records;
      this.held.bytes -= bytes;
      this.released += messages;
    }
    this.grant();
    this.changed.notify();
  }
}
