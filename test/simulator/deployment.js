import { Replica } from './replica.js';

const MAX_RESTART_DELAY_MS = 2000;

/** Keeps replicas running, as an orchestrator does. A slot restarts its replica whenever that exits. */
export class Deployment {
  slots = [];
  #simulation;
  #lastChange = Promise.resolve();

  /** `options` are those of the release that new slots get. */
  constructor(simulation, options) {
    this.#simulation = simulation;
    this.options = options;
  }

  get replicas() {
    return this.slots.map(({ replica }) => replica).filter(({ process }) => process.isAlive);
  }

  get runningReplicas() {
    return this.replicas.filter(({ state }) => state === 'running');
  }

  /** Returns the slot at `index`, counted around the list, or `undefined` if there is none. */
  getSlot(index) {
    return this.slots[index % this.slots.length];
  }

  addSlot(options = this.options) {
    const slot = { options, replica: undefined };
    this.slots.push(slot);
    this.#simulation.history.recordRelease(options, this.slots.length);
    this.#startReplica(slot);
    return slot;
  }

  async removeSlot(slot) {
    slot.isRemoved = true;
    await slot.replica.stop();
    this.slots = this.slots.filter((other) => other !== slot);
  }

  /** Returns the number of slots that there were. */
  async removeAllSlots() {
    const { slots } = this;
    await Promise.all(slots.map((slot) => this.removeSlot(slot)));
    return slots.length;
  }

  addSlots(count) {
    for (let index = 0; index < count; index++) {
      this.addSlot();
    }
  }

  /** Runs `change` after the earlier ones, since an orchestrator applies one change at a time. */
  applyChange(change) {
    this.#lastChange = this.#lastChange.then(change);
    return this.#lastChange;
  }

  #startReplica(slot) {
    const { loop, random } = this.#simulation;
    slot.replica = new Replica(this.#simulation, slot.options);
    slot.replica.process.onExit(() => {
      const delayMs = slot.restartDelayMs ?? random.nextInteger(10, MAX_RESTART_DELAY_MS);
      slot.restartDelayMs = undefined;
      loop.schedule(delayMs, () => slot.isRemoved || this.#startReplica(slot));
    });
    void slot.replica.start();
  }
}
