import type { Receipt } from '../checkpoint/outcome.js';
import type { IncomingMessage } from '../core/message.js';
import { refusal } from '../processing/failure.js';
import { type InputRecord, recordsOf } from '../processing/record.js';
import type { Consuming } from './broker-input.js';
import { arrivalOf, type Emit, type Opened, openMessage } from './input.js';
import type { StreamOffsets } from './stream-offsets.js';

/** Turns a stream's messages into records, over either protocol, and leaves out those that are committed. */
export class StreamRecords {
  private taken = 0;
  private readonly isCrashLoop: boolean;

  /** A stream does not say what it has delivered before, but it was no more than `seenBefore` of `unit`. */
  private constructor(
    private readonly parts: Consuming,
    private readonly offsets: StreamOffsets,
    private readonly emit: Emit,
    private seenBefore: number | undefined,
    private readonly unit: 'messages' | 'records',
  ) {
    this.isCrashLoop = parts.probation.isCrashLoop;
  }

  static async begin(
    parts: Consuming,
    offsets: StreamOffsets,
    emit: Emit,
    unit: 'messages' | 'records',
  ): Promise<StreamRecords> {
    await parts.probation.begin();
    return new StreamRecords(parts, offsets, emit, await parts.record.read(), unit);
  }

  /** Call when the stream has nothing more to give. What comes later is new. */
  caughtUp(): void {
    this.seenBefore = undefined;
    this.parts.probation.pass();
  }

  /** Gives a promise if the next message has to wait. `problem` says why this one could not be read. */
  take(
    offset: number,
    whole: IncomingMessage,
    receiptFor: (records: number) => Receipt,
    problem?: string,
  ): Promise<void> | undefined {
    const check = this.offsets.verify(offset, whole.body);
    if (check) return check.then(() => this.take(offset, whole, receiptFor, problem));
    const { member, probation, queue } = this.parts;
    const opened: Opened =
      problem === undefined
        ? openMessage(whole, queue.name)
        : { message: whole, failure: refusal('undecodable', problem) };
    const size = opened.records?.size ?? 1;
    const receipt = receiptFor(size);
    const committed = this.offsets.arrive(offset, whole.body, size);

    const isReturned = this.seenBefore !== undefined && this.taken <= this.seenBefore;
    if (committed !== true) this.taken += this.unit === 'records' ? size : 1;
    const arrival = arrivalOf(opened, member, receipt, isReturned, offset);
    const isSuspect = this.isCrashLoop && isReturned;
    if (!committed && !isSuspect) return void this.emit(probation.watch(arrival));

    const done = new Set(committed === true ? [] : committed);
    const left =
      committed === true ? [] : recordsOf(arrival).filter(({ index }) => !done.has(index!));
    if (left.length < size) receipt.settle(undefined, size - left.length);
    if (isSuspect) return this.isolate(left);
    for (const record of left) this.emit(probation.watch(record));
    return undefined;
  }

  private async isolate(suspects: readonly InputRecord[]): Promise<void> {
    for (const record of suspects)
      await this.parts.probation.isolate(record, `${record.offset},${record.index}`, this.emit);
  }
}
