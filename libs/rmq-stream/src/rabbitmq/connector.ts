import type { ChannelModel } from 'amqplib';
import { hasCode, RmqStreamError, unavailable } from '../core/errors.js';
import { StallMeter } from '../core/stall-meter.js';
import { describe } from '../core/text.js';
import { abortable, atMost, childOf, ignore, onAbort, stopped, within } from '../core/waiting.js';
import { type Endpoint, type Role, VhostRefused } from './endpoints.js';
import {
  checkConnection,
  destroySocket,
  disableNagle,
  readPropertiesExactly,
  tuning,
} from './internals.js';

export interface Connection {
  readonly model: ChannelModel;
  readonly lost: AbortSignal;
  blocked: string | undefined;
  /** The largest body, once the broker has named it by refusing a larger one. */
  sizeLimit: number;
}

/** Keeps one connection for a role, opening it on demand on the first host that answers. */
export class Connector {
  private current: Promise<Connection> | undefined;
  private next = 0;
  /** For the next connection, if the last one was lost to a blocked event loop. */
  private heartbeat: number | undefined;
  private readonly closing = new AbortController();

  constructor(
    private readonly endpoints: readonly Endpoint[],
    private readonly role: Role,
    private readonly timeout: number,
  ) {}

  get(): Promise<Connection> {
    if (this.closing.signal.aborted) return Promise.reject(stopped());
    this.current ??= this.failOver().then(
      (connection) => {
        onAbort(connection.lost, () => (this.current = undefined));
        return connection;
      },
      (error: unknown) => {
        this.current = undefined;
        throw error;
      },
    );
    return this.current;
  }

  async close(): Promise<void> {
    this.closing.abort(stopped());
    const connection = await this.current?.catch(ignore);
    if (!connection) return;
    await atMost(1000, connection.model.close());
    destroySocket(connection.model);
  }

  private async failOver(): Promise<Connection> {
    const failures: string[] = [];
    let refusals = 0;
    for (let tried = 0; tried < this.endpoints.length; tried++) {
      const endpoint = this.endpoints[this.next]!;
      try {
        return watch(await this.dial(endpoint), endpoint.label, (stall) => this.allowFor(stall));
      } catch (error) {
        if (
          hasCode(error, 'ACCESS_REFUSED', 'STOPPED', 'UNSUPPORTED_DEPENDENCY', 'INVALID_OPTIONS')
        )
          throw error;
        if (error instanceof VhostRefused) refusals++;
        failures.push(`${endpoint.label} (${describe(error)})`);
        this.next = (this.next + 1) % this.endpoints.length;
      }
    }
    const code = refusals === failures.length ? 'ACCESS_REFUSED' : 'BROKER_UNAVAILABLE';
    throw new RmqStreamError(code, `Cannot connect to RabbitMQ at ${failures.sort().join(' or ')}`);
  }

  /**
   * The work that blocked the event loop will be delivered again, and must get through the next time.
   * The broker may grant less than is asked, so a second such loss turns heartbeats off.
   */
  private allowFor(stallSeconds: number | undefined): void {
    const isSecond = this.heartbeat !== undefined;
    this.heartbeat = stallSeconds && (isSecond ? 0 : Math.min(stallSeconds, 0xffff));
  }

  private async dial(endpoint: Endpoint): Promise<ChannelModel> {
    const socket = new AbortController();
    const attempt = childOf(this.closing.signal);
    const opening = endpoint.open(this.role, socket.signal, this.heartbeat);
    try {
      const late = (): Error => new Error(`no answer in ${this.timeout} ms`);
      const model = await within(this.timeout, abortable(opening, attempt.signal), late);
      checkConnection(model);
      return model;
    } catch (error) {
      socket.abort();
      opening.then((model) => destroySocket(model.on('error', ignore))).catch(ignore);
      throw error;
    } finally {
      attempt.abort();
    }
  }
}

function watch(
  model: ChannelModel,
  label: string,
  onLost: (stallSeconds: number | undefined) => void,
): Connection {
  const lost = new AbortController();
  const connection: Connection = {
    model,
    lost: lost.signal,
    blocked: undefined,
    sizeLimit: Infinity,
  };
  const { heartbeat } = tuning(model);
  const meter = new StallMeter(3000 * heartbeat);
  const lose = (error?: Error): void => {
    if (lost.signal.aborted) return;
    meter.stop();
    const stall =
      heartbeat > 0 && meter.stall > 1000 * heartbeat ? Math.ceil(meter.stall / 1000) : undefined;
    const hint =
      `. The likely cause: the event loop was blocked for ${stall} s, so no heartbeat was sent. ` +
      `Move long computations to a worker thread, or raise "heartbeat" from ${heartbeat} s`;
    const cause = error ? describe(error) : 'closed';
    onLost(stall);
    lost.abort(
      unavailable(`Lost the connection to RabbitMQ at ${label} (${cause})${stall ? hint : ''}`),
    );
  };
  disableNagle(model);
  readPropertiesExactly(model);
  model.on('error', lose);
  model.on('close', (error) => {
    lose(error);
    // A turn later, so that the last frame is written.
    setImmediate(() => destroySocket(model));
  });
  model.on('blocked', (reason) => (connection.blocked = reason));
  model.on('unblocked', () => (connection.blocked = undefined));
  return connection;
}
