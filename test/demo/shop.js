// apps/fulfilment with all that it needs around it: a broker, a database, and a carrier that often fails.
import { once } from 'node:events';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { Client } from '../support/client.js';
import { startPostgres } from '../support/postgres.js';
import { Child } from '../support/process.js';
import { freePort, ROOT } from '../support/programs.js';
import { startRabbitMq } from '../support/rabbitmq.js';
import { seeded, until } from '../support/wait.js';

export const CUSTOMERS = 50;

export async function openShop(more) {
  const random = seeded(1);
  const shop = { calls: 0 };
  const carrier = createServer(async (request, response) => {
    shop.calls++;
    const address = await text(request);
    // It never answers for this address, which leaves a message to find.
    if (address !== 'nowhere') response.writeHead(random() < 0.2 ? 503 : 200).end(`to ${address}`);
  });
  await once(carrier.listen(0, '127.0.0.1'), 'listening');

  console.log('Starting a private RabbitMQ node and PostgreSQL');
  const [broker, postgres] = await Promise.all([
    startRabbitMq({ impatient: false }),
    startPostgres(),
  ]);
  const client = new Client(broker.url);
  const env = {
    RABBITMQ_URL: broker.url,
    DATABASE_URL: postgres.url,
    CARRIER_URL: `http://127.0.0.1:${carrier.address().port}`,
    PORT: await freePort(),
    ...more,
  };
  const url = `http://127.0.0.1:${env.PORT}`;
  const said = (what) => () => `${what}. The app said:\n${shop.app.output}`;
  const addCustomer = (id, address) =>
    client.publish('customers', [[{ id, address }, { correlationId: id }]]);

  async function start() {
    for (const queue of ['customers', 'payments']) await client.declare(queue, 'quorum');
    for (let n = 0; n < CUSTOMERS && !shop.app; n++)
      await addCustomer(`customer-${n}`, `street ${n}`);
    shop.app = new Child(process.execPath, [join(ROOT, 'build/fulfilment/main.js')], { env });
  }

  async function place({ id, isPaid, ...order }, paidAt) {
    const request = {
      method: 'PUT',
      headers: { 'content-type': 'application/json' },
      body: JSON.stringify(order),
    };
    await until(async () => (await fetch(`${url}/orders/${id}`, request)).ok, said('an answer'));
    if (isPaid)
      await client.publish('payments', [[{ orderId: id, paidAt }, { correlationId: id }]]);
  }

  async function close() {
    await shop.app?.kill();
    await client.close();
    carrier.close().closeAllConnections();
    await Promise.all([broker.stop(), postgres.stop()]);
  }

  return Object.assign(shop, {
    url,
    broker,
    postgres,
    client,
    said,
    addCustomer,
    start,
    place,
    close,
  });
}
