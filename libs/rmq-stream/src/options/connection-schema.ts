import type { ConnectionOptions as TlsOptions } from 'node:tls';
import type { ChannelModel } from 'amqplib';
import { z } from 'zod';
import { callback, section, wait } from './validate.js';

const url = z
  .string()
  .refine((text) => /^amqps?:\/\/[^/]/i.test(text) && URL.canParse(text) && !text.includes('#'), {
    message: 'expected an amqp:// or amqps:// URL, with its password percent-encoded',
  });
const urls = z.union([url, z.array(url).min(1)]);

const port = z.int().min(1).max(65_535);

const details = section({
  /** One URL, or several to fail over between. Other options override its parts. */
  url: urls.optional(),
  /** One host, or several to fail over between. Each may end in `:port`. */
  host: z.union([z.string().min(1), z.array(z.string().min(1)).min(1)]).optional(),
  /** Default: 5672, or 5671 with TLS. */
  port: port.optional(),
  /** The stream protocol's port, usually 5552, or 5551 with TLS. A list has one for each URL or host. */
  streamPort: z.union([port, z.array(port).min(1)]).optional(),
  /** Default: `/`. */
  vhost: z.string().min(1).optional(),
  /** Default: `guest`. */
  username: z.string().optional(),
  /** Default: `guest`. A function is asked for each new connection, and again while that lasts. */
  password: z.union([z.string(), callback<() => string | Promise<string>>()]).optional(),
  /** `true`, or the options of `tls.connect`. The server is verified unless they say otherwise. */
  tls: z
    .union([z.boolean(), z.custom<TlsOptions>((value) => Object(value) === value, 'an object')])
    .optional(),
  /** `external` logs in with the client certificate. */
  auth: z.enum(['plain', 'external']).default('plain'),
  /** Seconds. Default: 15. */
  heartbeat: z.int().min(0).max(65_535).optional(),
  /** Milliseconds for each host. */
  connectTimeout: wait.min(1).default(10_000),
  /** Bytes. Default: 131,072. */
  frameMax: z.int().min(8192).optional(),
  /** Default: the broker's. */
  channelMax: z.int().min(8).max(65_535).optional(),
  /** Shown in the management page. */
  name: z.string().min(1).default('nestjs-rmq-stream'),
  /** Opens a connection in the library's place. The library closes it. */
  connect: callback<(role: 'consume' | 'publish') => Promise<ChannelModel>>().optional(),
})
  .refine((it) => [it.url, it.host, it.connect].filter(Boolean).length === 1, {
    message: 'expected exactly one of "url", "host" and "connect"',
  })
  .refine((it) => !it.streamPort || !it.connect, {
    message: 'streamPort needs "url" or "host", since a "connect" hook opens only AMQP connections',
  })
  .refine(
    (it) =>
      !Array.isArray(it.streamPort) || it.streamPort.length === [it.url ?? it.host].flat().length,
    {
      message: 'expected one streamPort, or one for each URL or host',
    },
  )
  .refine((it) => it.tls !== false || ![it.url].flat().some((one) => /^amqps/i.test(one ?? '')), {
    message: 'tls is false, but the URL starts with amqps://',
  });

export const connectionSchema = z
  .union([url, z.array(url).min(1), details])
  .transform((it) =>
    typeof it === 'string' || Array.isArray(it) ? details.parse({ url: it }) : it,
  );

export type ConnectionOptions = z.input<typeof connectionSchema>;
export type ConnectionConfig = z.output<typeof connectionSchema>;
