import { connect, isIP, type Socket } from 'node:net';
import { connect as connectSecurely } from 'node:tls';
import rhea, { type Connection, type EventContext, type Receiver, type Session } from 'rhea';
import { RmqStreamError, unavailable } from '../core/errors.js';
import type { IdleConsumer } from '../core/idle-consumers.js';
import { describe } from '../core/text.js';
import {
  abortable,
  atMost,
  childOf,
  onAbort,
  stopped,
  whenAborted,
  within,
} from '../core/waiting.js';
import { answered } from './channel.js';
import type { Login } from './endpoints.js';

/** RabbitMQ's default `link_max_per_session` is 256. */
const LINKS_PER_SESSION = 200;
const CLOSE_TIMEOUT_MS = 1000;
const FAILURE_EVENTS = ['connection_close', 'connection_error', 'disconnected', 'session_close'];

/** An AMQP 1.0 connection that carries only receiver links without credit. Any failure but a link's ends it. */
export class Amqp10Connection {
  readonly lost: AbortSignal;
  private readonly loss = new AbortController();
  private readonly connection: Connection;
  private readonly linkCounts = new Map<Session, number>();

  private constructor(login: Login, port: number, password: string) {
    const { host, tls } = login;
    this.lost = this.loss.signal;
    const openSocket = (onConnect: () => void): Socket => {
      const socket = tls
        ? connectSecurely(
            { servername: isIP(host) ? undefined : host, ...tls, host, port },
            onConnect,
          )
        : connect({ host, port }, onConnect);
      // rhea clears its heartbeat timers only when the socket ends or fails, and a write in the same turn starts one again.
      socket.once('close', () => socket.emit('end'));
      onAbort(this.lost, () => socket.destroy(stopped()));
      return socket.setNoDelay().setKeepAlive(true);
    };
    const credentials =
      login.auth === 'external'
        ? { enable_sasl_external: true }
        : { username: login.username, password };
    this.connection = rhea.create_container().connect({
      ...credentials,
      host,
      port,
      hostname: `vhost:${login.vhost}`,
      idle_time_out: login.heartbeat * 2000 || undefined,
      properties: { connection_name: `${login.name} (keep-alive)` },
      reconnect: false,
      connection_details: () => ({
        host,
        port,
        connect: (_port: number, _host: string, _options: unknown, onConnect: () => void) =>
          openSocket(onConnect),
      }),
    });
    for (const event of FAILURE_EVENTS) {
      this.connection.on(event, ({ error, session, connection }: EventContext) => {
        this.loss.abort(translateError(session?.error ?? error ?? connection.error));
      });
    }
    for (const event of ['error', 'protocol_error']) {
      this.connection.on(event, (error: unknown) => this.loss.abort(translateError(error)));
    }
  }

  /** Logs in, within `login.timeout` and unless `closing` aborts first. */
  static async open(login: Login, port: number, closing: AbortSignal): Promise<Amqp10Connection> {
    const opened = new Amqp10Connection(login, port, await login.password());
    const attempt = childOf(opened.lost, closing);
    const handshake = new Promise((resolve) => opened.connection.once('connection_open', resolve));
    try {
      await within(login.timeout, abortable(handshake, attempt.signal), () =>
        unavailable(`RabbitMQ did not complete the AMQP 1.0 login in ${login.timeout} ms`),
      );
      return opened;
    } catch (error) {
      opened.loss.abort(error);
      // A refused login says nothing about the queue that it was for, and may pass with the next password.
      throw unavailable(describe(error));
    } finally {
      attempt.abort();
    }
  }

  /** Attaches a link without credit to `queue`. */
  async attach(queue: string): Promise<IdleConsumer> {
    this.lost.throwIfAborted();
    const session = this.findSession();
    const detached = childOf(this.lost);
    this.addLinks(session, 1);
    onAbort(detached.signal, () => this.addLinks(session, -1));
    const receiver = session.attach_receiver({
      source: { address: `/queues/${encodeURIComponent(queue)}` },
      credit_window: 0,
    });
    receiver.on('receiver_close', () => detached.abort(translateError(receiver.error)));
    const attaching = abortable(waitForAttach(receiver), detached.signal);
    try {
      await answered(attaching, queue);
    } catch (error) {
      this.closeUnlessLost(receiver);
      throw error;
    }
    return {
      lost: detached.signal,
      cancel: async (): Promise<void> => {
        this.closeUnlessLost(receiver);
        await atMost(CLOSE_TIMEOUT_MS, whenAborted(detached.signal));
      },
    };
  }

  async close(): Promise<void> {
    this.closeUnlessLost(this.connection);
    await atMost(CLOSE_TIMEOUT_MS, whenAborted(this.lost));
    this.loss.abort(stopped());
  }

  /** A write to a lost connection would start a heartbeat timer, which keeps the process from exiting. */
  private closeUnlessLost(endpoint: Connection | Receiver): void {
    if (!this.lost.aborted) {
      endpoint.close();
    }
  }

  private findSession(): Session {
    for (const [session, linkCount] of this.linkCounts) {
      if (linkCount < LINKS_PER_SESSION) {
        return session;
      }
    }
    const session = this.connection.create_session();
    session.begin();
    return session;
  }

  private addLinks(session: Session, linkCount: number): void {
    this.linkCounts.set(session, (this.linkCounts.get(session) ?? 0) + linkCount);
  }
}

/** The broker refuses a link by attaching it without a source address, and then detaching it. */
function waitForAttach(receiver: Receiver): Promise<void> {
  return new Promise((resolve) => {
    receiver.once('receiver_open', () => {
      if ((receiver.source as { address?: string } | null)?.address) {
        resolve();
      }
    });
  });
}

function translateError(error: unknown): RmqStreamError {
  const { condition, description } = Object(error) as { condition?: string; description?: string };
  const code = condition === 'amqp:unauthorized-access' ? 'ACCESS_REFUSED' : 'BROKER_UNAVAILABLE';
  return new RmqStreamError(code, `RabbitMQ: ${description ?? describe(error ?? 'closed')}`);
}
