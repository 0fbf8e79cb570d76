// Apps that are put together in other ways than the samples.
import { Module } from '@nestjs/common';
import { LazyModuleLoader, NestFactory } from '@nestjs/core';
import { RmqStreamHealthIndicator, RmqStreamModule } from 'nestjs-rmq-stream';
import { handler, numbered, useBroker } from '../support/app.js';

const t = useBroker();
const echo = handler((value) => value);
const moduleOf = (name, metadata) => {
  const module = { [name]: class {} }[name];
  Module(metadata)(module);
  return module;
};

test('with consume: false an instance sends, and leaves the source alone', async () => {
  await t.feed(numbered(1));
  const app = await t.start(echo, { consume: false });
  await app.sink().send({ n: 7 });
  await app.drain();
  expect([await t.numbers(1), await t.client.inspect(t.in), app.health()]).toMatchObject([
    [7],
    { messageCount: 1, consumerCount: 0 },
    { status: 'up', sources: { in: 'idle' } },
  ]);
});

test('a handler in a lazy module is reported', async () => {
  const app = await t.start(echo);
  await app.nest
    .get(LazyModuleLoader)
    .load(() => moduleOf('Lazy', { providers: [handler(() => {})] }));
  await app.down(/Stage has a @StreamHandler that will never run/);
});

test('an app that has not been initialised is unhealthy', async () => {
  const metadata = { imports: [RmqStreamModule.forRoot(t.options())], providers: [echo] };
  const app = await NestFactory.create(moduleOf('App', metadata), { logger: false });
  t.defer(() => app.close());
  expect(app.get(RmqStreamHealthIndicator).check().streams).toMatchObject({
    status: 'down',
    reason: expect.stringContaining('app.init()'),
  });
});

test('a provider in two modules is named', async () => {
  const imports = [
    RmqStreamModule.forRoot(t.options()),
    ...['One', 'Two'].map((name) => moduleOf(name, { providers: [echo] })),
  ];
  await expect(t.boot({ imports })).rejects.toThrow(/Stage is a provider of both One and Two/);
});

test('a connect hook that returns nothing fails the start at once', async () => {
  await expect(t.start(echo, { connection: { connect: async () => {} } })).rejects.toThrow(
    /"connect" hook returned nothing/,
  );
});

test('partitions.key may give a number', async () => {
  await t.feed(numbered(1));
  await t.start(echo, { sink: { partitions: { count: 1, key: ({ n }) => n } } });
  expect(await t.numbers(1, `${t.out}.0`)).toEqual([0]);
});
