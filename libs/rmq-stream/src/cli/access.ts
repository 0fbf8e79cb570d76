import { readFileSync } from 'node:fs';
import { type Command, Option } from 'commander';
import { Keyring } from '../admin/keyring.js';
import type { AdminAccess } from '../admin/remote-admin.js';
import type { Broker } from '../core/broker.js';
import type { CheckpointStore } from '../core/store.js';
import { connectionSchema } from '../options/connection-schema.js';
import { RabbitBroker } from '../rabbitmq/rabbit-broker.js';
import { EmbeddedStore } from '../stores/embedded-store.js';
import { storeOfConnection } from '../stores/prefixed-store.js';

const SECRET_READ_TIMEOUT_MS = 5000;

export interface BrokerFlags {
  url: string;
  ca?: string;
  cert?: string;
  key?: string;
}

export interface StoreFlags {
  directory: string;
  postgres?: string;
  schema?: string;
  connection?: string | undefined;
}

export function brokerFlags(command: Command): Command {
  return command
    .addOption(
      new Option('--url <url>', 'the broker').env('RABBITMQ_URL').default('amqp://localhost'),
    )
    .option('--ca <file>', 'the CA certificate, for TLS')
    .option('--cert <file>', 'a client certificate')
    .option('--key <file>', 'the key of that certificate');
}

/** Adds the flags that locate the app's store. */
export function addStoreLocationFlags(command: Command): Command {
  return command
    .option('--directory <path>', 'the embedded store', '.rmq-stream')
    .addOption(
      new Option('--postgres <url>', 'the PostgreSQL store').env('RMQ_STREAM_POSTGRES_URL'),
    )
    .option('--schema <name>', 'its schema (default: "rmq_stream")');
}

export function storeFlags(command: Command): Command {
  return addStoreLocationFlags(command).option(
    '--connection <name>',
    'for the later of two sources whose queues have one name',
  );
}

export async function withBroker<T>(
  { url, ca, cert, key }: BrokerFlags,
  work: (broker: Broker) => Promise<T>,
): Promise<T> {
  const read = (file: string | undefined): Buffer | undefined =>
    file ? readFileSync(file) : undefined;
  const tls = (ca ?? cert) ? { ca: read(ca), cert: read(cert), key: read(key) } : undefined;
  const connection = connectionSchema.safeParse({ url, tls, name: 'rmq-stream CLI' });
  if (!connection.success)
    throw new Error('--url must be an amqp:// or amqps:// URL, with its password percent-encoded.');
  const broker = new RabbitBroker(connection.data);
  return work(broker).finally(() => broker.close());
}

export async function withStore<T>(
  { directory, postgres, schema, connection }: StoreFlags,
  work: (store: CheckpointStore) => Promise<T>,
): Promise<T> {
  if (postgres === '') throw new Error('--postgres is empty. Is its environment variable set?');
  const store = postgres
    ? new (await import('../stores/postgres/postgres-store.js')).PostgresStore({
        connectionString: postgres,
        schema,
      })
    : new EmbeddedStore({ directory });
  return work(connection ? storeOfConnection(store, connection) : store).finally(() =>
    store.close(),
  );
}

/** Runs `work` with the broker, and with the admin secrets of the store and the environment. */
export function withAdminAccess<T>(
  flags: BrokerFlags & StoreFlags,
  work: (access: AdminAccess) => Promise<T>,
): Promise<T> {
  // The secret belongs to the whole store, not to the part of one connection.
  return withStore({ ...flags, connection: undefined }, async (store) => {
    const keyring = new Keyring({
      store,
      createsSecret: false,
      storeTimeoutMs: SECRET_READ_TIMEOUT_MS,
    });
    return withBroker(flags, (broker) => work({ broker, keyring }));
  });
}
