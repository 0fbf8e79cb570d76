import type { Broker, BrokerLock } from '../core/broker.js';
import { cannotWrite, publishNote } from '../core/note.js';
import { atMost } from '../core/waiting.js';

const SPEC = {
  arguments: { 'x-queue-type': 'quorum', 'x-single-active-consumer': true, 'x-max-length': 1 },
};
const DELIVERY_WAIT = 500;

/**
 * The holder is the active consumer of a quorum queue, which only a delivery shows. An exclusive
 * queue would be simpler, but when its node dies, RabbitMQ 4.2 keeps it locked until that is back.
 */
export async function takeLock(broker: Broker, name: string): Promise<BrokerLock | undefined> {
  await broker.declareQueue(name, SPEC);
  const channel = await broker.openConsumer();
  let lock: BrokerLock | undefined;
  try {
    let onActive!: (lock: BrokerLock) => void;
    const active = new Promise<BrokerLock>((resolve) => (onActive = resolve));
    await channel.consume(name, 1, (delivery) => {
      channel.ack(delivery, false);
      onActive({ lost: channel.lost, release: () => channel.close() });
    });
    await sendProbe(broker, name);
    return (lock = await atMost(DELIVERY_WAIT, active));
  } finally {
    if (!lock) await channel.close();
  }
}

async function sendProbe(broker: Broker, name: string): Promise<void> {
  const publisher = await broker.openPublisher();
  const probe = { routingKey: name, body: Buffer.alloc(0), properties: {} };
  const refusal = await publishNote(publisher, probe).finally(() => publisher.close());
  // A full queue holds an earlier probe, which serves as well.
  if (refusal && refusal.kind !== 'full') throw cannotWrite(refusal);
}
