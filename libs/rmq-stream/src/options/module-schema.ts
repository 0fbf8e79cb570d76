import { z } from 'zod';
import type { CheckpointStore } from '../core/store.js';
import { connectionSchema } from './connection-schema.js';
import { sinkSchema, sourceSchema } from './endpoint-schemas.js';
import { section, wait } from './validate.js';

const endpoints = {
  sources: z.record(z.string().min(1), sourceSchema).default({}),
  sinks: z.record(z.string().min(1), sinkSchema).default({}),
};

/** Broker users can test guesses of it offline, so it must be long and random. */
export const adminSecretSchema = z
  .string()
  .min(32, 'expected at least 32 characters. Generate a secret with: openssl rand -base64 32');

export const featureSchema = section(endpoints);

export const moduleSchema = section({
  /** The connection of every source and sink that names no other. */
  connection: connectionSchema.optional(),
  connections: z.record(z.string().min(1), connectionSchema).default({}),
  ...endpoints,
  checkpoint: section({
    /** Milliseconds that a finished message waits at most for its checkpoint to start. */
    interval: wait.min(1).default(100),
    /** Default: an embedded store in `.rmq-stream/` under the working directory. */
    store: z
      .custom<CheckpointStore>(
        (it) => typeof (Object(it) as Partial<CheckpointStore>).acquire === 'function',
        'expected a store, such as new EmbeddedStore({ directory }) or new PostgresStore({ pool })',
      )
      .optional(),
    /** For development: starts on a store that is not the one this queue was last read with. */
    acceptFreshStore: z.boolean().default(false),
  }).prefault({}),
  startup: section({
    /** Milliseconds after which start-up fails. */
    timeout: wait.min(1).default(30_000),
    /** Lets the app start without the broker, and connects when it can. */
    background: z.boolean().default(false),
  }).prefault({}),
  shutdown: section({
    /** Milliseconds that running handlers get to finish. */
    timeout: wait.default(20_000),
  }).prefault({}),
  /** Applies the app's global guards, pipes, interceptors and filters to handlers. */
  inheritAppConfig: z.boolean().default(false),
  /** `false` makes an instance that sends, and runs no handler. */
  consume: z.boolean().default(true),
  /** Answers the CLI and other instances' dashboards through the broker, if they know the admin secret. */
  remoteAdmin: z
    .union([
      z.boolean(),
      section({
        /** For replicas that share no store. Default: the environment variable `RMQ_STREAM_ADMIN_SECRET`. */
        secret: adminSecretSchema.optional(),
      }),
    ])
    .default(true),
  /** Checks the options, and connects to nothing. */
  idle: z.boolean().default(false),
});

export type RmqStreamOptions = z.input<typeof moduleSchema>;
export type RmqStreamFeatureOptions = z.input<typeof featureSchema>;
export type ModuleSettings = Omit<
  z.output<typeof moduleSchema>,
  'connection' | 'connections' | 'sources' | 'sinks'
>;
