import { usePrivateBroker } from '../support/private-broker.js';
import { EXACT, times, useTrials } from './trial.js';

const broker = usePrivateBroker();
const newTrial = useTrials(() => broker.url);

test('partitions that need more channels than a connection has all work, on few queues', async () => {
  // The short run has the same shortage of channels on a smaller scale.
  const partitions = times(48, 1024);
  const trial = await newTrial({
    type: 'classic',
    job: 'totals',
    source: { partitions },
    channelMax: times(64, undefined),
  });
  const worker = trial.spawn();
  await worker.until(() => worker.started || !worker.alive, 'the start', 300_000);
  const isConsumed = async (queue) => (await trial.client.inspect(queue)).consumerCount === 1;
  for (const queue of trial.queues)
    await worker.until(() => isConsumed(queue), `a consumer of ${queue}`);
  const queues = (await broker.node.ctl('list_queues', 'name', '--no-table-headers'))
    .trim()
    .split('\n');
  // An idle partition has itself and a lock.
  expect(queues.length).toBeLessThan(2 * partitions + 10);
  await trial.send(2000);
  expect(await trial.finish()).toMatchObject(EXACT);
});
