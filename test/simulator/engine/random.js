import { createHash } from 'node:crypto';

/** A pseudorandom generator (sfc32). Generators with one `seed` and different `streamName`s are independent. */
export class Random {
  #state;

  constructor(seed, streamName) {
    const hash = createHash('sha256').update(`${seed} ${streamName}`).digest();
    this.#state = Uint32Array.from([0, 4, 8, 12], (offset) => hash.readUInt32BE(offset));
  }

  /** Returns a number in [0, 1). */
  nextFloat() {
    const state = this.#state;
    const result = (state[0] + state[1] + state[3]++) >>> 0;
    state[0] = state[1] ^ (state[1] >>> 9);
    state[1] = state[2] + (state[2] << 3);
    state[2] = ((state[2] << 21) | (state[2] >>> 11)) + result;
    return result / 2 ** 32;
  }

  /** Returns an integer from `min` to `max`, both included. */
  nextInteger(min, max) {
    return min + Math.floor(this.nextFloat() * (max - min + 1));
  }

  /** Returns true with the given `probability`. */
  nextBoolean(probability = 0.5) {
    return this.nextFloat() < probability;
  }

  nextBytes(count) {
    const bytes = Buffer.allocUnsafe(count);
    for (let index = 0; index < count; index++) {
      bytes[index] = this.nextInteger(0, 255);
    }
    return bytes;
  }

  /** Returns a duration near `typicalMs`. One in 20 is ten times as long, and one in 200 a hundred times. */
  nextLatency(typicalMs) {
    const percentile = this.nextFloat();
    const factor = percentile < 0.005 ? 100 : percentile < 0.05 ? 10 : 1;
    return typicalMs * factor * (0.5 + this.nextFloat());
  }

  pickElement(elements) {
    return elements[this.nextInteger(0, elements.length - 1)];
  }
}
