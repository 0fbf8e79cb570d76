/** The readable history of a run. */
export class Trace {
  lines = [];

  constructor(loop, isEnabled) {
    this.loop = loop;
    this.isEnabled = isEnabled;
  }

  add(actor, text) {
    if (this.isEnabled) {
      this.lines.push(`${this.loop.nowMs.toFixed(3).padStart(11)} ${actor.padEnd(9)} ${text}`);
    }
  }
}
