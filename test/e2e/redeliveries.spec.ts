// Only crashes count as crashes, and no number of redeliveries loses a message or reorders a key.
import { PostgresStore } from 'nestjs-rmq-stream/postgres';

import { CrashLog } from '../../libs/rmq-stream/src/input/crash-log.js';
import { connectionSchema } from '../../libs/rmq-stream/src/options/connection-schema.js';
import { RabbitBroker } from '../../libs/rmq-stream/src/rabbitmq/rabbit-broker.js';
import { gate, handler, numbered, range, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const echo = handler((value) => value);
const holding = () => `${t.in}.rmq-stream.holding`;
const unheld = (queue) => until(async () => (await t.client.inspect(queue)).consumerCount === 0);

describe.each(['exactly-once', 'at-least-once'])('under %s', (guarantee) => {
  test('25 pauses behind endless retries lose nothing and blame nobody', async () => {
    let [broken, tries] = [true, 0];
    await t.feed(numbered(30), 'quorum');
    const stage = handler(
      (value) => (tries++, broken ? Promise.reject(new Error('down')) : value),
      {
        retry: { attempts: Infinity, delay: 5, maxDelay: 5 },
      },
    );
    const app = await t.start(stage, { source: { guarantee, prefetch: 20 } });
    for (let pauses = 0; pauses < 25; pauses++) {
      const before = tries;
      await until(() => tries > before);
      app.source().pause();
      await until(async () => (await app.status()).backlog === 30);
      app.source().resume();
    }
    broken = false;
    await app.drain();
    expect(await t.numbers(30)).toEqual(range(30));
    expect([await t.client.depth(t.dead), await t.client.depth(holding())]).toEqual([0, 0]);
  });

  test('restarts behind a full sink lose nothing and blame nobody', async () => {
    await t.client.declare(t.in, 'quorum', { 'x-delivery-limit': 4 });
    await t.feed(numbered(10));
    await t.client.declare(t.out, 'classic', { 'x-max-length': 0, 'x-overflow': 'reject-publish' });
    const options = {
      source: { guarantee, prefetch: 5 },
      sink: { guarantee: 'at-least-once' },
      shutdown: { timeout: 0 },
    };
    for (let restarts = 0; restarts < 6; restarts++) {
      const app = await t.start(echo, options);
      await app.down(/refuses messages/);
      await app.close();
    }
    await t.client.remove(t.out);
    await (await t.start(echo, options)).drain();
    expect([...new Set(await t.numbers(10))]).toEqual(range(10));
    expect([await t.client.depth(t.dead), t.logged(/starts died/)]).toEqual([0, []]);
  });
});

test('a message comes out of the holding queue as it went in', async () => {
  const exchange = t.name('events');
  const plain = {
    correlationId: 'a',
    expiration: '600000',
    userId: 'guest',
    priority: 3,
    headers: { CC: ['nowhere'], bytes: Buffer.from([255]) },
  };
  const large = { correlationId: 'b', headers: { pad: 'x'.repeat(65_000) } };
  const deep = {
    correlationId: 'c',
    headers: { deep: range(8000).reduce((inner) => [inner], []) },
  };
  await t.client.declare(t.in, 'quorum');
  await t.client.use(async (channel) => {
    await channel.assertExchange(exchange, 'topic');
    await channel.bindQueue(t.in, exchange, 'order.*');
  });
  await t.client.publish(
    'order.paid',
    [plain, large, deep].map((it, n) => [{ n }, it]),
    exchange,
  );
  await t.client.giveBack(t.in, 5);
  const seen = [];
  const app = await t.start(
    handler(
      (value, { properties, envelope }) => void seen.push({ ...value, properties, envelope }),
    ),
  );
  await app.drain();
  const envelope = { exchange, routingKey: 'order.paid', redelivered: true };
  expect(seen).toMatchObject(
    [plain, large, { correlationId: 'c' }].map((properties, n) => ({ n, properties, envelope })),
  );
  expect(seen[0].envelope).toEqual(envelope);
});

test('a held message of a newer format is refused, and stays', async () => {
  await t.client.declare(holding(), 'quorum');
  await t.client.publish(holding(), [[{}, { headers: { 'rmq-stream-held': 2 } }]]);
  const app = await t.start(echo);
  await app.down(/format version 2.*Upgrade/);
  await app.close();
  await until(async () => (await t.client.depth(holding())) === 1);
});

test('a replica runs what another has left in the holding queue', async () => {
  await t.feed(numbered(5), 'quorum');
  await t.client.giveBack(t.in, 4);
  const reached = gate();
  const first = await t.start(
    handler(() => (reached.open(), gate().opened)),
    { shutdown: { timeout: 0 } },
  );
  await reached.opened;
  const second = await t.start(echo);
  await until(() => second.health().sources.in === 'running');
  await first.close();
  expect(await t.numbers(5)).toEqual(range(5));
});

describe.each([1, 3, undefined])(
  'a source that reads a staged sink with the delivery limit %s',
  (limit) => {
    test('takes its outputs for fresh, and lets their IDs expire', async () => {
      const middle = t.name('middle');
      await t.client.declare(middle, 'quorum', { 'x-delivery-limit': limit });
      const exact = { guarantee: 'exactly-once' };
      const app = await t.start(
        [
          handler((value) => value, { sink: 'middle' }),
          handler((value) => value, { source: 'middle' }),
        ],
        {
          source: exact,
          sources: { middle: { queue: middle, ...exact, dedup: { retention: 1000 } } },
          sinks: {
            middle: { queue: middle, properties: ({ n }) => ({ correlationId: `middle-${n}` }) },
          },
        },
      );
      await app.drain();
      await t.feed(numbered(300));
      expect(await t.numbers(300)).toEqual(range(300));
      // A trickle, so that the source is never quiet.
      for (let n = 300; await app.checkpoints.hasSeen('middle', 'middle-0'); n++) {
        await t.feed(numbered(1, n));
        await t.numbers(1);
        expect(n).toBeLessThan(5000);
      }
      expect(await t.client.inspect(`${middle}.rmq-stream.holding`)).toBeUndefined();
    });
  },
);

describe.each(['classic', 'quorum'])('a %s queue with a single active consumer', (type) => {
  const recording = (seen) => handler(async (value) => (seen.push(value.n), value));
  beforeEach(() => t.client.declare(t.in, type, { 'x-single-active-consumer': true }));

  test.each([
    ['without a store', () => ({})],
    [
      'on PostgreSQL',
      () => ({
        source: { guarantee: 'exactly-once' },
        checkpoint: {
          store: new PostgresStore({ connectionString: process.env.TEST_POSTGRES_URL }),
        },
      }),
    ],
  ])('stays with one of two instances %s, until that stops', async (_, options) => {
    const seen = [[], []];
    const first = await t.start(recording(seen[0]), options());
    await first.drain();
    await t.start(recording(seen[1]), options());
    await t.feed(numbered(3000));
    expect(await t.numbers(3000)).toEqual(range(3000));
    await first.close();
    await t.feed(numbered(1, 3000));
    await t.numbers(1);
    expect(seen).toEqual([range(3000), [3000]]);
  });

  test("is not handed to another program's consumer", async () => {
    await (await t.start(echo)).drain();
    await t.client.use(async (channel) => {
      const stolen = [];
      await channel.consume(t.in, (message) => stolen.push(message), { noAck: true });
      await t.feed(numbered(100));
      await until(async () => stolen.length > 0 || (await t.client.depth(t.out)) === 100);
      expect(stolen).toEqual([]);
    });
  });
});

test('a slowed handler gives what it cannot reach to another replica', async () => {
  await t.feed(numbered(3000), 'quorum');
  const slowed = gate();
  const work = async (value) => {
    if (value.n >= 1000) await new Promise((resolve) => (slowed.open(), setTimeout(resolve, 200)));
    return value;
  };
  const first = await t.start(handler(work));
  await slowed.opened;
  await until(async () => (await first.status()).inFlight > 1000);
  await t.start(echo);
  expect(new Set(await t.numbers(3000)).size).toBe(3000);
  await unheld(holding());
});

test('a crash in the first instant of an activity is not blamed on the one before it', async () => {
  const queue = t.name('crashes');
  const [dying, next] = range(2).map(() => new RabbitBroker(connectionSchema.parse(t.url)));
  t.defer(() => Promise.all([dying.close(), next.close()]));
  let socket;
  const open = dying.openConsumer.bind(dying);
  dying.openConsumer = () => open((channel) => (socket = channel.connection.stream));
  const log = new CrashLog(dying, queue);
  await log.begin('innocent');
  log.end('innocent', false);
  await log.begin('guilty');
  socket.destroy(new Error('killed'));
  await log.close(false);
  await until(async () => (await t.client.depth(queue)) > 0);

  const after = new CrashLog(next, queue);
  expect([await after.begin('innocent'), await after.begin('guilty')]).toEqual([0, 1]);
  await after.close(true);
});
