// A quorum queue puts a second return behind what is left of the first. None of that may reach a key.
import { setTimeout as sleep } from 'node:timers/promises';
import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { gate, handler, numbered, range, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const postgres = () => new PostgresStore({ connectionString: process.env.TEST_POSTGRES_URL });
const exact = (source = {}, store = undefined) => ({
  source: { guarantee: 'exactly-once', ...source },
  ...(store && { checkpoint: { store } }),
});

/** Counts the messages of one key, after `before` has had its time. */
const counter = (before = undefined) =>
  handler(
    async ({ n }, ctx) => {
      if (n < 0) return undefined;
      await before?.(n);
      ctx.state.set(ctx.state.get() + 1);
      return { n, count: ctx.state.get() };
    },
    { key: () => 'all', state: { initial: 0 } },
  );

async function expectInOrder(app, count) {
  await app.drain();
  expect(await t.client.values(t.out, count)).toEqual(
    range(count).map((n) => ({ n, count: n + 1 })),
  );
}

const unheld = (queue) => until(async () => (await t.client.inspect(queue)).consumerCount === 0);

/** Pauses the app from inside the handler of one message, with the next ones on their way. */
function pauseAt(number) {
  const [app, paused] = [gate(), gate()];
  return {
    stage: async (n) => {
      if (n !== number) return;
      number = undefined;
      (await app.opened).source().pause();
      paused.open();
    },
    async thenResume(started, queue = t.in) {
      app.open(started);
      await paused.opened;
      await unheld(queue);
      started.source().resume();
    },
  };
}

test('a replica that gets a partition back takes all that the last owner returned', async () => {
  const options = () => exact({ partitions: 2 }, postgres());
  const pause = pauseAt(1000);
  const queues = range(2).map((index) => t.name(`in.${index}`));
  for (const queue of queues) await t.client.declare(queue, 'quorum');
  const first = await t.start(counter(pause.stage), options());

  let stuck = false;
  const stick = (n) => (n === 990 ? ((stuck = true), new Promise(() => {})) : undefined);
  const second = await t.start(counter(stick), { ...options(), shutdown: { timeout: 0 } });
  // The first replica gives a partition up while it is busy, and its prefetch is still narrow.
  const owned = await until(async () => {
    for (const queue of queues) await t.client.publish(queue, numbered(1, -1));
    const { partitions } = await second.status();
    return partitions.length === 1 && partitions;
  });
  const queue = queues[owned[0]];
  await t.client.publish(queue, numbered(2000));
  await until(async () => stuck && (await t.client.depth(queue)) === 0);
  await second.close();

  await pause.thenResume(first, queue);
  await expectInOrder(first, 2000);
});

test('what arrives while a pause waits for a slow message keeps its order', async () => {
  const [reached, slow] = [gate(), gate()];
  const hold = (n) => n === 600 && (reached.open(), slow.opened);
  await t.feed(numbered(600), 'quorum');
  const app = await t.start(counter(hold), exact());
  await app.drain();
  await t.feed(numbered(1, 600));
  await reached.opened;
  app.source().pause();
  await t.feed(numbered(400, 601));
  // A silence that is long enough to look like an empty queue.
  await sleep(3000);
  slow.open();
  await unheld(t.in);
  await app.close();

  const pause = pauseAt(601);
  const next = await t.start(counter(pause.stage), exact());
  await pause.thenResume(next);
  await expectInOrder(next, 1001);
});

describe.each([
  ['the embedded store', () => undefined],
  ['PostgreSQL', postgres],
])('messages that have been redelivered ten times, on %s,', (_, store) => {
  async function redeliver(messages) {
    await t.client.declare(t.in, 'quorum');
    const stuck = await t.start(
      counter(() => new Promise(() => {})),
      { ...exact({ prefetch: 100 }, store()), shutdown: { timeout: 0 } },
    );
    await t.feed(messages);
    await until(async () => (await stuck.status()).inFlight === messages.length);
    await stuck.close();
    await unheld(t.in);
    await t.client.giveBack(t.in, 9);
  }

  test('keep their order through a restart', async () => {
    await redeliver(numbered(40));
    const reached = gate();
    const stick = (n) => (n === 5 ? (reached.open(), new Promise(() => {})) : undefined);
    const first = await t.start(counter(stick), {
      ...exact({}, store()),
      shutdown: { timeout: 0 },
    });
    await reached.opened;
    await first.close();
    await t.feed(numbered(10, 40));
    const second = await t.start(counter(), exact({}, store()));
    await expectInOrder(second, 50);
    expect(await t.leftAfter(second)).toBe(0);
    expect(await t.client.depth(t.dead)).toBe(0);
  });

  test('give one dead letter for a message without an ID', async () => {
    await redeliver([...numbered(3), [{ n: -1 }], ...numbered(3, 3)]);
    await expectInOrder(await t.start(counter(), exact({}, store())), 6);
    expect((await t.letters(1)).map(({ dead }) => dead.reason)).toEqual(['missing-id']);
  });
});

// The queue would keep such a message for good if the consumer's node died.
test('a quorum consumer is cancelled for a larger prefetch only with its messages handled', async () => {
  let [delivered, handled] = [0, 0];
  const unhandled = [];
  const setupChannel = (channel) => {
    const cancel = channel.cancel.bind(channel);
    channel.on('delivery', () => delivered++);
    channel.cancel = async (tag) => {
      const before = handled;
      await cancel(tag);
      unhandled.push(delivered - before);
    };
  };
  await t.feed(numbered(3000), 'quorum');
  const app = await t.start(
    counter(() => handled++),
    exact({ setupChannel }),
  );
  await expectInOrder(app, 3000);
  expect(new Set(unhandled)).toEqual(new Set([0]));
});
