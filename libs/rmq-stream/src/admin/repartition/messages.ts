// Moves queued messages and dead letters to the partitions of their keys.
import type { Broker, ConsumerChannel, Delivery, PublisherChannel } from '../../core/broker.js';
import { Condition } from '../../core/condition.js';
import { misuse } from '../../core/errors.js';
import type { IncomingMessage, Output } from '../../core/message.js';
import { HEADERS, names } from '../../core/names.js';
import { cannotWrite } from '../../core/note.js';
import { asText, quote } from '../../core/text.js';
import { DeadLetterQueue } from '../../dead-letters/dead-letter-queue.js';
import { messageOf, openMessage } from '../../input/input.js';
import { SourceQueue } from '../../input/source-queue.js';
import { unwrap, wrap } from '../../input/wrapping.js';
import type { Firing } from '../../processing/firing.js';
import { readdressed } from '../../state/former-ids.js';
import { markKey, readMark } from '../../state/pack-marks.js';
import { decodeStored } from '../../state/storable.js';
import { gather, settledDepth } from '../../topology/browse.js';
import { ensureQueue, KEEPING } from '../../topology/ensure.js';
import type { OnProgress } from '../store-access.js';
import { type Layout, MESSAGES_PER_ROUND } from './layout.js';
import type { OldStores } from './stored-data.js';

/** Gives a message's key. It may throw. */
export type KeyFinder = (message: IncomingMessage) => unknown;

/** How the operator has said that keys are found. It names a field or a header, unless it is a function of theirs. */
export interface KeyRule {
  readonly find: KeyFinder;
  readonly field?: string;
  readonly header?: string;
}

/** A message that is to go as it is, and its key if that can be told. */
interface Keyed {
  readonly message: IncomingMessage;
  readonly key: string | undefined;
}

function keyOf(
  message: IncomingMessage,
  kind: string | undefined,
  find: KeyFinder,
): string | undefined {
  try {
    return kind === 'firing' ? decodeStored<Firing>(message.body).key : asText(find(message));
  } catch {
    return undefined;
  }
}

/** Moves the messages of one source. */
export class MessageMover {
  /** How many had no key, and stayed with their neighbours. Their handler's `key` will fail too. */
  keyless = 0;

  /** `run` names this repartition, and marks what it has moved. */
  constructor(
    private readonly broker: Broker,
    private readonly source: string,
    private readonly find: KeyFinder,
    private readonly from: Layout,
    private readonly to: Layout,
    private readonly old: OldStores,
    private readonly run: string,
  ) {}

  /** Throws if the first messages show that `find` does not give the key by which they were partitioned. */
  async checkKeys(): Promise<void> {
    for (const index of this.from.indexes) {
      const queue = this.from.queue(this.source, index);
      // A look is a redelivery, and the move itself may need one.
      if ((await new SourceQueue(queue, this.broker, undefined).deliveryLimit()) < 2) continue;
      const channel = await this.broker.openConsumer();
      try {
        const round = await this.take(
          channel,
          queue,
          await settledDepth(this.broker, queue, channel.lost),
        );
        await this.spare(round, queue, channel);
        const keys = (await Promise.all(round.map((it) => this.open(it, index))))
          .flat()
          .map(({ key }) => key);
        const wrong = keys.filter((key) => key === undefined || this.from.indexOf(key) !== index);
        if (wrong.length > keys.length / 4)
          throw misuse(
            `Of the first ${keys.length} messages in ${quote(queue)}, ${wrong.length} ${wrong.includes(undefined) ? 'have no such key' : 'have a key of another partition'}. Check the flag that gives the key.`,
          );
      } finally {
        await channel.close();
      }
    }
  }

  /**
   * Each goes to the tail of its new queue, which may be its old one, so the first that has been moved
   * ends a queue. An interruption repeats one round, in order, and dedup drops that.
   */
  async moveQueued(index: number | undefined, onProgress: OnProgress): Promise<void> {
    const queue = this.from.queue(this.source, index);
    const [channel, publisher] = [
      await this.broker.openConsumer(),
      await this.broker.openPublisher(),
    ];
    const depthOf = (name: string): Promise<number> =>
      settledDepth(this.broker, name, channel.lost);
    const [what, total] = [`messages of ${quote(queue)}`, await depthOf(queue)];
    const move = async (round: readonly Delivery[]): Promise<void> => {
      await this.forward(round, index, publisher);
      for (const delivery of round) channel.ack(delivery, false);
    };
    const moveHeld = async (): Promise<void> => {
      const holding = names.holding(queue);
      for (let left = await depthOf(holding); left > 0; left -= MESSAGES_PER_ROUND)
        await move(await this.take(channel, holding, left));
    };
    try {
      await moveHeld();
      for (let left = total; left > 0; left -= MESSAGES_PER_ROUND) {
        const round = (await this.take(channel, queue, left)).filter(
          (it) => it.properties.headers?.[HEADERS.moved] !== this.run,
        );
        await ((await this.spare(round, queue, channel)) ? moveHeld() : move(round));
        if (round.length < MESSAGES_PER_ROUND) break;
        onProgress(total - left, total, what);
      }
      await channel.ping();
      onProgress(total, total, what);
    } finally {
      await Promise.all([channel.close(), publisher.close()]);
    }
  }

  /** A letter names the queue that a replay sends it to. */
  readdressLetters(letters: string, onProgress: OnProgress): Promise<void> {
    return new DeadLetterQueue(letters, this.source, () => this.broker).rewrite(
      (letter) => {
        const { body, properties, exchange, routingKey, kind, queue } = letter;
        const key = keyOf(
          { body, properties, envelope: { exchange, routingKey, redelivered: false } },
          kind,
          this.find,
        );
        const next = this.queueOf(key, undefined);
        const isOwn = this.from.indexes.some((it) => this.from.queue(this.source, it) === queue);
        if (kind === 'output' || !isOwn || next === queue) return undefined;
        return { ...letter, queue: next, routingKey: routingKey === queue ? next : routingKey };
      },
      (seen, total) => onProgress(seen, total, `dead letters of ${quote(this.source)}`),
    );
  }

  /** Each try of the command redelivers a round. One that nears the delivery limit goes to the holding queue, which has none. */
  private async spare(
    round: readonly Delivery[],
    queue: string,
    channel: ConsumerChannel,
  ): Promise<boolean> {
    if (
      !round[0]?.fields.redelivered ||
      !(await new SourceQueue(queue, this.broker, undefined).endangers(round))
    )
      return false;
    const holding = names.holding(queue);
    await ensureQueue(this.broker, holding, undefined, { ...KEEPING, isNeededNow: true });
    const publisher = await this.broker.openPublisher();
    const [refusal] = await publisher.publish(
      '',
      round.map((it) => wrap({ message: messageOf(it), isSuspect: false }, holding)),
    );
    if (refusal) throw cannotWrite(refusal);
    for (const delivery of round) channel.ack(delivery, false);
    await Promise.all([channel.ping(), publisher.close()]);
    return true;
  }

  private queueOf(key: string | undefined, index: number | undefined): string {
    return this.to.queue(
      this.source,
      key === undefined ? (index ?? 0) % this.to.count! : this.to.indexOf(key),
    );
  }

  private async take(channel: ConsumerChannel, queue: string, most: number): Promise<Delivery[]> {
    const [round, arrived, count] = [
      [] as Delivery[],
      new Condition(),
      Math.min(most, MESSAGES_PER_ROUND),
    ];
    if (count === 0) return round;
    await channel.consume(queue, count, (delivery) => (round.push(delivery), arrived.notify()));
    await gather(() => round.length, count, arrived, channel.lost);
    await channel.cancel();
    if (round.length < count)
      throw misuse(
        `${quote(queue)} gave fewer messages than it had. Stop whatever else reads it, and run this again.`,
      );
    return round;
  }

  /** A pack has records of many keys. Those that have a result already are left out. */
  private async open(delivery: Delivery, index: number | undefined): Promise<Keyed[]> {
    const queue = this.from.queue(this.source, index);
    // It may be from the holding queue, and an earlier repartition may have moved it before that.
    const whole = unwrap(unwrap(messageOf(delivery), queue).message, queue).message;
    const { message, records, replay } = openMessage(whole, queue);
    if (!records) return [{ message: whole, key: keyOf(message, replay?.kind, this.find) }];
    const key = records.pack && this.from.part(this.source, index) + markKey(records.pack.id);
    const [mark] = (key && (await this.old.get(index)?.readIds([key]))) || [];
    return [...readMark(mark, records.size)]
      .flatMap((isSettled, at) => (isSettled ? [] : records.at(at)))
      .map((record) => ({ message: record, key: keyOf(record, undefined, this.find) }));
  }

  private async forward(
    deliveries: readonly Delivery[],
    index: number | undefined,
    publisher: PublisherChannel,
  ): Promise<void> {
    const outputs: Output[] = [];
    for (const delivery of deliveries) {
      for (const { message, key } of await this.open(delivery, index)) {
        if (key === undefined) this.keyless++;
        const queue = this.queueOf(key, index);
        const output = wrap(
          {
            message: readdressed(message, this.from.queue(this.source, index), queue),
            isSuspect: false,
          },
          queue,
        );
        output.properties.headers![HEADERS.moved] = this.run;
        outputs.push(output);
      }
    }
    const [refusal] = await publisher.publish('', outputs);
    if (refusal) throw cannotWrite(refusal);
  }
}
