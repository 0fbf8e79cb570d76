// The simulator's broker is as unkind as RabbitMQ. Each case runs on both. `brokers.spec.ts` has the cases without a fault.
import { until } from '../support/wait.js';
import { useModelEnvironment, useRabbitMqEnvironment } from './broker-environments.js';

const QUORUM = { 'x-queue-type': 'quorum' };
const BOUNDED = { ...QUORUM, 'x-overflow': 'reject-publish' };
const AT_LEAST_ONCE = {
  ...BOUNDED,
  'x-dead-letter-exchange': '',
  'x-dead-letter-strategy': 'at-least-once',
};

function createOutputs(routingKey, bodies, deliveryMode = 2) {
  return [...bodies].map((body) => ({
    routingKey,
    body: Buffer.from(body),
    properties: { messageId: crypto.randomUUID(), deliveryMode },
  }));
}

const joinBodies = (deliveries) => deliveries.map(({ content }) => content).join('');

describe.each([
  ['RabbitMQ', useRabbitMqEnvironment],
  ['The model', useModelEnvironment],
])('%s', (_name, useEnvironment) => {
  const environment = useEnvironment();
  let clients, broker, publisher, queue, otherQueue;

  async function connect(options = {}) {
    clients.push(await environment.connect(options));
    return clients.at(-1);
  }

  const declare = (name, args = {}) => broker.declareQueue(name, { arguments: args });

  /** Returns why each rejected message was rejected. */
  async function publish(name, bodies, channel = publisher) {
    const refusals = await channel.publish('', createOutputs(name, bodies));
    return refusals.map(({ kind }) => kind);
  }

  /** Publishes one message at a time until the queue rejects one, and returns how many it accepted. */
  async function fillQueue(name, channel = publisher) {
    let acceptedCount = 0;
    while ((await publish(name, 'x', channel)).length === 0 && acceptedCount < 100) {
      acceptedCount++;
    }
    return acceptedCount;
  }

  async function consume(name, count, { client = broker, prefetch = 100, args = {} } = {}) {
    const channel = await client.openConsumer();
    const deliveries = [];
    await channel.consume(name, prefetch, (delivery) => deliveries.push(delivery), args);
    await until(() => deliveries.length >= count);
    return { channel, deliveries };
  }

  function waitForCounts(name, expected) {
    return until(async () => {
      expect(await broker.inspectQueue(name)).toMatchObject(expected);
      return true;
    }, `the counts of ${name}`);
  }

  /** Requeues the queue's one message until it is deleted or has been delivered `maxCount` times. Returns that count. */
  async function countDeliveries(name, maxCount) {
    await publish(name, 'a');
    const channel = await broker.openConsumer();
    let count = 0;
    for (let delivery; count < maxCount && (delivery = await channel.get(name)); count++) {
      channel.requeue(delivery);
    }
    return count;
  }

  function setPolicy(name, definition, priority = 0) {
    return environment.setPolicy({
      name: `${name}-${priority}`,
      pattern: `^${name}`,
      priority,
      definition,
    });
  }

  beforeEach(async () => {
    clients = [];
    queue = `q${crypto.randomUUID().slice(0, 8)}`;
    otherQueue = `other-${queue}`;
    broker = (await connect()).broker;
    publisher = await broker.openPublisher();
  });

  afterEach(() => Promise.all(clients.map((client) => client.close())));

  describe('a connection', () => {
    test('that is cut loses the acknowledgements in transit', async () => {
      await declare(queue, QUORUM);
      await publish(queue, 'a');
      const client = await connect();
      const { channel, deliveries } = await consume(queue, 1, { client: client.broker });
      client.stall();
      channel.ack(deliveries[0], false);
      client.resetConnections();
      expect((await consume(queue, 1)).deliveries[0].fields.redelivered).toBe(true);
    });

    test('that stalls delivers everything afterwards, in order', async () => {
      await declare(queue, QUORUM);
      const client = await connect();
      const stalledPublisher = await client.broker.openPublisher();
      const resume = client.stall();
      const confirmed = publish(queue, 'bcd', stalledPublisher);
      await publish(queue, 'a');
      resume();
      expect(await confirmed).toEqual([]);
      expect(joinBodies((await consume(queue, 4)).deliveries)).toBe('abcd');
    });

    test('that is half-open keeps its consumer and its messages for more than a heartbeat', async () => {
      await declare(queue, QUORUM);
      await publish(queue, 'a');
      const client = await connect({ heartbeat: 1 });
      const { channel } = await consume(queue, 1, { client: client.broker });
      const cutMs = performance.now();
      client.resetClientEnd();
      await until(() => channel.lost.aborted);
      await waitForCounts(queue, { messages: 1, consumers: 0 });
      expect(performance.now() - cutMs).toBeGreaterThan(1000);
    });

    test('that has gone silent is closed by both ends, and its unconfirmed publish is interrupted', async () => {
      await declare(queue, QUORUM);
      const client = await connect({ heartbeat: 1 });
      await consume(queue, 0, { client: client.broker });
      const silentPublisher = await client.broker.openPublisher();
      client.dropTraffic();
      expect(await publish(queue, 'a', silentPublisher)).toEqual(['interrupted']);
      await waitForCounts(queue, { messages: 0, consumers: 0 });
    });
  });

  describe('a queue', () => {
    test.each([
      ['quorum', 1],
      ['classic', 0],
    ])(
      'of the type %s counts %i cancelled consumer that has a message',
      async (type, consumers) => {
        await declare(queue, { 'x-queue-type': type });
        await publish(queue, 'a');
        const { channel, deliveries } = await consume(queue, 1);
        await channel.cancel();
        expect(await broker.inspectQueue(queue)).toEqual({ messages: 0, consumers });
        channel.ack(deliveries[0], false);
        await waitForCounts(queue, { consumers: 0 });
      },
    );

    test('of the type classic puts requeued messages back in their original order', async () => {
      await declare(queue);
      await publish(queue, 'abcde');
      for (const prefetch of [4, 2]) {
        await (await consume(queue, prefetch, { prefetch })).channel.close();
        await waitForCounts(queue, { messages: 5 });
      }
      expect(joinBodies((await consume(queue, 5)).deliveries)).toBe('abcde');
    });

    test('delivers to the consumer with the highest priority while that has credit', async () => {
      await declare(queue, QUORUM);
      const low = await consume(queue, 0, { args: { 'x-priority': 1 } });
      const high = await consume(queue, 0, { prefetch: 2, args: { 'x-priority': 2 } });
      await publish(queue, 'abc');
      await until(() => low.deliveries.length + high.deliveries.length === 3);
      expect([joinBodies(high.deliveries), joinBodies(low.deliveries)]).toEqual(['ab', 'c']);
    });

    test('of the type classic activates the next single consumer while the last one has messages', async () => {
      await declare(queue, { 'x-single-active-consumer': true });
      await publish(queue, 'ab');
      const first = await consume(queue, 1, { prefetch: 1 });
      const second = await consume(queue, 0);
      await first.channel.cancel();
      await until(() => joinBodies(second.deliveries) === 'b');
      expect(joinBodies(first.deliveries)).toBe('a');
    });

    test('of the type quorum deletes a message on its 21st return, unless its limit is lifted', async () => {
      await declare(queue, QUORUM);
      await broker.declareQueue(otherQueue, { arguments: QUORUM, unlimitedReturns: true });
      expect(await countDeliveries(queue, 25)).toBe(21);
      expect(await countDeliveries(otherQueue, 25)).toBe(25);
    });

    test('of the type quorum goes over its length limit, and rejects a publisher until it is down to 80%', async () => {
      await declare(queue, { ...BOUNDED, 'x-max-length': 10 });
      const acceptedCount = await fillQueue(queue);
      expect(acceptedCount).toBeGreaterThan(10);
      const channel = await broker.openConsumer();
      for (let count = acceptedCount; count > 9; count--) {
        await channel.get(queue);
      }
      expect(await publish(queue, 'x')).toEqual(['full']);
      await channel.get(queue);
      await until(async () => (await publish(queue, 'x')).length === 0);
    });

    test('with a length limit and no overflow setting drops its oldest message', async () => {
      await declare(queue, { ...QUORUM, 'x-max-length': 1 });
      expect(await publish(queue, 'abc')).toEqual([]);
      expect(joinBodies((await consume(queue, 1)).deliveries)).toBe('c');
    });

    test("without a stated type gets the vhost's default type", async () => {
      const { broker: client } = await connect(await environment.useQuorumDefault());
      await client.declareQueue(queue, {});
      await client.declareQueue(otherQueue, { arguments: QUORUM });
      await client.declareQueue(otherQueue, {});
      expect(await client.queueArguments(queue)).toEqual(QUORUM);
    });

    test('that is exclusive belongs to one connection, and ends with it', async () => {
      const owner = await connect();
      expect(await owner.broker.claim(queue)).toBeDefined();
      expect(await broker.claim(queue)).toBeUndefined();
      owner.resetConnections();
      await until(() => broker.claim(queue));
    });
  });

  describe('the dead-letter worker', () => {
    /** Dead-letters one message for each of the `targets`, through the queue `queue`. */
    async function rejectTowards(targets) {
      await broker.declareExchange(queue, { type: 'fanout' });
      await broker.bind(queue, { exchange: queue, routingKey: '' });
      await publisher.publish(
        queue,
        targets.flatMap((target) => createOutputs(target, 'a')),
      );
      const { channel, deliveries } = await consume(queue, targets.length);
      channel.reject(deliveries.at(-1), true);
      await channel.cancel();
    }

    test('keeps a message for a missing queue, and delivers it on a later attempt', async () => {
      await declare(queue, AT_LEAST_ONCE);
      await declare(`${otherQueue}.present`);
      await rejectTowards([otherQueue, `${otherQueue}.present`]);
      await waitForCounts(`${otherQueue}.present`, { messages: 1 });
      await declare(otherQueue);
      await waitForCounts(otherQueue, { messages: 1 });
    });

    test('keeps a message for a full queue, which no count shows but the length limit', async () => {
      await declare(queue, { ...AT_LEAST_ONCE, 'x-max-length': 10 });
      await declare(otherQueue, { 'x-max-length': 0, 'x-overflow': 'reject-publish' });
      await rejectTowards(Array(6).fill(otherQueue));
      expect(await broker.inspectQueue(queue)).toMatchObject({ messages: 0 });
      expect(await fillQueue(queue)).toBeLessThan(10);
    });

    test('passes 31 messages that it cannot deliver, and not 32', async () => {
      const missingQueue = `${otherQueue}.missing`;
      await declare(queue, AT_LEAST_ONCE);
      await declare(otherQueue);
      await rejectTowards([...Array(31).fill(missingQueue), otherQueue]);
      await waitForCounts(otherQueue, { messages: 1 });
      await rejectTowards([missingQueue, otherQueue]);
      await declare(missingQueue);
      await waitForCounts(otherQueue, { messages: 2 });
      expect((await broker.inspectQueue(missingQueue)).messages).toBeGreaterThan(0);
    });

    test('delivers a rejected message to a quorum queue as redelivered', async () => {
      await declare(queue, AT_LEAST_ONCE);
      await declare(otherQueue, QUORUM);
      await rejectTowards([otherQueue]);
      expect((await consume(otherQueue, 1)).deliveries[0]).toMatchObject({
        fields: { redelivered: true },
        properties: { headers: { 'x-delivery-count': 1, 'x-death': [{ reason: 'rejected' }] } },
      });
    });

    test("delivers a message after its queue's TTL, as a first delivery", async () => {
      await declare(otherQueue, QUORUM);
      await declare(queue, {
        ...AT_LEAST_ONCE,
        'x-message-ttl': 300,
        'x-dead-letter-routing-key': otherQueue,
      });
      const publishedMs = performance.now();
      await publish(queue, 'a');
      const { deliveries } = await consume(otherQueue, 1);
      expect(performance.now() - publishedMs).toBeGreaterThan(290);
      expect(deliveries[0].fields.redelivered).toBe(false);
    });
  });

  describe('a policy', () => {
    test("applies if its limit is below the argument's, and beats a lifted delivery limit", async () => {
      await setPolicy(queue, { 'delivery-limit': 3 });
      await declare(`${queue}.lower`, { ...QUORUM, 'x-delivery-limit': 1 });
      await declare(`${queue}.higher`, { ...QUORUM, 'x-delivery-limit': 9 });
      await broker.declareQueue(`${queue}.lifted`, { arguments: QUORUM, unlimitedReturns: true });
      const counts = [];
      for (const suffix of ['lower', 'higher', 'lifted']) {
        counts.push(await countDeliveries(`${queue}.${suffix}`, 25));
      }
      expect(counts).toEqual([2, 4, 4]);
    });

    test("beats a quorum queue's overflow argument", async () => {
      await setPolicy(queue, { overflow: 'reject-publish' });
      await declare(queue, { ...QUORUM, 'x-max-length': 1, 'x-overflow': 'drop-head' });
      expect(await fillQueue(queue)).toBeLessThan(10);
    });

    test("is skipped if the queue's type lacks one of its keys, and otherwise only the highest priority applies", async () => {
      await setPolicy(
        queue,
        { 'max-length': 1, overflow: 'reject-publish', 'delivery-limit': 5 },
        2,
      );
      await setPolicy(queue, { 'max-length': 4, overflow: 'reject-publish' }, 1);
      await setPolicy(queue, { 'max-length': 2, overflow: 'reject-publish' }, 0);
      await declare(queue);
      expect(await fillQueue(queue)).toBe(4);
    });

    test('with expires deletes a quorum queue that is only published to and inspected', async () => {
      const [unused, classic, consumed] = ['unused', 'classic', 'consumed'].map(
        (name) => `${queue}.${name}`,
      );
      const { idleConsumers } = await connect();
      await declare(classic);
      await declare(consumed, QUORUM);
      await idleConsumers.start(consumed);
      await declare(unused, QUORUM);
      await setPolicy(queue, { expires: 2000 });
      await until(async () => {
        await Promise.all([publish(unused, 'a'), broker.inspectQueue(classic)]);
        return (await broker.inspectQueue(unused)) === undefined;
      });
      await publish(consumed, 'a');
      expect(await broker.inspectQueue(classic)).toBeDefined();
      await waitForCounts(consumed, { messages: 1, consumers: 1 });
    });
  });

  describe('the stream protocol', () => {
    async function readChunks(start, isComplete) {
      const chunks = [];
      const subscription = await broker.streams.subscribe(queue, start, (chunk) =>
        chunks.push({
          ...chunk,
          bodies: Array.from({ [Symbol.iterator]: () => chunk.messages }, ({ body }) =>
            String(body),
          ),
        }),
      );
      await until(() => chunks.length > 0);
      await subscription.ping();
      const countWithoutCredit = chunks.length;
      subscription.credit(100);
      await until(() => isComplete(chunks));
      return { chunks, countWithoutCredit };
    }

    async function publishNumbered(bodies, numbers) {
      const streamPublisher = await broker.streams.openPublisher(queue);
      expect(
        await streamPublisher.publish(createOutputs(queue, bodies), {
          publisher: 'named',
          numbers,
        }),
      ).toEqual([]);
      await streamPublisher.close();
    }

    const listBodies = (chunks) => chunks.flatMap(({ bodies }) => bodies);

    test("drops a named publisher's repeated IDs across connections", async () => {
      await declare(queue, { 'x-queue-type': 'stream' });
      await publishNumbered('ab', [1, 2]);
      await publishNumbered('xc', [2, 5]);
      const { chunks } = await readChunks('first', (all) => listBodies(all).includes('c'));
      expect(listBodies(chunks).join('')).toBe('abc');
    });

    test('delivers whole chunks, one for each credit', async () => {
      await declare(queue, { 'x-queue-type': 'stream' });
      await publishNumbered('abc', [1, 2, 3]);
      await publishNumbered('d', [4]);
      const all = await readChunks('first', (chunks) => listBodies(chunks).includes('d'));
      const fromOffset = await readChunks(2, (chunks) => listBodies(chunks).includes('d'));
      const chunkWithOffset = all.chunks.find(({ endOffset }) => endOffset > 2);
      expect(all.countWithoutCredit).toBe(1);
      expect(fromOffset.chunks[0].bodies).toEqual(chunkWithOffset.bodies);
    });

    test('starts a segment with a tracking chunk that takes an offset, once there is a named publisher', async () => {
      await declare(queue, { 'x-queue-type': 'stream', 'x-stream-max-segment-size-bytes': 1000 });
      await publishNumbered(['a'.repeat(2000)], [1]);
      environment.startSegment(queue);
      await publishNumbered('b', [2]);
      const { chunks } = await readChunks('first', (all) => listBodies(all).includes('b'));
      const { deliveries } = await consume(queue, 2, { args: { 'x-stream-offset': 'first' } });
      expect(chunks.map(({ count }) => count)).toEqual([1, 0, 1]);
      expect(deliveries.map(({ properties }) => properties.headers['x-stream-offset'])).toEqual([
        0, 2,
      ]);
    });
  });

  describe('a node', () => {
    test('under a memory alarm blocks the AMQP connections that publish, and no other', async () => {
      await declare(queue, QUORUM);
      await declare(otherQueue, { 'x-queue-type': 'stream' });
      await publish(queue, 'a');
      const streamPublisher = await broker.streams.openPublisher(otherQueue);
      await environment.setMemoryAlarm(true);
      const confirmations = [];
      try {
        await until(() => confirmations.push(publish(queue, 'b')) && publisher.blocked);
        let isConfirmed = false;
        confirmations.push(publish(queue, 'c').finally(() => (isConfirmed = true)));
        await expect(broker.openPublisher()).rejects.toMatchObject({ code: 'BROKER_BLOCKED' });
        expect(await streamPublisher.publish(createOutputs(otherQueue, 'a'))).toEqual([]);
        await consume(queue, 1);
        expect(isConfirmed).toBe(false);
      } finally {
        await environment.setMemoryAlarm(false);
      }
      expect((await Promise.all(confirmations)).flat()).toEqual([]);
    });

    test('that is killed keeps confirmed persistent messages, requeues deliveries, and loses transient messages', async () => {
      await broker.declareQueue(queue, { arguments: QUORUM, isNeededNow: true });
      await declare(otherQueue);
      await publish(queue, 'ab');
      await publisher.publish('', createOutputs(otherQueue, 'x', 1));
      await publish(otherQueue, 'y');
      const { channel } = await consume(queue, 1, { prefetch: 1 });
      await environment.restart();
      await until(() => channel.lost.aborted);
      await waitForCounts(queue, { messages: 2, consumers: 0 });
      const { deliveries } = await consume(queue, 2);
      expect(deliveries.map(({ content, fields }) => `${content} ${fields.redelivered}`)).toEqual([
        'a true',
        'b false',
      ]);
      expect(joinBodies((await consume(otherQueue, 1)).deliveries)).toBe('y');
    });
  });
});
