import type { Broker, ConsumerChannel, Delivery, QueueInfo } from '../core/broker.js';
import { Condition } from '../core/condition.js';
import { MIB } from '../core/limits.js';
import { atMost, sleep } from '../core/waiting.js';

const ROUND_MESSAGES = 1000;
const ROUND_BYTES = 32 * MIB;
/** A round ends after this long with no delivery: another reader or a TTL took the rest. */
const SILENCE = 3000;

/** Takes deliveries until there are `count`, or until they stop coming. */
export async function gather(
  taken: () => number,
  count: number,
  arrived: Condition,
  lost: AbortSignal,
): Promise<void> {
  for (let before = -1; taken() < count && taken() > before;) {
    before = taken();
    await atMost(
      SILENCE,
      arrived.until(() => taken() >= count, lost),
    );
    lost.throwIfAborted();
  }
}

/**
 * How many messages a queue holds, once a reader that has just left has given its own back. The
 * wait is bounded: a consumer on a node that is down stays listed until that node returns.
 * `isSettled` ends the wait on a queue that has idle consumers.
 */
export async function settledDepth(
  broker: Broker,
  queue: string,
  signal: AbortSignal,
  isSettled: (info: QueueInfo) => boolean = () => false,
): Promise<number> {
  for (let tries = 1; ; tries++) {
    const info = await broker.inspectQueue(queue);
    if (!info?.consumers || isSettled(info) || tries === 40) return info?.messages ?? 0;
    await sleep(50, signal);
  }
}

/**
 * Gives the first `count` messages of a queue, some at a time. Those that the caller does not
 * acknowledge stay held until the channel closes, so that none comes twice.
 */
export async function* browse(
  channel: ConsumerChannel,
  queue: string,
  count: number,
): AsyncGenerator<Delivery[]> {
  const arrived = new Condition();
  for (let left = count, size = 8; left > 0;) {
    const round: Delivery[] = [];
    const wanted = Math.min(size, left);
    await channel.consume(queue, wanted, (delivery) => {
      round.push(delivery);
      arrived.notify();
    });
    await gather(() => round.length, wanted, arrived, channel.lost);
    await channel.cancel();
    if (round.length === 0) return;
    left -= round.length;
    const average = round.reduce((bytes, { content }) => bytes + content.length, 1) / round.length;
    size = Math.min(ROUND_MESSAGES, size * 8, Math.ceil(ROUND_BYTES / average));
    yield round;
  }
}
