// Runs apps/fulfilment through kills, beside a carrier that often fails, and checks every order and sum.
import assert from 'node:assert/strict';
import { sql } from '../support/postgres.js';
import { until } from '../support/wait.js';
import { CUSTOMERS, openShop } from './shop.js';

const [ORDERS, KILLS] = [400, 3];
const shop = await openShop({ PATIENCE: 8000 });
const { client, postgres, place, said } = shop;

const orders = Array.from({ length: ORDERS }, (_, n) => ({
  id: `order-${n}`,
  shop: `shop-${n % 3}`,
  customer: `customer-${n % CUSTOMERS}`,
  cents: 100 + n,
  isPaid: n % 10 !== 0,
}));

const rows = () => sql(postgres.url, 'SELECT id, status, tracking FROM orders ORDER BY cents');

try {
  await shop.start();
  for (const [index, order] of orders.entries()) {
    await place(order, '2026-10-25T12:00:00Z');
    if ((index + 1) % (ORDERS / (KILLS + 1)) > 0 || index + 1 === ORDERS) continue;
    await until(
      async () => (await rows()).filter(({ status }) => status === 'booked').length > index - 70,
      said('bookings'),
      60_000,
    );
    console.log(`${index + 1} orders placed: kill -9`);
    await shop.app.kill();
    await shop.start();
  }
  await until(
    async () => (await rows()).every(({ status }) => status !== 'placed'),
    said('every order to be booked or cancelled'),
    120_000,
  );
  // A sale of the next day closes the day's windows.
  await place(
    { id: 'next-day', shop: 'other', customer: 'customer-0', cents: 9999, isPaid: true },
    '2026-10-26T12:00:00Z',
  );

  const expected = orders.map(({ id, isPaid }, n) => ({
    id,
    status: isPaid ? 'booked' : 'cancelled',
    tracking: isPaid ? `to street ${n % CUSTOMERS}` : null,
  }));
  assert.deepEqual((await rows()).slice(0, ORDERS), expected);
  const sumOf = (shop) =>
    orders.filter((it) => it.isPaid && it.shop === shop).reduce((sum, { cents }) => sum + cents, 0);
  const takings = (await client.values('takings', 3)).sort((a, b) => a.shop.localeCompare(b.shop));
  assert.deepEqual(
    takings,
    ['shop-0', 'shop-1', 'shop-2'].map((shop) => ({
      shop,
      day: '2026-10-24T22:00:00.000Z',
      cents: sumOf(shop),
    })),
  );
  assert.equal(await client.depth('refunds'), 0);

  const booked = expected.filter(({ status }) => status === 'booked').length;
  console.log(
    `\n${booked} orders were booked in ${shop.calls} calls to the carrier, and ${ORDERS - booked} cancelled.`,
  );
  console.log("Each order's row and each shop's takings are right.");
} finally {
  await shop.close();
}
