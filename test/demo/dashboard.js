// Runs apps/fulfilment with steady traffic and a few failures, until it is interrupted.
import { randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { CUSTOMERS, openShop } from './shop.js';

const password = randomBytes(6).toString('hex');
const shop = await openShop({ PATIENCE: 60_000, OPERATOR_PASSWORD: password });
let isOver = false;
for (const signal of ['SIGINT', 'SIGTERM']) process.on(signal, () => (isOver = true));

/** Every so many orders, something goes wrong with one. */
const MISHAPS = {
  0: (order, n) => (n % 8000 === 0 ? { ...order, customer: 'hermit' } : order),
  3: (order) => ({ ...order, customer: 'stranger' }),
  6: (order) => pay(order, `<html><body><h1>502 Bad Gateway</h1></body></html>`),
  9: (order) => pay(order, JSON.stringify({ order_id: order.id, paidAt: new Date() })),
  12: (order) => pay(order, JSON.stringify({ orderId: order.id, paidAt: 'yesterday' })),
};

async function pay(order, body) {
  await shop.client.publish('payments', [[Buffer.from(body), { correlationId: order.id }]]);
  return { ...order, isPaid: false };
}

try {
  await shop.start();
  await shop.addCustomer('hermit', 'nowhere');
  for (let n = 0; !isOver; n++) {
    const order = {
      id: `order-${n}`,
      shop: `shop-${n % 3}`,
      customer: `customer-${n % CUSTOMERS}`,
      cents: 500 + (n % 97),
      isPaid: n % 10 !== 7,
    };
    await shop.place(await (MISHAPS[n % 400]?.(order, n) ?? order), new Date().toISOString());
    if (n === 0)
      console.log(
        `\nOpen ${shop.url}/streams and sign in as "operator" with the password ${password}\n` +
          `Or run: npx rmq-stream status paid --url ${shop.broker.url} --postgres ${shop.postgres.url}\nStop with Ctrl-C.`,
      );
    await sleep(30 + 25 * Math.sin(n / 100));
  }
} catch (error) {
  // An interrupt from a terminal reaches the servers too.
  if (!isOver) throw error;
} finally {
  await shop.close();
}
