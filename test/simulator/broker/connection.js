import { unavailable } from '../library.js';
import { Pipe } from './pipe.js';

const REQUEST_TIMEOUT_MS = 10_000;
/** How many heartbeat intervals of silence each end tolerates. */
const MISSED_HEARTBEATS = { client: 2, server: 3 };

/** A connection between a process and the broker. Its two ends learn of its loss at different times. */
export class Connection {
  /** Set once the client knows that the connection is lost. */
  lossReason = undefined;
  /** The alarm that the broker has reported to the client. */
  blockedReason = undefined;
  isOpenOnServer = true;
  /** What the client's end has open. Each has a method `lose(reason)`. */
  clientResources = new Set();
  /** What the broker's end has open. Each has a method `close()`. */
  serverResources = new Set();

  /** `blockingAlarms` are the kinds of alarm that stop the broker from reading a connection that publishes. */
  constructor(server, process, { heartbeatMs, blockingAlarms = ['memory', 'disk'] }) {
    this.server = server;
    this.process = process;
    this.heartbeatMs = heartbeatMs;
    this.blockingAlarms = blockingAlarms;
    this.toServer = new Pipe(server, process, undefined);
    this.toClient = new Pipe(server, process, process);
    server.connections.add(this);
    process.onExit(() => {
      // A process loses what it has not yet written to the socket.
      this.toServer.truncate(server.random.nextInteger(0, 3));
      this.toClient.close();
      this.#sendClose();
    });
  }

  /** Sends a frame that has no reply. */
  send(operation, frame) {
    if (!this.lossReason && this.process.isAlive) {
      this.toServer.send(frame);
      this.process.recordOperation(operation);
    }
  }

  /** Runs `execute` on the broker. Settles as it does, or rejects after a timeout or a loss. */
  request(operation, execute, timeoutMs = REQUEST_TIMEOUT_MS) {
    return new Promise((resolve, reject) => {
      if (this.lossReason) {
        throw this.lossReason;
      }
      const { loop } = this.server;
      const settle = (callback, value) => {
        loop.cancel(timeout);
        this.clientResources.delete(pendingRequest);
        callback(value);
      };
      const pendingRequest = { lose: (reason) => settle(reject, reason) };
      const timeout = loop.schedule(
        timeoutMs,
        () => settle(reject, unavailable(`RabbitMQ did not answer in ${timeoutMs / 1000} s`)),
        this.process,
      );
      this.clientResources.add(pendingRequest);
      this.send(operation, () => {
        try {
          const result = execute();
          this.toClient.send(() => settle(resolve, result));
        } catch (error) {
          if (!error.code) {
            throw error;
          }
          this.toClient.send(() => settle(reject, error));
        }
      });
    });
  }

  /** Call on the broker for each publish. Under an alarm the broker stops reading after it. */
  blockIfAlarmed() {
    const { alarm } = this.server;
    if (this.blockingAlarms.includes(alarm)) {
      this.toServer.setPaused(true);
      this.toClient.send(() => (this.blockedReason = `low on ${alarm}`));
    }
  }

  unblock() {
    this.toServer.setPaused(false);
    this.toClient.send(() => (this.blockedReason = undefined));
  }

  /** Closes the client's end. Call it in the client's process. */
  closeOnClient(reason) {
    if (this.lossReason) {
      return;
    }
    this.lossReason = reason;
    this.toClient.close();
    this.#sendClose();
    for (const resource of [...this.clientResources]) {
      resource.lose(reason);
    }
  }

  /** Closes the broker's end, which requeues the connection's deliveries. */
  closeOnServer() {
    if (!this.isOpenOnServer) {
      return;
    }
    this.isOpenOnServer = false;
    this.server.connections.delete(this);
    this.toServer.close();
    this.toClient.send(() => this.#loseOnClient('closed'));
    for (const resource of [...this.serverResources]) {
      resource.close();
    }
  }

  /** Drops all traffic for good. `notifiedEnds` has 'client', 'server', both or neither. The others wait for heartbeats. */
  cut(notifiedEnds) {
    this.toServer.close();
    this.toClient.close();
    const getDelayMs = (end) =>
      notifiedEnds.includes(end)
        ? this.server.random.nextLatency(this.server.latencyMs)
        : MISSED_HEARTBEATS[end] * this.heartbeatMs;
    const { loop } = this.server;
    loop.schedule(getDelayMs('client'), () => this.#loseOnClient('reset'), this.process);
    loop.schedule(getDelayMs('server'), () => this.closeOnServer());
  }

  /** Makes each of `ends` close the connection if a silence of `durationMs` outlasts its heartbeat timeout. */
  expectSilence(durationMs, ends) {
    const { loop } = this.server;
    const [clientTimeoutMs, serverTimeoutMs] = ['client', 'server'].map((end) =>
      ends.includes(end) ? MISSED_HEARTBEATS[end] * this.heartbeatMs : Infinity,
    );
    if (durationMs > clientTimeoutMs) {
      loop.schedule(clientTimeoutMs, () => this.#loseOnClient('heartbeat timeout'), this.process);
    }
    if (durationMs > serverTimeoutMs) {
      loop.schedule(serverTimeoutMs, () => this.closeOnServer());
    }
  }

  #loseOnClient(cause) {
    this.closeOnClient(unavailable(`Lost the connection to RabbitMQ (${cause})`));
  }

  /** A broker that does not read the connection notices its end by heartbeats only. */
  #sendClose() {
    if (this.isOpenOnServer) {
      this.toServer.send(() => this.closeOnServer());
      this.expectSilence(Infinity, ['server']);
    }
  }
}

/** Keeps one connection, and opens another on demand after a loss. */
export class Connector {
  #connection;
  #opening;
  #closeReason;

  /** `options` are those of `Connection`, and `connectTimeoutMs`. */
  constructor(server, process, options) {
    this.server = server;
    this.process = process;
    this.options = options;
  }

  async getConnection() {
    if (this.#closeReason) {
      throw this.#closeReason;
    }
    if (!this.#connection || this.#connection.lossReason) {
      this.#connection = new Connection(this.server, this.process, this.options);
      this.#opening = this.#open(this.#connection);
    }
    return this.#opening;
  }

  close(reason) {
    this.#closeReason = reason;
    this.#connection?.closeOnClient(reason);
  }

  async #open(connection) {
    const handshake = () => {
      if (!this.server.isRunning) {
        throw unavailable('ECONNREFUSED');
      }
    };
    try {
      await connection.request('connect', handshake, this.options.connectTimeoutMs);
      return connection;
    } catch (cause) {
      const error = unavailable(`Cannot connect to RabbitMQ (${cause.message})`);
      connection.closeOnClient(error);
      throw error;
    }
  }
}
