import { randomUUID } from 'node:crypto';
import { pack } from '../codecs/packs.js';
import { Condition } from '../core/condition.js';
import { RmqStreamError } from '../core/errors.js';
import { Fifo } from '../core/fifo.js';
import type { HealthReporter } from '../core/health.js';
import { LIMITS, MIB } from '../core/limits.js';
import { type Linked, LinkedList } from '../core/linked-list.js';
import type { MessageHeaders, MessageProperties, Output } from '../core/message.js';
import { quote } from '../core/text.js';
import { atMost, stopped } from '../core/waiting.js';
import { DirectTransport } from './direct-transport.js';
import type { Route } from './route.js';
import { StreamTransport } from './stream-transport.js';
import { dropsRefusal, isStreamed, type Target } from './targets.js';
import { cannotDeliver, type RefusalPolicy, Writer } from './writer.js';

const IN_FLIGHT = 4000;
/** Small enough that callers who wait for one batch leave the broker others to work on. */
const BATCH = { sends: 128, bytes: 4 * MIB };

interface Send extends Linked<Send> {
  readonly output: Output;
  readonly deadline: number;
  readonly resolve: () => void;
  readonly reject: (error: Error) => void;
}

/** Publishes for code outside handlers. Each send is confirmed or rejected, by a deadline. */
export class Sender {
  /** Every unsettled send, oldest first. */
  private readonly sends = new LinkedList<Send>();
  private readonly waiting = new Fifo<Send>();
  private readonly closing = new AbortController();
  private readonly settled = new Condition();
  private readonly writer: Writer;
  private bytes = 0;
  private inFlight = 0;
  private watchdog: NodeJS.Timeout | undefined;

  constructor(
    private readonly route: Route,
    private readonly target: Target,
    private readonly health: HealthReporter,
  ) {
    const transport = isStreamed(target)
      ? new StreamTransport(target)
      : new DirectTransport(target, health);
    this.writer = new Writer(transport, health, this.closing.signal);
  }

  send(
    value: unknown,
    headers: MessageHeaders | undefined,
    own: MessageProperties | undefined,
  ): Promise<void> {
    return new Promise((resolve, reject) => {
      if (this.closing.signal.aborted) throw stopped();
      if (this.sends.size >= LIMITS.waitingSends || this.bytes >= LIMITS.waitingSendBytes)
        throw this.failure(
          `${this.sends.size} sends (${this.bytes} bytes) are already waiting. Await them`,
        );
      const { sendTimeout } = this.route.sink;
      const output = this.route.encode(value, randomUUID(), headers, own);
      const send: Send = { output, deadline: performance.now() + sendTimeout, resolve, reject };
      this.sends.add(send);
      this.bytes += output.body.length;
      // After the promise continuations of this turn, so that concurrent sends share a write.
      if (this.waiting.length === 0) process.nextTick(() => this.pump());
      this.waiting.push(send);
      this.watchdog ??= setTimeout(() => this.expire(), sendTimeout);
    });
  }

  /** Gives unconfirmed sends `ms` to finish, and rejects the rest. */
  async close(ms: number): Promise<void> {
    await atMost(
      ms,
      this.settled.until(() => this.sends.size === 0, this.closing.signal),
    );
    this.closing.abort(stopped());
    clearTimeout(this.watchdog);
    for (const send of this.sends.toArray())
      this.settle(send, this.failure('the app stopped before it was confirmed'));
  }

  private pump(): void {
    while (this.waiting.length > 0 && this.inFlight < IN_FLIGHT && !this.closing.signal.aborted) {
      const batch: Send[] = [];
      for (
        let bytes = 0;
        this.waiting.length > 0 && batch.length < BATCH.sends && bytes < BATCH.bytes;
      ) {
        batch.push(this.waiting.shift()!);
        bytes += batch.at(-1)!.output.body.length;
      }
      void this.publish(batch);
    }
  }

  private async publish(batch: Send[]): Promise<void> {
    const { packed, queue } = this.route.destination;
    const outputs = batch.map(({ output }) => output);
    const packs = packed ? pack(outputs) : undefined;
    const waitingFor = (message: Output): Send[] => {
      const records = packs?.get(message) ?? [message];
      return batch.filter((it) => records.includes(it.output) && this.sends.has(it));
    };
    // A queue that has returned an output may be gone, and gets one chance to be made again.
    let mayBeGone = queue !== undefined;
    const policy: RefusalPolicy = (refusals) => {
      const kept = refusals.filter((refusal) => {
        if (refusal.kind === 'interrupted' || (refusal.kind === 'unroutable' && mayBeGone))
          return true;
        const isDropped = dropsRefusal(this.target, refusal, this.health);
        for (const send of waitingFor(refusal.output))
          this.settle(send, isDropped ? undefined : this.failure(refusal.reason));
        return false;
      });
      mayBeGone &&= !refusals.some(({ kind }) => kind === 'unroutable');
      return kept;
    };
    this.inFlight += batch.length;
    await this.writer.write(
      packs ? [...packs.keys()] : outputs,
      0,
      policy,
      (it) => waitingFor(it).length > 0,
    );
    this.inFlight -= batch.length;
    for (const send of batch) this.settle(send, undefined);
    this.pump();
  }

  private settle(send: Send, error: Error | undefined): void {
    if (!this.sends.delete(send)) return;
    this.bytes -= send.output.body.length;
    if (error) send.reject(error);
    else send.resolve();
    this.settled.notify();
  }

  private expire(): void {
    const { sends, writer, waiting } = this;
    const cause = writer.silence ?? writer.problem ?? 'the broker has not confirmed it';
    const text = `no confirm in ${this.route.sink.sendTimeout} ms, so it may or may not arrive: ${cause}`;
    while (sends.first && sends.first.deadline <= performance.now())
      this.settle(sends.first, this.failure(text));
    while (waiting.length > 0 && !sends.has(waiting.peek()!)) waiting.shift();
    const left = sends.first && Math.max(sends.first.deadline - performance.now(), 20);
    this.watchdog = left ? setTimeout(() => this.expire(), left) : undefined;
  }

  private failure(reason: string): RmqStreamError {
    const { sink, destination } = this.route;
    return new RmqStreamError(
      'SEND_FAILED',
      `Sink ${quote(sink.name)} ${cannotDeliver(destination, reason)}.`,
    );
  }
}
