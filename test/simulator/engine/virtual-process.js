/** An operating system process: it owns events and timers, has a wall clock, and can be frozen or killed. */
export class VirtualProcess {
  isAlive = true;
  frozenUntilMs = 0;
  clockOffsetMs = 0;
  /** For each server, the time until which the network between it and this process delivers nothing. */
  stalledUntilMs = { broker: 0, store: 0 };
  /** The timers that the process has set, and that have neither fired nor been cleared. */
  timers = new Set();
  #exitListeners = [];
  #failpoints = [];

  constructor(loop, name) {
    this.loop = loop;
    this.name = name;
  }

  get isFrozen() {
    return this.frozenUntilMs > this.loop.nowMs;
  }

  /** When it can next read a socket. After a freeze, Node runs the overdue timers first. */
  get nextReadMs() {
    return this.isFrozen ? this.frozenUntilMs + 1 : this.loop.nowMs;
  }

  /** Runs `work` in this process. Resolves with `{ value }` or `{ error }`, which is also the result if the process exits. */
  run(work) {
    return new Promise((resolve) => {
      const finish = (result) => this.loop.schedule(0, () => resolve(result));
      const runWork = async () => work();
      this.onExit(() => finish({ error: new Error(`${this.name} has exited`) }));
      this.loop.schedule(
        0,
        () =>
          runWork().then(
            (value) => this.isAlive && finish({ value }),
            (error) => this.isAlive && finish({ error }),
          ),
        this,
      );
    });
  }

  /** Calls `listener` when the process exits, or at once if it has. */
  onExit(listener) {
    if (this.isAlive) {
      this.#exitListeners.push(listener);
    } else {
      listener();
    }
  }

  /** Ends the process at once. The rest of the running event has no effect outside it. */
  kill() {
    if (this.isAlive) {
      this.isAlive = false;
      this.#exitListeners.splice(0).forEach((listener) => listener());
    }
  }

  /** Calls `action` just after the process has started `count` more operations that match `operation`, which may be 'any'. */
  addFailpoint({ operation, count }, action) {
    this.#failpoints.push({ operation, remainingCount: count, action });
  }

  /** The broker and store clients call this for each request that they send. */
  recordOperation(operation) {
    if (this.#failpoints.length === 0) {
      return;
    }
    for (const failpoint of this.#failpoints) {
      const matches = failpoint.operation === 'any' || failpoint.operation === operation;
      if (matches && --failpoint.remainingCount === 0) {
        failpoint.action();
      }
    }
    this.#failpoints = this.#failpoints.filter(({ remainingCount }) => remainingCount > 0);
  }
}
