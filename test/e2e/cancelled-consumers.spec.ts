// A quorum queue counts a cancelled consumer, and keeps its messages assigned to it, until they are acknowledged.
import { gate, handler, numbered, range, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();

/** Starts an app whose first consumer is cancelled, for a larger prefetch, while message 0 is in its handler. */
async function startWithCancelledConsumer(connection) {
  const blocked = gate();
  const cancelled = gate();
  const setupChannel = (channel) => {
    const cancel = channel.cancel.bind(channel);
    channel.cancel = (tag) => cancel(tag).then(cancelled.open);
  };
  const handle = async (value) => {
    if (value.n === 0) {
      await blocked.opened;
    }
    return value;
  };
  await t.feed(numbered(20), 'quorum');
  const app = await t.start(handler(handle, { concurrency: 4 }), {
    connection,
    source: { setupChannel },
  });
  await cancelled.opened;
  await until(async () => (await t.client.depth(t.out)) === 19);
  return { app, unblock: blocked.open };
}

test('health is down while the queue keeps a consumer that was cancelled before its connection was lost', async () => {
  const proxy = await t.proxy();
  const { app, unblock } = await startWithCancelledConsumer(proxy.url);
  // The broker keeps both consumers of this connection, as it keeps the cancelled one of a node that died.
  const staleLinks = [...proxy.links];
  proxy.halfOpen('client');
  unblock();
  await app.down(/still assigned to a cancelled consumer/);
  staleLinks.forEach(({ server }) => server.destroy());
  await app.up();
  await app.drain();
  expect([...new Set(await t.numbers(20))].sort((a, b) => a - b)).toEqual(range(20));
});

test('a lost connection is not reported as stranded messages when the broker requeues them', async () => {
  const proxy = await t.proxy();
  const { app, unblock } = await startWithCancelledConsumer(proxy.url);
  proxy.cut();
  unblock();
  await until(async () => (await t.client.depth(t.out)) >= 20);
  await app.up();
  await app.drain();
  expect(t.logged(/cancelled consumer/)).toEqual([]);
});

test('the only consumer of a quorum queue keeps its messages when its handler slows down', async () => {
  const redelivered = [];
  let slowSince;
  const handle = async (value, { envelope }) => {
    if (envelope.redelivered) {
      redelivered.push(value.n);
    }
    // A consumer offers its messages to others after 10 s of slow handling.
    if (value.n >= 1000 && Date.now() - (slowSince ??= Date.now()) < 15_000) {
      await new Promise((resolve) => setTimeout(resolve, 200));
    }
  };
  await t.feed(numbered(3000), 'quorum');
  await (await t.start(handler(handle))).drain();
  expect(redelivered.length).toBe(0);
});
