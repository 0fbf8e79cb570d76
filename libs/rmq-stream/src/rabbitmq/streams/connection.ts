import { once } from 'node:events';
import { connect, isIP, type Socket } from 'node:net';
import { connect as connectSecurely } from 'node:tls';
import { type ErrorCode, RmqStreamError, unavailable } from '../../core/errors.js';
import { describe, quote } from '../../core/text.js';
import { abortable, atMost, childOf, onAbort, within } from '../../core/waiting.js';
import { answered } from '../channel.js';
import { type Login, VhostRefused } from '../endpoints.js';
import { ByteReader, type ByteWriter } from './bytes.js';
import { COMMAND, frameOf, FrameSplitter, RESPONSE } from './frames.js';

export interface Address {
  readonly host: string;
  readonly port: number;
}

const OK = 1;
/** A node also answers so when it is at a connection limit, or when the vhost is down there. */
const VHOST_ACCESS_FAILURE = 0x0c;
const LOGIN_REFUSED = [
  'ACCESS_REFUSED',
  'the login was refused. Check the user name and password',
] as const;
const ANSWERS: Partial<Record<number, readonly [ErrorCode, string]>> = {
  0x02: ['NOT_FOUND', 'there is no stream of that name'],
  0x06: ['BROKER_UNAVAILABLE', 'the stream is not available on this node'],
  0x07: LOGIN_REFUSED,
  0x08: LOGIN_REFUSED,
  0x09: LOGIN_REFUSED,
  0x0b: LOGIN_REFUSED,
  0x10: ['ACCESS_REFUSED', 'the user lacks a permission'],
  0x12: ['BROKER_UNAVAILABLE', 'the broker has dropped the publisher'],
};
/** The connection is given up after this many half heartbeats with nothing from the broker. */
const MOST_SILENT = 6;

/** Throws unless the code is that of success. `what` completes "Cannot". */
export function checkAnswer(answer: number, what: string): void {
  if (answer === OK) return;
  const [code, text] = ANSWERS[answer] ?? [
    'BROKER_UNAVAILABLE',
    `the broker answered with code ${answer}`,
  ];
  throw new RmqStreamError(code, `Cannot ${what} over the stream protocol: ${text}`);
}

function readStringMap(response: ByteReader): Map<string, string> {
  return new Map(response.list(() => [response.string(), response.string()]));
}

/** Filtering came with RabbitMQ 3.13. The command that lists command versions closes the connection before 3.11. */
function hasFiltering(version = ''): boolean {
  const [major, minor = 0] = version.split('.').map((part) => parseInt(part));
  return major !== 3 || minor >= 13;
}

/** One logged-in connection. Anything unexpected ends it. */
export class StreamConnection {
  readonly lost: AbortSignal;
  /** The largest frame that the broker takes. */
  frameMax = Infinity;
  /** The address under which the cluster knows this node. */
  advertised = '';
  /** Whether the broker has stream filtering, and so version 2 of the publish command. */
  supportsFiltering = false;
  private readonly loss: AbortController;
  private readonly listeners = new Map<number, (frame: ByteReader) => void>();
  private readonly requests = new Map<number, (response: ByteReader) => void>();
  private requested = 0;
  private silent = 0;

  private constructor(
    private readonly socket: Socket,
    private readonly label: string,
    closed: AbortSignal,
  ) {
    this.loss = childOf(closed);
    this.lost = this.loss.signal;
    const splitter = new FrameSplitter();
    socket.on('data', (data: Buffer) => {
      this.silent = 0;
      try {
        for (const frame of splitter.split(data))
          if (!this.lost.aborted) this.receive(new ByteReader(frame));
      } catch (error) {
        this.lose(describe(error));
      }
    });
    socket
      .on('error', (error) => this.lose(describe(error)))
      .on('close', () => this.lose('closed'));
    onAbort(this.lost, () => socket.destroy());
    this.on(COMMAND.close, (frame) => this.lose((frame.skip(6), frame.string())));
    this.on(COMMAND.metadataUpdate, () =>
      this.lose('the stream was deleted, or its leader has changed'),
    );
    this.on(COMMAND.credit | RESPONSE, () => this.lose('the broker has dropped the subscription'));
  }

  static async open(
    { host, port }: Address,
    login: Login,
    closed: AbortSignal,
  ): Promise<StreamConnection> {
    const socket = login.tls
      ? connectSecurely({ servername: isIP(host) ? undefined : host, ...login.tls, host, port })
      : connect({ host, port });
    const connection = new StreamConnection(
      socket.setNoDelay().setKeepAlive(true),
      `${host}:${port}`,
      closed,
    );
    const greeting = once(socket, login.tls ? 'secureConnect' : 'connect').then(() =>
      connection.logIn(login),
    );
    try {
      await within(
        login.timeout,
        abortable(greeting, connection.lost),
        () => new Error(`no answer in ${login.timeout} ms`),
      );
      return connection;
    } catch (error) {
      connection.lose(describe(error));
      const isRefusal = error instanceof RmqStreamError || error instanceof VhostRefused;
      throw isRefusal ? error : connection.lost.reason;
    }
  }

  on(key: number, listener: (frame: ByteReader) => void): void {
    this.listeners.set(key, listener);
  }

  write(frames: Buffer): void {
    if (!this.lost.aborted) this.socket.write(frames);
  }

  /** Gives the response from its code on. */
  ask(key: number, fill?: (out: ByteWriter) => unknown): Promise<ByteReader> {
    const id = (this.requested = (this.requested + 1) >>> 0);
    this.write(frameOf(key, (out) => (out.u32(id), fill?.(out))));
    return answered(abortable(new Promise((resolve) => this.requests.set(id, resolve)), this.lost));
  }

  /** As `ask`, and throws unless the broker agrees. */
  async require(
    what: string,
    key: number,
    fill?: (out: ByteWriter) => unknown,
  ): Promise<ByteReader> {
    const response = await this.ask(key, fill);
    checkAnswer(response.u16(), what);
    return response;
  }

  lose(cause: string): void {
    this.loss.abort(
      unavailable(`No stream protocol connection to RabbitMQ at ${this.label} (${cause})`),
    );
  }

  /** Ends the connection with `error` as the reason of `lost`. */
  abort(error: RmqStreamError): void {
    this.loss.abort(error);
  }

  async close(): Promise<void> {
    await atMost(
      1000,
      this.ask(COMMAND.close, (out) => out.u16(OK).string('OK')),
    );
    this.lose('closed');
  }

  private receive(frame: ByteReader): void {
    const key = frame.u16();
    frame.skip(2);
    const listener = this.listeners.get(key);
    if (listener || !(key & RESPONSE)) return listener?.(frame);
    const id = frame.u32();
    this.requests.get(id)?.(frame);
    this.requests.delete(id);
  }

  private async logIn({ name, username, password, auth, vhost, heartbeat }: Login): Promise<void> {
    const tuned = new Promise<ByteReader>((resolve) => this.on(COMMAND.tune, resolve));
    const what = `log in at ${this.label} as ${quote(username)}`;
    const peer = await this.require(what, COMMAND.peerProperties, (out) =>
      out.u32(1).string('connection_name').string(`${name} (stream)`),
    );
    this.supportsFiltering = hasFiltering(readStringMap(peer).get('version'));
    await this.require(what, COMMAND.saslHandshake);
    const secret = Buffer.from(auth === 'plain' ? `\0${username}\0${await password()}` : '');
    await this.require(what, COMMAND.authenticate, (out) =>
      out.string(auth.toUpperCase()).u32(secret.length).raw(secret),
    );

    const frameMax = (await tuned).u32();
    this.frameMax = frameMax || Infinity;
    this.write(frameOf(COMMAND.tune | RESPONSE, (out) => out.u32(frameMax).u32(heartbeat)));
    if (heartbeat > 0) this.beat(heartbeat * 500);

    const opened = await this.ask(COMMAND.open, (out) => out.string(vhost));
    const responseCode = opened.u16();
    if (responseCode === VHOST_ACCESS_FAILURE) {
      throw new VhostRefused(
        `RabbitMQ at ${this.label} refused vhost ${quote(vhost)} over the stream protocol. Check that it exists, that user ${quote(username)} has permissions on it, and that no connection limit is reached`,
      );
    }
    checkAnswer(responseCode, `open the vhost ${quote(vhost)}`);
    const facts = readStringMap(opened);
    this.advertised = `${facts.get('advertised_host')}:${facts.get('advertised_port')}`;
  }

  /** It counts beats and not time, so that a blocked event loop is not taken for the broker's silence. */
  private beat(every: number): void {
    const timer = setInterval(() => {
      if (++this.silent > MOST_SILENT) this.lose('it has missed its heartbeats');
      this.write(frameOf(COMMAND.heartbeat));
    }, every);
    onAbort(this.lost, () => clearInterval(timer));
  }
}
