import { blockedBy, type Refusal } from '../../core/broker.js';
import { hasCode, RmqStreamError } from '../../core/errors.js';
import type { Output } from '../../core/message.js';
import type { Numbering, StreamPublisher } from '../../core/stream-protocol.js';
import { describe, quote } from '../../core/text.js';
import { ignore, onAbort } from '../../core/waiting.js';
import { type AlarmMonitor, DISK_ALARM_REASON } from './alarm-monitor.js';
import { type ByteReader, ByteWriter } from './bytes.js';
import { checkAnswer, type StreamConnection } from './connection.js';
import { COMMAND, openFrame } from './frames.js';
import { writeMessage } from './write-message.js';

/** What a publish frame takes before its first message. */
const FRAME_HEAD = 13;
const FRAME_BYTES = 128 * 1024;
const USUAL_PROPERTIES_BYTES = 256;
const NULL_STRING_LENGTH = 0xffff;
/** Its other causes are a publisher ID that is in use and a name over 255 bytes, which this client never sends. */
const PRECONDITION_FAILED = 0x11;

/** Declares the connection's only publisher. Throws `BROKER_BLOCKED` under a disk alarm. */
export async function declarePublisher(
  connection: StreamConnection,
  stream: string,
  name: string,
): Promise<void> {
  const response = await connection.ask(COMMAND.declarePublisher, (out) =>
    out.u8(0).string(name).string(stream),
  );
  const responseCode = response.u16();
  if (responseCode === PRECONDITION_FAILED) {
    throw new RmqStreamError('BROKER_BLOCKED', blockedBy(DISK_ALARM_REASON));
  }
  checkAnswer(responseCode, `write to ${quote(stream)}`);
}

function getFilterValue({ properties }: Output): string | undefined {
  const value = properties.headers?.['x-stream-filter-value'];
  return typeof value === 'string' ? value : undefined;
}

/** Over AMQP the broker reads the header itself. Here it indexes only this field of publish version 2. */
function writeFilterValue(out: ByteWriter, output: Output): void {
  const value = getFilterValue(output);
  if (value === undefined) {
    out.u16(NULL_STRING_LENGTH);
  } else {
    out.string(value);
  }
}

/** The outputs of one call, whose numbers lie between `first` and `last`. */
interface Flight {
  readonly first: number;
  readonly last: number;
  unconfirmed: number;
  readonly land: () => void;
}

/** Writes to one stream. The first failure ends it, so that no output can pass one that has failed. */
export class RabbitStreamPublisher implements StreamPublisher {
  readonly lost: AbortSignal;

  private flying: Flight[] = [];
  private name: string | undefined;
  private counted = 0;
  private turn: Promise<unknown> = Promise.resolve();
  private landed: Promise<unknown> = Promise.resolve();
  private isDenied = false;

  constructor(
    private readonly connection: StreamConnection,
    private readonly stream: string,
    private readonly alarmMonitor: AlarmMonitor,
  ) {
    this.lost = connection.lost;
    connection.on(COMMAND.confirm, (frame) => this.confirm(frame));
    connection.on(COMMAND.publishError, (frame) => {
      frame.skip(13);
      checkAnswer(frame.u16(), `write to ${quote(stream)}`);
    });
    onAbort(this.lost, () => this.flying.forEach((it) => it.land()));
    void alarmMonitor.run(() => this.flying.length > 0, this.lost);
  }

  get blocked(): string | undefined {
    return this.alarmMonitor.reason;
  }

  publish(outputs: readonly Output[], numbering?: Numbering): Promise<Refusal[]> {
    const name = numbering?.publisher ?? '';
    this.turn = this.turn.then(() => (name === this.name ? undefined : this.declare(name)));
    return this.turn.then(() =>
      this.send(outputs, numbering?.numbers ?? outputs.map(() => ++this.counted)),
    );
  }

  close(): Promise<void> {
    return this.connection.close();
  }

  /** One name at a time, so that the order holds and a number names one output. */
  private async declare(name: string): Promise<void> {
    const { connection, stream } = this;
    const what = `write to ${quote(stream)}`;
    try {
      await this.landed;
      if (this.name !== undefined)
        await connection.require(what, COMMAND.deletePublisher, (out) => out.u8(0));
      await declarePublisher(connection, stream, name);
      this.name = name;
    } catch (error) {
      this.isDenied = hasCode(error, 'ACCESS_REFUSED');
      if (hasCode(error, 'BROKER_BLOCKED')) connection.abort(error);
      else connection.lose(describe(error));
    }
  }

  private async send(outputs: readonly Output[], numbers: readonly number[]): Promise<Refusal[]> {
    const impossible = this.write(outputs, numbers);
    let land: () => void = ignore;
    const landing = new Promise<void>((resolve) => (land = resolve));
    const flight = {
      first: numbers[0]!,
      last: numbers.at(-1)!,
      unconfirmed: outputs.length - impossible.size,
      land,
    };
    if (flight.unconfirmed > 0 && !this.lost.aborted) {
      this.flying.push(flight);
      this.landed = Promise.all([this.landed, landing]).then(ignore);
      await landing;
    }
    if (flight.unconfirmed === 0) return [...impossible.values()];
    const [kind, reason] = [
      this.isDenied ? 'denied' : 'interrupted',
      describe(this.lost.reason),
    ] as const;
    return outputs.map((output) => impossible.get(output) ?? { output, kind, reason });
  }

  /** Gives the outputs that it had to leave out. */
  private write(outputs: readonly Output[], numbers: readonly number[]): Map<Output, Refusal> {
    const { frameMax, supportsFiltering } = this.connection;
    const hasFilterValues =
      supportsFiltering && outputs.some((output) => getFilterValue(output) !== undefined);
    const impossible = new Map<Output, Refusal>();
    const out = new ByteWriter(
      outputs.reduce((sum, { body }) => sum + body.length + USUAL_PROPERTIES_BYTES, 0),
    );
    for (let next = 0; next < outputs.length;) {
      const start = out.at;
      const frame = openFrame(out, COMMAND.publish, hasFilterValues ? 2 : 1);
      const counter = out.u8(0).open();
      let count = 0;
      for (; next < outputs.length && out.at - start < FRAME_BYTES; next++) {
        const [output, before] = [outputs[next]!, out.at];
        out.u64(numbers[next]!);
        if (hasFilterValues) writeFilterValue(out, output);
        const entry = out.open();
        writeMessage(out, output);
        out.close(entry);
        if (out.at - start <= frameMax) {
          count++;
          continue;
        }
        const size = out.at - before + FRAME_HEAD;
        out.at = before;
        if (size <= frameMax) break;
        const reason = `its ${size} bytes are over the broker's stream.frame_max of ${frameMax}`;
        impossible.set(output, { output, kind: 'impossible', reason });
      }
      out.patch(counter - 4, count);
      if (count > 0) out.close(frame);
      else out.at = start;
    }
    this.connection.write(out.written);
    return impossible;
  }

  /** A repeat is confirmed at once, and so may pass earlier outputs. */
  private confirm(frame: ByteReader): void {
    this.alarmMonitor.recordConfirm();
    frame.skip(1);
    let flight: Flight | undefined;
    for (let left = frame.u32(); left > 0; left--) {
      const number = frame.u64();
      if (!flight || number < flight.first || number > flight.last)
        flight = this.flying.find(({ first, last }) => first <= number && number <= last);
      if (flight && --flight.unconfirmed === 0) flight.land();
    }
    this.flying = this.flying.filter(({ unconfirmed }) => unconfirmed > 0);
  }
}
