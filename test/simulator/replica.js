import { SimulatedBroker, SimulatedIdleConsumers } from './broker/client.js';
import { VirtualProcess } from './engine/virtual-process.js';
import {
  CheckpointCoordinator,
  postgresSchema,
  RmqStreamHealthIndicator,
  Runtime,
  systemClock,
} from './library.js';
import { SimulatedEmbeddedStore } from './store/embedded-store.js';
import { SimulatedPostgresStore } from './store/postgres-store.js';
import { createApp } from './workload/app.js';
import { HandlerCode } from './workload/handler-code.js';

/** How long a stop may take beyond `shutdown.timeout`. */
const STOP_MARGIN_MS = 20_000;
/** How long after `close()` a process may still have a timer. */
const TIMER_RELEASE_MS = 3000;

export function getLeaseMs(options) {
  return postgresSchema.shape.lease.parse(options['postgres.lease']);
}

export function createStore({ database, scenario: { options } }, process) {
  return options['store.kind'] === 'postgres'
    ? new SimulatedPostgresStore(database, process, getLeaseMs(options))
    : new SimulatedEmbeddedStore(database, process);
}

/** One run of the app's process, with the library's real `Runtime` on simulated adapters. */
export class Replica {
  /** 'starting', 'running', 'stopping' or 'stopped'. */
  state = 'starting';
  runtime;
  startError;
  #simulation;

  constructor(simulation, options) {
    const { loop, history } = simulation;
    this.#simulation = simulation;
    this.options = options;
    this.name = `replica${history.replicas.push(this)}`;
    this.generation = history.generation;
    this.startMs = loop.nowMs;
    this.process = new VirtualProcess(loop, this.name);
    this.process.onExit(() => (this.state = 'stopped'));
    this.store = createStore(simulation, this.process);
  }

  /** Returns why the health check is down, or `undefined` if it is up. */
  getHealthReason() {
    return new RmqStreamHealthIndicator(this.runtime).check().streams.reason;
  }

  /** Resolves when the app has started or has exited. */
  async start() {
    const { trace } = this.#simulation;
    trace.add(this.name, 'starts');
    const { error } = await this.process.run(() => this.#startRuntime());
    if (error && this.process.isAlive) {
      trace.add(this.name, `fails to start: ${error.message}`);
      this.startError = error;
      await this.process.run(() => this.runtime?.kill());
      this.process.kill();
    } else if (this.state === 'starting') {
      this.state = 'running';
    }
  }

  crash() {
    if (this.process.isAlive) {
      this.#simulation.trace.add(this.name, 'crashes');
      this.#simulation.history.recordEvent('crash');
      this.process.kill();
    }
  }

  /** Sends SIGTERM, and resolves when the app has closed. An app that is still starting has no handler for it. */
  async stop() {
    const { loop, trace, history } = this.#simulation;
    const { process, runtime } = this;
    if (this.state !== 'running') {
      this.crash();
      return;
    }
    trace.add(this.name, 'stops');
    history.recordEvent('stop');
    this.state = 'stopping';
    const stopMs = loop.nowMs;
    const timeoutMs = runtime.config.shutdown.timeout + STOP_MARGIN_MS;
    const timeout = loop.schedule(timeoutMs, () => {
      if (process.frozenUntilMs < stopMs) {
        this.#simulation.reportViolation(
          'shutdown',
          `${this.name} took over ${timeoutMs} ms to stop`,
        );
      }
      this.crash();
    });
    const { error } = await process.run(() => runtime.stop().then(() => runtime.close()));
    loop.cancel(timeout);
    if (error && process.isAlive) {
      this.#simulation.reportViolation('shutdown', `${this.name} failed to stop: ${error.message}`);
    }
    this.state = 'stopped';
    loop.schedule(TIMER_RELEASE_MS, () => this.#exit(), process);
  }

  async #startRuntime() {
    const { server, trace } = this.#simulation;
    const { process, store, options, name } = this;
    const { config, handlers } = createApp(options, store, new HandlerCode(this.#simulation, this));
    const writeLog = (level) => (text) => process.isAlive && trace.add(name, `${level}: ${text}`);
    const adapters = {
      clock: systemClock,
      broker: (connection) => new SimulatedBroker(server, process, connection),
      idleConsumers: (connection) => new SimulatedIdleConsumers(server, process, connection),
      store: () => store,
    };
    const log = { log: writeLog('log'), warn: writeLog('warn'), error: writeLog('error') };
    this.runtime = new Runtime(config, adapters, log);
    const checkpoints = new CheckpointCoordinator(config.checkpoint.interval, this.runtime.clock);
    await this.runtime.start(handlers, checkpoints, undefined);
  }

  #exit() {
    const { process, name } = this;
    const { server } = this.#simulation;
    const wasFrozen = process.frozenUntilMs > process.loop.nowMs - TIMER_RELEASE_MS;
    const delaysMs = [...process.timers].map(({ delayMs }) => delayMs);
    if (delaysMs.length > 0 && !wasFrozen) {
      const text = `${name} still has timers of ${delaysMs.join(', ')} ms after it has closed`;
      this.#simulation.reportViolation('timer-leak', text);
    }
    const isLeaked = (connection) => connection.process === process && !connection.lossReason;
    if ([...server.connections].some(isLeaked)) {
      this.#simulation.reportViolation(
        'connection-leak',
        `${name} has closed, and is still connected`,
      );
    }
    process.kill();
  }
}
