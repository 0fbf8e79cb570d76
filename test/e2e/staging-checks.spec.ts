// What a staged sink concludes about the broker, and what those checks cost.
import { setTimeout as sleep } from 'node:timers/promises';
import { handler, numbered, range, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const echo = handler((value) => value);
const source = { guarantee: 'exactly-once' };
const getStagingQueue = () => t.name(`in.rmq-stream.staging.0.q.${t.out}`);

/** The pending-count check sends about 190 KiB, and all else in these tests a few KiB. */
const CHECK_BYTES = 100_000;

async function startMeteredProxy() {
  const proxy = await t.proxy();
  proxy.sentBytes = 0;
  proxy.onSend = (chunk) => (proxy.sentBytes += chunk.length);
  return proxy;
}

test('an unbounded sink with a backlog flows at once after a network stall, which health names', async () => {
  const proxy = await t.proxy();
  await t.feed(numbered(50));
  const app = await t.start(echo, { source, connection: proxy.url });
  await until(async () => (await t.client.depth(t.out)) === 50);

  // The stall begins while the app waits for a probe message to arrive.
  let resume;
  proxy.onSend = (chunk) => {
    if (chunk.includes('rmq-stream-canary')) {
      resume ??= proxy.suspend();
    }
  };
  await t.feed(numbered(1, 50));
  const drained = app.drain();
  await app.down(/./);
  const { reason } = app.health();
  await sleep(1500); // The stall lasts for one more tick, in which the app acts on it.
  resume();
  await drained;

  await t.feed(numbered(100, 51));
  expect((await t.client.values(t.out, 151)).map(({ n }) => n)).toEqual(range(151));
  expect(reason).toMatch(/has not answered/);
  expect(t.logged(/sink is full|holding outputs/)).toEqual([]);
});

test('the pending-count check runs once for a trickle of outputs, and again on drain()', async () => {
  const proxy = await startMeteredProxy();
  await t.feed(numbered(1));
  const app = await t.start(echo, { source, connection: proxy.url });
  await until(() => proxy.sentBytes > 1.5 * CHECK_BYTES);

  proxy.sentBytes = 0;
  const startedAt = Date.now();
  let sentCount = 1;
  // Longer than the five ticks after which a check under steady traffic is due.
  while (Date.now() - startedAt < 7000) {
    await t.feed(numbered(1, sentCount++));
    await until(async () => (await t.client.depth(t.out)) === sentCount);
    await sleep(1000);
  }
  expect(proxy.sentBytes).toBeLessThan(CHECK_BYTES);
  await app.drain();
  expect(proxy.sentBytes).toBeGreaterThan(CHECK_BYTES);
});

test('a staging queue that RabbitMQ 3 created, without x-delivery-limit, is used as it is', async () => {
  const args = { 'x-overflow': 'reject-publish' };
  await t.client.declare(`${getStagingQueue()}.rmq-stream.canaries`, 'quorum', args);
  await t.client.declare(getStagingQueue(), 'quorum', {
    ...args,
    'x-dead-letter-exchange': '',
    'x-dead-letter-strategy': 'at-least-once',
    'x-max-length': 1440,
  });
  await t.feed(numbered(10));
  const app = await t.start(echo, { source });
  await app.checkpoints.drain({ signal: AbortSignal.timeout(30_000) });
  expect([await t.numbers(10), app.health().status]).toEqual([range(10), 'up']);
});

test("a queue that has a staging queue's name and no dead-letter exchange fails the start", async () => {
  await t.client.declare(getStagingQueue(), 'quorum');
  await expect(t.start(echo, { source })).rejects.toThrow(
    /needs the staging queue .* inequivalent arg/,
  );
});
