import { EventEmitter } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { WORKER_BUNDLE } from '../support/bundles.js';
import { Child } from '../support/process.js';
import { trackWait, until } from '../support/wait.js';

const STATUS_TIMEOUT_MS = 5000;
const LAUNCHER_PATH = fileURLToPath(new URL('launch-worker.js', import.meta.url));

/** A running worker.js, as the suite sees it. */
export class Worker extends Child {
  started = false;
  checkpoints = 0;
  #replies = new EventEmitter();
  #lastStatus;
  #asked = 0;

  constructor(settings, cwd) {
    super(process.execPath, [LAUNCHER_PATH, JSON.stringify(settings), WORKER_BUNDLE], {
      cwd,
      // An inherited NODE_EXTRA_CA_CERTS would add 200 ms to each start.
      env: { PATH: process.env.PATH },
      ipc: true,
    });
    this.process.on('error', () => {});
    this.process.on('message', ({ id, status, started, checkpoint }) => {
      if (started) this.started = true;
      else if (checkpoint) this.checkpoints++;
      else this.#replies.emit(id, status);
    });
  }

  until(probe, what, timeout = 90_000) {
    const explain = () =>
      `${what}.\nThe worker said:\n${this.output.slice(-3000)}\nIts last status: ${JSON.stringify(this.#lastStatus)}`;
    return until(probe, explain, timeout);
  }

  /** Waits for a checkpoint after this moment. */
  working(timeout) {
    const before = this.checkpoints;
    return this.until(() => this.checkpoints > before, 'a checkpoint', timeout);
  }

  async status() {
    await this.until(() => this.started, 'the start');
    const id = String(this.#asked++);
    const reply = new Promise((resolve) => this.#replies.once(id, resolve));
    // The callback takes the error of a closed channel, which would otherwise reject `exited`.
    this.process.send({ id }, () => {});
    const replyOrExit = Promise.race([reply, this.exited.then(() => ({}))]);
    this.#lastStatus = await trackWait(`the status of worker ${this.process.pid}`, replyOrExit);
    return this.#lastStatus;
  }

  /** Returns the worker's current status and the end of its output, also if it does not respond. */
  async describeState() {
    let state = this.alive ? 'is starting' : `exited with ${await this.exited}`;
    if (this.alive && this.started) {
      state = await Promise.race([
        this.status().then((status) => `has the status ${JSON.stringify(status)}`),
        sleep(STATUS_TIMEOUT_MS, `sent no status in ${STATUS_TIMEOUT_MS} ms`, { ref: false }),
      ]);
    }
    return `Worker ${this.process.pid} completed ${this.checkpoints} checkpoints and ${state}. Its output ends with:\n${this.output.slice(-1500)}`;
  }

  /** Sends SIGKILL as soon as the worker reports its next checkpoint. */
  async killAtCheckpoint() {
    this.process.on('message', ({ checkpoint }) => checkpoint && this.signal('SIGKILL'));
    await this.working();
    await this.exited;
  }

  stalled(pattern) {
    return this.until(
      async () => pattern.test((await this.status()).reasons.join()),
      `a stall with ${pattern}`,
    );
  }

  /** Stops it gracefully, and throws unless it then exits by itself. */
  async stop() {
    await this.until(() => this.started, 'the start');
    const code = await trackWait(
      `worker ${this.process.pid} to exit after SIGTERM`,
      this.kill('SIGTERM'),
    );
    if (code !== 0) throw new Error(`The worker ended with ${code}:\n${this.output}`);
  }
}
