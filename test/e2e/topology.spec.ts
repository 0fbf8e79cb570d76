import { handler, numbered, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const echo = handler((value) => value);

test('uses queues as they are, whatever their arguments, dead letters included', async () => {
  await t.client.declare(t.in, 'quorum', { 'x-message-ttl': 600_000 });
  await t.client.declare(t.out, 'classic', { 'x-max-priority': 5 });
  await t.client.declare(t.dead, 'classic', { 'x-max-length': 10 });
  await t.feed([...numbered(1), [Buffer.from('{'), { correlationId: 'bad' }]]);
  await t.start(echo, { source: { guarantee: 'exactly-once' } });
  expect(await t.numbers(1)).toEqual([0]);
  expect(await t.letters(1)).toHaveLength(1);
});

test('creates missing queues durable, or as declared', async () => {
  await t.start(echo, { sink: { declare: { type: 'quorum', arguments: { 'x-max-length': 5 } } } });
  // A declaration that differs from what exists is refused.
  const defaultType = process.env.RABBITMQ_DEFAULT_QUEUE_TYPE ?? 'classic';
  await expect(t.client.declare(t.in, defaultType)).resolves.toMatchObject({ queue: t.in });
  await expect(t.client.declare(t.out, 'quorum', { 'x-max-length': 5 })).resolves.toMatchObject({
    queue: t.out,
  });
});

test.each(['source', 'sink'])('declare: false on a %s never creates', async (kind) => {
  const queue = kind === 'source' ? t.in : t.out;
  await expect(t.start(echo, { [kind]: { declare: false } })).rejects.toThrow(
    `The queue "${queue}" does not exist`,
  );
  expect(await t.client.inspect(queue)).toBeUndefined();
});

test('a conflict names the queue, the argument and both values', async () => {
  await t.client.declare(t.in, 'classic', { 'x-max-length': 10 });
  await expect(
    t.start(echo, { source: { declare: { arguments: { 'x-max-length': 20 } } } }),
  ).rejects.toThrow(new RegExp(`'x-max-length' for queue '${t.in}'.*'20'.*'10'`));
});

test('binds a source to exchanges', async () => {
  const exchange = t.name('events');
  await t.start(echo, {
    source: { bindings: [{ exchange, type: 'topic', routingKey: 'order.*' }] },
  });
  await t.client.publish('user.created', numbered(1), exchange);
  await t.client.publish('order.paid', numbered(1, 1), exchange);
  expect(await t.numbers(1)).toEqual([1]);
});

test('hooks set up topology and channels', async () => {
  const channels = [];
  const setupChannel = (channel) => channels.push(typeof channel.waitForConfirms);
  await t.start(echo, {
    source: {
      declare: false,
      setupTopology: (channel) => channel.assertQueue(t.in, { maxLength: 9 }),
      setupChannel,
    },
    sink: { setupChannel },
  });
  await t.feed(numbered(1));
  expect(await t.numbers(1)).toEqual([0]);
  expect(channels).toEqual(['undefined', 'function']);
});

test.each(['classic', 'quorum'])(
  'a deleted %s source is reported, and read again once it is back',
  async (type) => {
    await t.client.declare(t.in, type);
    const app = await t.start(echo, { source: { declare: false, guarantee: 'exactly-once' } });
    await app.drain();
    await t.client.remove(t.in);
    await app.down(/does not exist/);
    await t.feed(numbered(1), type);
    expect(await t.numbers(1)).toEqual([0]);
    await app.up();
  },
);

test.each(['exactly-once', 'at-least-once'])(
  'a deleted sink is made again under %s',
  async (guarantee) => {
    const app = await t.start(echo, { source: { guarantee } });
    await t.feed(numbered(1));
    await t.numbers(1);
    await app.drain();
    await t.client.remove(t.out);
    await t.feed(numbered(2, 1));
    expect((await t.numbers(2)).sort()).toEqual([1, 2]);
  },
);

test('a missing exchange holds up its own pipeline only, and is reported once', async () => {
  const [exchange, other, otherOut] = ['events', 'other', 'other-out'].map(t.name);
  const app = await t.start([echo, handler((value) => value, { source: 'other', sink: 'other' })], {
    sink: { exchange },
    sources: { other: { queue: other } },
    sinks: { other: { queue: otherOut } },
  });
  await t.feed(numbered(20));
  await app.down(/^in: .*exchange .* does not exist/);
  await t.client.publish(other, numbered(1));
  expect(await t.numbers(1, otherOut)).toEqual([0]);

  await t.client.declare(t.out);
  await t.client.use(async (channel) => {
    await channel.assertExchange(exchange, 'fanout');
    await channel.bindQueue(t.out, exchange, '');
  });
  expect(await t.numbers(20)).toHaveLength(20);
  await until(() => t.logged(/working again/).length === 1);
  expect(t.logged(/cannot deliver/)).toHaveLength(1);
});
