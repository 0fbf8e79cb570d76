import 'reflect-metadata';
import { Test } from '@nestjs/testing';
import { StreamHarness } from 'nestjs-rmq-stream/testing';
import { DataSource } from 'typeorm';
import { AppModule } from '../src/app.module.js';
import { Carrier } from '../src/carrier.js';
import { OrdersController } from '../src/orders.controller.js';

const MINUTE = 60_000;
let streams, changes, book;

beforeEach(async () => {
  changes = [];
  book = async (id, address) => `${id} to ${address}`;
  const transaction = { upsert() {}, update: (_, id, change) => changes.push({ id, ...change }) };
  const dataSource = {
    options: {},
    transaction: (work) => streams.transaction(work),
    destroy() {},
  };
  const build = () =>
    Test.createTestingModule({ imports: [AppModule] })
      .overrideProvider(DataSource)
      .useValue(dataSource)
      .overrideProvider(Carrier)
      .useValue({ book: (...args) => book(...args) });
  streams = await StreamHarness.start(build, { now: new Date('2030-04-02T12:00Z'), transaction });
  streams.send('customers', { id: 'ada', address: '1 Mill Lane' });
  await streams.settled();
});
afterEach(() => streams.close());

const place = (id, cents = 100) =>
  streams.module.get(OrdersController).place(id, { shop: 'north', customer: 'ada', cents });
const pay = (orderId, paidAt = '2030-04-02T12:00Z') =>
  streams.send('payments', { orderId, paidAt });

test('a paid order is booked once, however often it is placed', async () => {
  pay('a');
  await place('a');
  await place('a');
  await streams.advance(20 * MINUTE);
  expect(changes).toEqual([{ id: 'a', status: 'booked', tracking: 'a to 1 Mill Lane' }]);
});

test('an unpaid order is cancelled after 15 minutes, and a late payment is refunded', async () => {
  await place('a');
  await streams.advance(15 * MINUTE - 1);
  expect(changes).toEqual([]);
  await streams.advance(1);
  pay('a');
  await streams.advance(15 * MINUTE);
  expect([changes, streams.outputs('refunds')]).toMatchObject([
    [{ status: 'cancelled' }],
    [{ orderId: 'a' }],
  ]);
});

test('a payment that came during an outage still counts', async () => {
  await place('a');
  await streams.settled();
  await streams.crash();
  pay('a');
  await streams.restart({ downtime: 60 * MINUTE });
  await streams.settled();
  expect(changes).toMatchObject([{ status: 'booked' }]);
});

test('a booking waits for a carrier that is down', async () => {
  const [working, upAt] = [book, streams.now() + MINUTE];
  book = (...args) => (streams.now() < upAt ? Promise.reject(new Error('down')) : working(...args));
  await place('a');
  pay('a');
  await streams.advance(2 * MINUTE);
  expect([changes.length, await streams.deadLetters('paid')]).toEqual([1, []]);
});

test('takings are summed by the day in Paris, which is short when summer time starts', async () => {
  const times = [
    '2030-03-30T23:00Z',
    '2030-03-31T21:59Z',
    '2030-03-31T22:00Z',
    '2030-04-01T12:00Z',
  ];
  for (const [index, time] of times.entries()) {
    await place(`${index}`, 10 ** index);
    pay(`${index}`, time);
    await streams.settled();
  }
  expect(streams.outputs('takings')).toEqual([
    { shop: 'north', day: '2030-03-30T23:00:00.000Z', cents: 11 },
  ]);
});
