import { BrokerInput, type Consuming } from './broker-input.js';
import { type Emit, messageOf } from './input.js';
import { offsetOf, startArguments, type StreamOffsets } from './stream-offsets.js';
import { StreamRecords } from './stream-records.js';

/** Reads a stream queue over AMQP, from its checkpointed offset. A stream deletes nothing that it redelivers. */
export class StreamInput extends BrokerInput {
  constructor(
    parts: Consuming,
    private readonly offsets: StreamOffsets,
  ) {
    super(parts);
  }

  override get isIdle(): boolean {
    return super.isIdle && !this.offsets.awaitsAnchor;
  }

  async run(emit: Emit): Promise<void> {
    const { queue, prefetch } = this.parts;
    const { offsets } = this;
    const records = await StreamRecords.begin(this.parts, offsets, emit, 'messages');
    const size = await this.firstPrefetch(true, false);
    const consumer = await this.openConsumer(queue.name, () => startArguments(offsets.resume()));
    await consumer.start(size);
    if (!offsets.awaitsAnchor) this.onStarted();
    await this.flow(async (signal) => {
      for (;;) {
        for (const delivery of await consumer.next(signal)) {
          const wait = records.take(offsetOf(delivery), messageOf(delivery), (count) => {
            this.onStarted();
            return consumer.receiptFor(delivery, count, prefetch);
          });
          if (wait) await wait;
          this.emitted++;
        }
      }
    });
  }

  async backlog(): Promise<number> {
    const { consumer } = this;
    if (!this.isFlowing || this.offsets.awaitsAnchor) return Infinity;
    // The channel itself reads the stream, and sends all that the prefetch allows before it answers.
    const hadRoom = consumer!.hasRoom;
    await consumer!.channel.ping();
    return hadRoom && consumer!.hasRoom ? consumer!.waiting : this.offsets.lag();
  }

  override tick(elapsed: number): void {
    super.tick(elapsed);
    if (this.isFlowing) this.offsets.tick(elapsed, this.parts.onLoss);
  }
}
