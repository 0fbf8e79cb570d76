import type { ConnectionOptions as TlsOptions } from 'node:tls';
import { unescape } from 'node:querystring';
import { type ChannelModel, connect, credentials } from 'amqplib';
import { RmqStreamError } from '../core/errors.js';
import { describe, quote } from '../core/text.js';
import type { ConnectionConfig } from '../options/connection-schema.js';
import { keepRenewed, passwordFrom } from './passwords.js';

/** A node also answers so when it is at its limit of connections, or when the vhost is down there. */
export class VhostRefused extends Error {}

export type Role = 'consume' | 'publish';

/** What it takes to log in at one host, over either protocol. */
export interface Login {
  readonly host: string;
  readonly tls: TlsOptions | undefined;
  readonly name: string;
  readonly vhost: string;
  readonly username: string;
  readonly password: () => Promise<string>;
  readonly auth: 'plain' | 'external';
  readonly heartbeat: number;
  readonly timeout: number;
}

/** One way to reach the broker. `label` holds no password. */
export interface Endpoint {
  readonly label: string;
  /** Absent for a `connect` hook. */
  readonly login?: Login;
  /** `heartbeat` replaces the configured one. */
  open(role: Role, abort: AbortSignal, heartbeat: number | undefined): Promise<ChannelModel>;
}

export function endpointsOf(config: ConnectionConfig): Endpoint[] {
  const { connect: supplied, url, host } = config;
  if (supplied) return [{ label: 'the connect() hook', open: (role) => supplied(role) }];
  if (url) return [url].flat().map((text) => endpoint(new URL(text), config));
  return [host!].flat().map((name) => {
    const bareIpv6 = name.split(':').length > 2 && !name.startsWith('[');
    const text = `amqp://${bareIpv6 ? `[${name}]` : name}`;
    if (!URL.canParse(text) || name.includes('/')) {
      throw new RmqStreamError(
        'INVALID_OPTIONS',
        'A connection\'s "host" is a name or address. For a URL, use "url".',
      );
    }
    const parsed = new URL(text);
    return endpoint(parsed, { ...config, port: Number(parsed.port) || config.port });
  });
}

function endpoint(url: URL, config: ConnectionConfig): Endpoint {
  const secure = Boolean(config.tls) || url.protocol === 'amqps:';
  const query = (name: string): number | undefined =>
    url.searchParams.has(name) ? Number(url.searchParams.get(name)) : undefined;
  const anonymous = !url.username && !url.password;
  const vhost = config.vhost ?? (unescape(url.pathname.slice(1)) || '/');
  const target = {
    protocol: secure ? 'amqps' : 'amqp',
    hostname: url.hostname.replace(/^\[|\]$/g, ''),
    port: config.port ?? (Number(url.port) || (secure ? 5671 : 5672)),
    vhost: encodeURIComponent(vhost),
    username: config.username ?? (anonymous ? 'guest' : unescape(url.username)),

    heartbeat: config.heartbeat ?? query('heartbeat') ?? 15,
    frameMax: config.frameMax ?? query('frameMax'),
    channelMax: config.channelMax ?? query('channelMax'),
  };
  const label = `${url.hostname}:${target.port}`;
  const { password: given = anonymous ? 'guest' : unescape(url.password) } = config;
  const login: Login = {
    host: target.hostname,
    tls: typeof config.tls === 'object' ? config.tls : secure ? {} : undefined,
    name: config.name,
    vhost,
    username: target.username,
    password: () => (typeof given === 'string' ? Promise.resolve(given) : passwordFrom(given)),
    auth: config.auth,
    heartbeat: target.heartbeat,
    timeout: config.connectTimeout,
  };
  const refused = (text: string): RmqStreamError =>
    new RmqStreamError('ACCESS_REFUSED', `RabbitMQ at ${label} refused ${text}`);

  async function open(
    role: Role,
    signal: AbortSignal,
    heartbeat = target.heartbeat,
  ): Promise<ChannelModel> {
    const socketOptions = {
      ...login.tls,
      noDelay: true,
      keepAlive: heartbeat === 0,
      signal,
      credentials: config.auth === 'external' ? credentials.external() : undefined,
      clientProperties: { connection_name: `${config.name} (${role})` },
    };
    try {
      const password = await login.password();
      const model = await connect({ ...target, password, heartbeat }, socketOptions);
      if (typeof given !== 'string' && config.auth === 'plain')
        void keepRenewed(model, given, password);
      return model;
    } catch (error) {
      const text = describe(error);
      if (/ACCESS.REFUSED|SASL mechanism/.test(text)) {
        throw refused(
          `the login of user ${quote(target.username)}. Check the user name and password. (${text})`,
        );
      }
      if (text.startsWith('Expected ConnectionOpenOk')) {
        throw new VhostRefused(
          `it refused vhost ${quote(vhost)}. Check that it exists, that user ${quote(target.username)} has permissions on it, and that no connection limit is reached`,
        );
      }
      throw error;
    }
  }
  return { label, login, open };
}
