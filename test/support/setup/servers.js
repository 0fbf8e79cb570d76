import { startPostgres } from '../postgres.js';
import { provideRabbitMq } from '../rabbitmq.js';

/** Starts the broker and the database that specs share, unless another project's set-up has. */
export default async function startSharedServers() {
  if (globalThis.sharedServers) {
    return;
  }
  const [broker, postgres] = await Promise.all([provideRabbitMq(), startPostgres()]);
  process.env.TEST_BROKER_URL = broker.url;
  process.env.TEST_POSTGRES_URL = postgres.url;
  globalThis.sharedServers = [broker, postgres];
}
