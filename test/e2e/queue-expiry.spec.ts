import { NonRetryableError, RetryLaterError } from 'nestjs-rmq-stream';
import { handler, numbered, range, useBroker } from '../support/app.js';
import { usePrivateBroker } from '../support/private-broker.js';
import { until } from '../support/wait.js';

const EXPIRES_MS = 5000;
const HOUR_MS = 3_600_000;
/** The delay queue that a `RetryLaterError` of `HOUR_MS` uses first. */
const HOP_MS = 125 * 2 ** 14;

// A quorum queue checks for expiry once per tick, which is 5 s by default.
const broker = usePrivateBroker({
  impatient: false,
  advanced: '{rabbit, [{quorum_tick_interval, 200}]}',
});
const t = useBroker(() => broker.url);

beforeAll(async () => {
  const definition = JSON.stringify({ expires: EXPIRES_MS, 'delivery-limit': 2 });
  await broker.node.ctl('set_policy', '--apply-to', 'quorum_queues', 'all', '.*', definition);
});

/** Resolves once the broker has deleted an unused queue that is newer than every other. */
async function waitForExpiry(): Promise<void> {
  const unusedQueue = t.name(`unused.${crypto.randomUUID()}`);
  await t.client.declare(unusedQueue, 'quorum');
  await until(async () => !(await t.client.inspect(unusedQueue)));
}

async function getDepths(queues: string[]): Promise<Record<string, number | undefined>> {
  return Object.fromEntries(
    await Promise.all(queues.map(async (queue) => [queue, await t.client.depth(queue)])),
  );
}

function waitForDepth(queue: string, depth: number): Promise<unknown> {
  return until(async () => (await t.client.depth(queue)) === depth, `${depth} in ${queue}`);
}

/** Of every three messages, makes one a dead letter, one a delayed retry and one a requested wait. */
function failByNumber({ n }: { n: number }): never {
  throw [new NonRetryableError('no'), new Error('later'), new RetryLaterError('wait', HOUR_MS)][
    n % 3
  ];
}

const retry = { attempts: 1, delayed: [HOUR_MS] };

describe('under a policy with expires for quorum queues', () => {
  test('a paused source keeps all of its queues, and their messages are not delivered', async () => {
    const [delay, hop, retryQueue, holding, marker, crashes] = [
      `delay.${HOUR_MS}`,
      `delay.${HOP_MS}`,
      'retry',
      'holding',
      'marker.0',
      'crashes',
    ].map((suffix) => t.name(`in.rmq-stream.${suffix}`));
    const staging = `${t.in}.rmq-stream.staging.0.q.${t.out}`;
    const partitioned = t.name('partitioned');
    await t.client.declare(holding, 'quorum');
    // A consumer keeps the holding queue until the app has started, however long that takes.
    const app = await t.client.use(async (channel) => {
      await channel.consume(holding, () => undefined);
      return t.start(handler(failByNumber, { retry }), {
        source: {
          declare: { type: 'quorum' },
          guarantee: 'exactly-once',
          deadLetter: { guarantee: 'at-least-once' },
        },
        sinks: { partitioned: { queue: partitioned, partitions: { count: 2, key: String } } },
      });
    });
    await t.feed(numbered(9));
    await Promise.all([t.dead, delay, hop].map((queue) => waitForDepth(queue, 3)));
    await app.source().pause();
    await until(async () => (await t.client.inspect(t.in)).consumerCount === 0);
    const waitingQueues = [t.in, retryQueue, holding];
    for (const queue of waitingQueues) {
      await t.client.publish(queue, numbered(3));
    }

    await waitForExpiry();
    await waitForExpiry();

    const filledQueues = [...waitingQueues, t.dead, delay, hop];
    const emptyQueues = [
      staging,
      `${staging}.rmq-stream.canaries`,
      `${partitioned}.rmq-stream.partitions`,
    ];
    expect(await getDepths([...filledQueues, ...emptyQueues, marker, crashes])).toEqual({
      ...Object.fromEntries(filledQueues.map((queue) => [queue, 3])),
      ...Object.fromEntries(emptyQueues.map((queue) => [queue, 0])),
      [marker]: 1,
      [crashes]: 1,
    });
    for (const queue of filledQueues) {
      const messages = await t.client.take(queue, 3);
      expect([queue, messages.map(({ fields }) => fields.redelivered)]).toEqual([
        queue,
        [false, false, false],
      ]);
    }
  });

  test('delay queues of an earlier release and of a stopped replica stay, also after a lost connection', async () => {
    const [earlierListed, earlierHop, replicaHop] = [2 * HOUR_MS, HOP_MS, 2 * HOP_MS].map((ms) =>
      t.name(`in.rmq-stream.delay.${ms}`),
    );
    const waitForHours = ({ n }: { n: number }): never => {
      throw n === 0 ? new Error('later') : new RetryLaterError('wait', n * HOUR_MS);
    };
    await t.feed(numbered(2));
    const earlierRelease = await t.start(
      handler(waitForHours, { retry: { ...retry, delayed: [2 * HOUR_MS] } }),
    );
    await Promise.all([earlierListed, earlierHop].map((queue) => waitForDepth(queue, 1)));
    const proxy = await t.proxy();
    await earlierRelease.close();
    const app = await t.start(handler(waitForHours, { retry }), { connection: proxy.url });
    await app.source().pause();
    await until(async () => (await t.client.inspect(t.in)).consumerCount === 0);
    const replica = await t.start(handler(waitForHours, { retry }));
    await t.feed(numbered(1, 2));
    await waitForDepth(replicaHop, 1);
    await replica.close();
    await waitForExpiry();
    proxy.cut();
    await waitForExpiry();
    await waitForExpiry();

    expect(await getDepths([earlierListed, earlierHop, replicaHop])).toEqual({
      [earlierListed]: 1,
      [earlierHop]: 1,
      [replicaHop]: 1,
    });
  });

  test('a delayed retry that waits longer than expires is handled', async () => {
    const failedNumbers = new Set<number>();
    const failOnce = (value: { n: number }): unknown => {
      if (failedNumbers.has(value.n)) {
        return value;
      }
      failedNumbers.add(value.n);
      throw new Error('later');
    };
    await t.client.declare(t.out, 'classic');
    await t.feed(numbered(5));
    await t.start(handler(failOnce, { retry: { attempts: 1, delayed: [EXPIRES_MS + 1000] } }));
    const outputs = await t.client.take(t.out, 5, 20_000);
    expect(outputs.map(({ content }) => JSON.parse(content).n)).toEqual(range(5));
  });
});
