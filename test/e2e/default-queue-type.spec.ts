// The library must learn the same about a queue, whichever type the vhost assigns to a declaration without one.
import { connectionSchema } from '../../libs/rmq-stream/src/options/connection-schema.js';
import { RabbitBroker } from '../../libs/rmq-stream/src/rabbitmq/rabbit-broker.js';
import { pinnedPartitions, pinPartitions } from '../../libs/rmq-stream/src/topology/ensure.js';
import { handler, numbered, range, useBroker } from '../support/app.js';
import { usePrivateBroker } from '../support/private-broker.js';
import { until } from '../support/wait.js';

const DEFAULT_TYPES = ['classic', 'quorum', 'stream'];
const echo = handler((value) => value);

// With this setting, as on Amazon MQ, a declaration of the type classic passes for a quorum queue.
const node = usePrivateBroker({
  config: 'quorum_queue.property_equivalence.relaxed_checks_on_redeclaration = true',
  removesDeprecatedFeatures: false,
});

beforeAll(async () => {
  const createVhost = async (type) => {
    await node.node.ctl('add_vhost', type, '--default-queue-type', type);
    await node.node.ctl('set_permissions', '-p', type, 'guest', '.*', '.*', '.*');
  };
  await Promise.all(DEFAULT_TYPES.map(createVhost));
});

describe.each(DEFAULT_TYPES)('on a vhost whose default queue type is %s', (defaultType) => {
  const t = useBroker(() => `${node.url}/${defaultType}`);

  function connectBroker() {
    const broker = new RabbitBroker(connectionSchema.parse(t.url));
    t.defer(() => broker.close());
    return broker;
  }

  test.each([
    { 'x-queue-type': 'classic' },
    { 'x-queue-type': 'quorum' },
    { 'x-queue-type': 'stream' },
    { 'x-queue-type': 'classic', 'x-max-priority': 5, 'x-single-active-consumer': true },
    { 'x-queue-type': 'quorum', 'x-delivery-limit': 4, 'x-overflow': 'reject-publish' },
    { 'x-queue-type': 'quorum', 'x-dead-letter-exchange': "it's", 'x-max-length': 7 },
    { 'x-queue-type': 'stream', 'x-max-age': '1D' },
  ])('queueArguments returns %j for a queue that was declared with it', async (args) => {
    await t.client.declare(t.in, args['x-queue-type'], args);
    expect(await connectBroker().queueArguments(t.in)).toEqual(args);
  });

  test.each([{ autoDelete: true }, { durable: false }])(
    'queueArguments returns the arguments of a queue with %j',
    async (flags) => {
      const args = { 'x-queue-type': 'classic', 'x-single-active-consumer': true };
      await t.client.use((channel) => channel.assertQueue(t.in, { ...flags, arguments: args }));
      expect(await connectBroker().queueArguments(t.in)).toEqual(args);
    },
  );

  test('queueArguments rejects for a missing queue, and does not create it', async () => {
    await expect(connectBroker().queueArguments(t.in)).rejects.toMatchObject({ code: 'NOT_FOUND' });
    expect(await t.client.inspect(t.in)).toBeUndefined();
  });

  test.each(['classic', 'quorum'])(
    "queueArguments returns the type %s when the queue's name truncates the broker's reply",
    async (type) => {
      const queue = t.name('q'.repeat(230));
      const args = { 'x-queue-type': type, 'x-single-active-consumer': true };
      await t.client.declare(queue, type, args);
      expect(await connectBroker().queueArguments(queue)).toEqual(args);
    },
  );

  test("pinnedPartitions returns the count when the queue's name truncates the broker's reply", async () => {
    const queue = t.name('q'.repeat(200));
    const broker = connectBroker();
    await pinPartitions(broker, queue, 3);
    expect(await pinnedPartitions(broker, queue)).toBe(3);
  });

  test.each(['direct', 'fanout', 'topic', 'headers'])(
    'exchangeType returns %s for an exchange of that type',
    async (type) => {
      const exchange = t.name('events');
      await t.client.use((channel) => channel.assertExchange(exchange, type, { durable: false }));
      expect(await connectBroker().exchangeType(exchange)).toBe(type);
    },
  );

  test('claim excludes a second connection until the first releases it', async () => {
    const name = t.name('r'.repeat(230));
    const [first, second] = [connectBroker(), connectBroker()];
    const release = await first.claim(name);
    expect(await second.claim(name)).toBeUndefined();
    await release();
    const releaseSecond = await second.claim(name);
    await releaseSecond();
  });

  test('inspectQueue returns undefined for a missing queue whose name resembles an outage', async () => {
    expect(await connectBroker().inspectQueue(t.name('engine is stopped'))).toBeUndefined();
  });

  test('a quorum source loses no message in 23 pauses behind a failing handler', async () => {
    let isFailing = true;
    let attemptCount = 0;
    const handle = (value) => {
      attemptCount++;
      return isFailing ? Promise.reject(new Error('down')) : value;
    };
    await t.feed(numbered(100), 'quorum');
    const app = await t.start(
      handler(handle, { retry: { attempts: Infinity, delay: 5, maxDelay: 5 } }),
      { source: { prefetch: 20 }, sink: { declare: { type: 'classic' } } },
    );
    for (let pauseCount = 0; pauseCount < 23; pauseCount++) {
      const previousCount = attemptCount;
      await until(() => attemptCount > previousCount);
      app.source().pause();
      await until(async () => (await app.status()).prefetch === undefined);
      app.source().resume();
    }
    isFailing = false;
    await app.drain();
    expect(await t.numbers(0)).toEqual(range(100));
  });

  test('a source without the option "stream" refuses a stream, whose backlog it would skip', async () => {
    await t.feed(numbered(1), 'stream');
    await expect(t.start(echo)).rejects.toThrow(/is a stream.*sources\.in\.stream/);
  });

  test('a source queue that the library creates has the default type, or fails the start as a stream', async () => {
    const starting = t.start(echo);
    if (defaultType === 'stream') {
      await expect(starting).rejects.toThrow(/is a stream.*declare\.type/);
      return;
    }
    await starting;
    expect(await connectBroker().queueArguments(t.in)).toEqual({ 'x-queue-type': defaultType });
  });
});
