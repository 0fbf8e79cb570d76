import { Controller, Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { ClientProxyFactory, EventPattern, Transport } from '@nestjs/microservices';
import { lastValueFrom } from 'rxjs';
import { handler, numbered, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const transport = (queue) => ({
  transport: Transport.RMQ,
  options: { urls: [t.url], queue, queueOptions: { durable: true } },
});
const tagging = (by, match) => handler((value) => ({ by, value }), { match });

test('reads what ClientProxy.emit() sends, by pattern, and keeps what matches none or wants a reply', async () => {
  await t.start(
    [tagging('created', 'order.created'), tagging('object', { role: 'billing', cmd: 'pay' })],
    { source: { codec: 'nest' } },
  );
  const client = ClientProxyFactory.create(transport(t.in));
  t.defer(() => client.close());
  await lastValueFrom(client.emit('order.created', { n: 1 }));
  await lastValueFrom(client.emit({ role: 'billing', cmd: 'pay' }, 2));
  await lastValueFrom(client.emit('order.lost', 3));
  const request = client.send('order.created', 4).subscribe();
  expect(await t.client.values(t.out, 2)).toEqual([
    { by: 'created', value: { n: 1 } },
    { by: 'object', value: 2 },
  ]);
  expect((await t.letters(2)).map(({ dead }) => dead.error)).toEqual([
    expect.stringMatching(/No handler matches "order.lost"/),
    expect.stringMatching(/use emit\(\)/),
  ]);
  request.unsubscribe();
});

test.each(['exactly-once', 'at-least-once'])(
  'writes what an @EventPattern service reads, under %s',
  async (guarantee) => {
    const received = [];
    @Controller()
    class Listener {
      @EventPattern('invoice.created')
      text(data) {
        received.push(['text', data]);
      }
      @EventPattern({ role: 'billing', cmd: 'pay' })
      object(data) {
        received.push(['object', data]);
      }
    }
    @Module({ controllers: [Listener] })
    class Service {}
    const service = await NestFactory.createMicroservice(Service, {
      ...transport(t.out),
      logger: false,
    });
    t.defer(() => service.close());
    await service.listen();
    await t.feed(numbered(2));
    const pattern = ({ n }) => (n === 0 ? 'invoice.created' : { role: 'billing', cmd: 'pay' });
    await t.start(
      handler((value) => value),
      { source: { guarantee }, sink: { codec: 'nest', pattern } },
    );
    await until(() => received.length === 2);
    expect(received).toEqual([
      ['text', { n: 0 }],
      ['object', { n: 1 }],
    ]);
  },
);

test('handlers share a source by topic, in its order, and an unmatched message is kept', async () => {
  const exchange = t.name('events');
  await t.start([tagging('orders', 'order.*'), tagging('users', ['user.#', 'login'])], {
    source: { bindings: [{ exchange, type: 'fanout' }] },
  });
  for (const key of ['user', 'order.paid', 'order.paid.twice', 'login'])
    await t.client.publish(key, [[key]], exchange);
  expect((await t.client.values(t.out, 3)).map(({ by, value }) => `${by} ${value}`)).toEqual([
    'users user',
    'orders order.paid',
    'users login',
  ]);
  expect((await t.letters(1))[0].dead).toMatchObject({
    reason: 'unmatched',
    'routing-key': 'order.paid.twice',
  });
});

test.each([
  ['order.*', '*.paid'],
  ['order.paid', undefined],
])('%s and %s on one source are refused', async (one, other) => {
  await expect(t.start([tagging('a', one), tagging('b', other)])).rejects.toThrow(
    'a message can match both',
  );
});
