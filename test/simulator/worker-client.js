import { fork } from 'node:child_process';

/** Virtual time cannot interrupt a loop of promises, so a run also has a limit in real time. */
const REQUEST_TIMEOUT_MS = 900_000;

/** Runs scenarios in a child process, since a simulation replaces the global timers. */
export class WorkerClient {
  #child;
  #ready;

  /** `mutationName` is a key of `MUTATIONS`, or `undefined` for the library as it is. */
  constructor(mutationName = undefined) {
    this.#child = fork(new URL('worker.js', import.meta.url), mutationName ? [mutationName] : [], {
      serialization: 'advanced',
      execArgv: ['--max-semi-space-size=32', '--no-flush-bytecode', '--single-threaded-gc'],
    });
    this.#ready = this.#receive('its start');
  }

  /** `request` has a `seed` or a `scenario`, and may have `isTraced`, `shrinks` and `exposedFault`. */
  async run(request) {
    await this.#ready;
    this.#child.send(request);
    return this.#receive(`seed ${request.seed ?? request.scenario.seed}`);
  }

  close() {
    this.#child.kill('SIGKILL');
  }

  #receive(description) {
    const child = this.#child;
    return new Promise((resolve, reject) => {
      const timeout = setTimeout(() => this.close(), REQUEST_TIMEOUT_MS);
      const onExit = (code, signal) => {
        clearTimeout(timeout);
        reject(
          new Error(`The simulator's worker ended with ${signal ?? code} during ${description}`),
        );
      };
      child.once('exit', onExit);
      child.once('message', (message) => {
        clearTimeout(timeout);
        child.off('exit', onExit);
        resolve(message);
      });
    });
  }
}
