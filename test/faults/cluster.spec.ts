// Kills of nodes in a cluster of three.
import { gate, handler, numbered, useBroker } from '../support/app.js';
import { usePrivateBroker } from '../support/private-broker.js';
import { until } from '../support/wait.js';
import { startReplicas } from './replicas.js';
import { EXACT, LONG, NONE_LOST, useTrials } from './trial.js';

const cluster = usePrivateBroker({ size: 3, streams: true });
const newTrial = useTrials(() => cluster.url);

async function findLeader(pattern) {
  const rows = JSON.parse(
    await cluster.node.ctl('list_queues', 'name', 'leader', '--formatter', 'json'),
  );
  return cluster.nodes.find(
    (node) => node.name === rows.find(({ name }) => pattern.test(name)).leader,
  );
}

/**
 * A quorum queue whose node dies while it is being made has no leader until that node is back.
 * So no staging queue is made for the first dead letter, and a kill waits for each partition's marker.
 */
const deadLetter = { guarantee: 'at-least-once' };
const waitForMarkers = ({ client, queues }) =>
  Promise.all(queues.map((queue) => until(() => client.depth(`${queue}.rmq-stream.marker.0`))));

/**
 * A kill that comes while a prefetch grows leaves finished messages assigned to the cancelled consumer,
 * and health reports them until an operator acts. The count of outputs still detects an unfinished one.
 */
const allowedStall = /still assigned to a cancelled consumer/;

const VICTIMS = {
  "the sink's leader": (trial) => findLeader(new RegExp(`^${trial.out}$`)),
  "the staging queue's leader": (trial) =>
    findLeader(new RegExp(`^${trial.in}.rmq-stream.staging.0.q.${trial.out}$`)),
  'the connected node': () => cluster.nodes[2],
};
const all = Object.keys(VICTIMS).flatMap((victim) => [
  [victim, 'alone'],
  [victim, 'with a replica'],
]);

test.each(LONG ? all : all.slice(-1))(
  'killing %s, %s, loses nothing',
  async (victim, killScope) => {
    const url = cluster.nodes.map((node) => node.url).reverse();
    const { trial, replicas, finish } = await startReplicas(newTrial, {
      url,
      heartbeat: 5,
      source: { deadLetter },
    });
    const node = await VICTIMS[victim](trial);
    await node.kill();
    if (killScope !== 'alone') await replicas.pop().kill();
    // Work goes on while the node is down, unless the producer was connected to it.
    if (node !== cluster.node) await Promise.all(replicas.map((replica) => replica.working()));
    await node.start();
    await Promise.all(replicas.map((replica) => replica.working()));

    expect(await finish({ allowedStall })).toMatchObject(NONE_LOST);
  },
);

test("the stream protocol finds a stream's leader, and repeats nothing when that dies", async () => {
  const stream = { declare: { type: 'stream' } };
  const trial = await newTrial({
    ...{ type: 'stream', source: stream, sink: stream, noneBad: true, heartbeat: 5 },
    url: cluster.nodes.map((node) => node.url).reverse(),
    streamPort: cluster.nodes.map((node) => node.streamPort).reverse(),
  });
  await trial.send(60_000);
  const leader = await findLeader(new RegExp(`^${trial.out}$`));
  const worker = trial.spawn({ slowMs: 1, concurrency: 10 });
  await worker.working();
  await leader.kill();
  await worker.until(() => /No stream protocol connection/.test(worker.output), 'the loss');
  await worker.until(async () => (await worker.status()).state === 'running', 'the new leader');
  await worker.working();
  await leader.start();
  expect(await trial.finish()).toMatchObject(EXACT);
});

describe('an app with concurrency', () => {
  const t = useBroker(() => cluster.url);

  test("health reports the message of a cancelled consumer whose node died, until the leader's restart requeues it", async () => {
    const [leader, , connectedNode] = cluster.nodes;
    await t.feed(numbered(20), 'quorum');
    const blocked = gate();
    const redelivered = [];
    const handle = async ({ n }, { envelope }) => {
      if (envelope.redelivered) {
        redelivered.push(n);
      }
      if (n === 0) {
        await blocked.opened;
      }
    };
    // The first consumer has a prefetch of 1, and is cancelled for a larger one.
    const app = await t.start(handler(handle, { concurrency: 4, sink: undefined }), {
      connection: cluster.nodes.map(({ url }) => url).reverse(),
      sink: { declare: { type: 'quorum' } },
    });
    await until(async () => (await app.status()).processed === 19);

    await connectedNode.kill();
    // Before the app detects the loss, it would acknowledge message 0 and have no unacknowledged delivery.
    await until(() => t.logged(/Lost the connection/).length > 0);
    blocked.open();
    await app.down(/still assigned to a cancelled consumer/);
    expect(redelivered).not.toContain(0);

    await connectedNode.start();
    await leader.kill();
    await leader.start();
    await until(() => redelivered.includes(0));
    await app.up();
  });
});

// This test is last, because it leaves a node down.
test('sole owners, on either store, go on while the node that they were connected to is down', async () => {
  const options = { url: cluster.nodes.map((node) => node.url).reverse(), heartbeat: 5 };
  const shared = await startReplicas(
    newTrial,
    { ...options, source: { partitions: 2, deadLetter } },
    2,
  );
  const embedded = (await newTrial({ ...options, source: { deadLetter }, backlog: 1000 })).feed();
  await embedded.spawn().working();
  await Promise.all([shared.trial, embedded].map(waitForMarkers));
  await cluster.nodes[2].kill();
  // These come after the kill, and can be handled only with the lock taken anew.
  for (const trial of [shared.trial, embedded]) {
    await trial.stopFeeding();
    await trial.send(500);
  }
  expect(await shared.finish({ allowedStall })).toMatchObject(NONE_LOST);
  expect(await embedded.finish({ allowedStall })).toMatchObject(NONE_LOST);
});
