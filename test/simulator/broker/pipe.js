import { Fifo } from '../library.js';

/** One direction of a TCP connection. Frames arrive late and in packets of any size, but always in order. */
export class Pipe {
  #packets = new Fifo();
  #openPacket;
  #deliveryEvent;
  #isPaused = false;
  #isClosed = false;

  /** `receiver` is the process that the frames run in, or `undefined` for the broker. */
  constructor(server, process, receiver) {
    this.server = server;
    this.process = process;
    this.receiver = receiver;
  }

  /** `frame` is a function, which runs when it arrives. */
  send(frame) {
    if (this.#isClosed) {
      return;
    }
    const { loop, random, latencyMs } = this.server;
    const packet = this.#openPacket;
    const fitsPacket =
      packet?.sentInEvent === loop.eventCount && !random.nextBoolean(0.2 / packet.frames.length);
    if (fitsPacket) {
      packet.frames.push(frame);
      return;
    }
    this.#openPacket = {
      frames: [frame],
      sentInEvent: loop.eventCount,
      arrivalMs: loop.nowMs + random.nextLatency(latencyMs),
    };
    this.#packets.push(this.#openPacket);
    this.#scheduleDelivery();
  }

  /** While paused, the receiver does not read. */
  setPaused(isPaused) {
    this.#isPaused = isPaused;
    this.#scheduleDelivery();
  }

  /** Keeps the first `count` packets that are in transit, and drops the others. */
  truncate(count) {
    this.#openPacket = undefined;
    for (const packet of this.#packets.drain().slice(0, count)) {
      this.#packets.push(packet);
    }
  }

  /** Drops every frame that is in transit or is sent later. */
  close() {
    this.#isClosed = true;
    this.truncate(0);
  }

  #scheduleDelivery() {
    const packet = this.#packets.peek();
    if (packet && !this.#deliveryEvent && !this.#isPaused) {
      const { loop } = this.server;
      const timeMs = Math.max(
        packet.arrivalMs,
        this.process.stalledUntilMs.broker,
        this.receiver?.nextReadMs ?? 0,
        loop.nowMs,
      );
      this.#deliveryEvent = loop.schedule(timeMs - loop.nowMs, this.#deliver, this.receiver);
    }
  }

  #deliver = () => {
    this.#deliveryEvent = undefined;
    const isStalled = this.process.stalledUntilMs.broker > this.server.loop.nowMs + 1e-6;
    const packet = isStalled || this.#isPaused ? undefined : this.#packets.shift();
    if (packet === this.#openPacket) {
      this.#openPacket = undefined;
    }
    this.#scheduleDelivery();
    for (const frame of packet?.frames ?? []) {
      if (!this.#isClosed) {
        frame();
      }
    }
  };
}
