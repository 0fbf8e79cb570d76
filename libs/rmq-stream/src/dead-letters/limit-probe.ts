// A policy's delivery limit cannot be read over AMQP, so it is measured, on the queue itself.
import { randomUUID } from 'node:crypto';
import type { Broker, ConsumerChannel, Delivery } from '../core/broker.js';
import { Condition } from '../core/condition.js';
import { publishNote } from '../core/note.js';
import { atMost, ignore } from '../core/waiting.js';
import { PREFIX } from './letter.js';

const PROBE_HEADER = `${PREFIX}probe`;
/** A probe that is not redelivered in this time counts as deleted. */
const REDELIVERY_TIMEOUT_MS = 1000;
/** Dead letters that arrive during the measurement are ahead of the probe. */
const PREFETCH_COUNT = 100;

/** Whether `delivery` is a probe, such as one that a reader left when it died. */
export function isProbe({ properties }: Delivery): boolean {
  return properties.headers?.[PROBE_HEADER] !== undefined;
}

/** Measures how often one queue lets a message be returned. */
export class LimitProbe {
  /** The other messages that were delivered during the measurement. They are unacknowledged. */
  readonly otherDeliveries: Delivery[] = [];
  private readonly id = randomUUID();
  private readonly arrived = new Condition();
  private probe: Delivery | undefined;

  /** `channel` must hold all of the queue's messages, so that the probe is the next to be delivered. */
  constructor(
    private readonly broker: Broker,
    private readonly channel: ConsumerChannel,
    private readonly queue: string,
  ) {}

  /** Returns whether an empty message was seen to survive `returnCount` returns. */
  async survivesReturns(returnCount: number): Promise<boolean> {
    await this.channel.consume(this.queue, PREFETCH_COUNT, (delivery) => this.receive(delivery));
    let isAlive = (await this.publishProbe().catch(ignore)) && (await this.waitForProbe());
    for (let count = 0; isAlive && count < returnCount; count++) {
      const probe = this.probe!;
      this.probe = undefined;
      this.channel.requeue(probe);
      isAlive = await this.waitForProbe();
    }
    await this.channel.cancel();
    if (this.probe) {
      this.channel.ack(this.probe, false);
    }
    return isAlive === true;
  }

  private receive(delivery: Delivery): void {
    if (delivery.properties.headers?.[PROBE_HEADER] === this.id) {
      this.probe = delivery;
      this.arrived.notify();
    } else {
      this.otherDeliveries.push(delivery);
    }
  }

  private async publishProbe(): Promise<boolean> {
    const publisher = await this.broker.openPublisher();
    const refusal = await publishNote(publisher, {
      routingKey: this.queue,
      body: Buffer.alloc(0),
      properties: { headers: { [PROBE_HEADER]: this.id } },
    }).finally(() => publisher.close());
    return refusal === undefined;
  }

  private async waitForProbe(): Promise<boolean> {
    const hasArrived = (): boolean => this.probe !== undefined;
    await atMost(REDELIVERY_TIMEOUT_MS, this.arrived.until(hasArrived, this.channel.lost));
    this.channel.lost.throwIfAborted();
    return hasArrived();
  }
}
