import { randomUUID } from 'node:crypto';
import type { Refusal } from '../core/broker.js';
import type { Clock } from '../core/clock.js';
import type { HealthReporter } from '../core/health.js';
import { DEAD_LETTER_SINK, type Destination, type Output } from '../core/message.js';
import { describeDestination } from '../core/names.js';
import type { Counts } from '../core/telemetry.js';
import { abortable, childOf, sleep } from '../core/waiting.js';
import type { DeadLetter } from '../dead-letters/letter.js';
import { messagesOf, splitRefused } from '../dead-letters/parts.js';
import { DirectTransport } from './direct-transport.js';
import { dropsRefusal, type Target } from './targets.js';
import { type RefusalPolicy, Writer } from './writer.js';

/** The wait before a letter that cannot be stored at all is tried again. */
const HOPELESS_WAIT = 15_000;

/** Keeps outputs that cannot be delivered as dead letters. */
export class Parking {
  /** `letters` is the dead-letter queue of the source queue `queue`. */
  constructor(
    private readonly letters: Target,
    private readonly queue: string,
    private readonly clock: Clock,
    private readonly health: HealthReporter,
    private readonly counts: Counts,
  ) {}

  /** Drops what the sink's options give up, and parks what will never get through. */
  policyFor(target: Target, ended: AbortSignal): RefusalPolicy {
    const parkAfter = target.sink?.parkAfter ?? Infinity;
    return async (all, waitedMs) => {
      const refusals = all.filter((it) => !dropsRefusal(target, it, this.health));
      const isHopeless = ({ kind }: Refusal): boolean =>
        kind === 'impossible' || (kind === 'unroutable' && waitedMs >= parkAfter);
      const hopeless = refusals.filter(isHopeless);
      if (hopeless.length > 0) await this.park(target.destination, hopeless, ended);
      return refusals.filter((it) => !isHopeless(it));
    };
  }

  /** Through a writer of its own, since the one that asks may be the dead letters' and is waiting. */
  async park(from: Destination, refusals: readonly Refusal[], ended: AbortSignal): Promise<void> {
    const { letters, health } = this;
    const messages =
      from.sink === DEAD_LETTER_SINK
        ? await this.split(refusals, ended)
        : this.wrap(from, refusals);
    const over = childOf(ended);
    const writer = new Writer(new DirectTransport(letters, health), health, over.signal);
    try {
      await abortable(writer.write(messages, 0, this.policyFor(letters, ended)), ended);
    } finally {
      over.abort();
      await writer.close();
    }
  }

  private async split(refusals: readonly Refusal[], ended: AbortSignal): Promise<Output[]> {
    const parts = refusals.map(({ output, sizeLimit }) => splitRefused(output, sizeLimit));
    if (parts.some(({ length }) => length === 0)) {
      this.health.raise('parking', `cannot store a dead letter: ${refusals[0]?.reason}`);
      await sleep(HOPELESS_WAIT, ended);
      this.health.forget('parking');
    }
    return parts.flatMap((it, index) => (it.length > 0 ? it : refusals[index]!.output));
  }

  private wrap(from: Destination, refusals: readonly Refusal[]): Output[] {
    const { connection, queue } = this.letters.destination;
    this.counts.deadLetters += refusals.length;
    this.health.notice(
      'parked',
      `parked an output for ${describeDestination(from)} as a dead letter: ${refusals[0]?.reason}`,
    );
    return refusals.flatMap(({ output: { routingKey, body, properties }, kind, reason }) => {
      const letter: DeadLetter = {
        id: randomUUID(),
        kind: 'output',
        reason: kind === 'impossible' ? 'unpublishable' : 'undeliverable',
        error: reason,
        attempts: 1,
        deaths: 1,
        failedAt: new Date(this.clock.now()).toISOString(),
        queue: this.queue,
        exchange: from.exchange,
        connection: from.connection === connection ? undefined : from.connection,
        ...{ routingKey, body, properties },
      };
      return messagesOf(letter, queue!);
    });
  }
}
