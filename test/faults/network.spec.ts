import { usePrivateBroker } from '../support/private-broker.js';
import { startProxy } from '../support/proxy.js';
import { IN_ORDER, NONE_LOST, times, useTrials } from './trial.js';

const broker = usePrivateBroker();
const newTrial = useTrials(() => broker.url);

const CUTS = [
  (proxy) => proxy.cut(),
  (proxy) => proxy.halfOpen('client'),
  (proxy) => proxy.stall('down'),
  (proxy) => proxy.cut(),
  (proxy) => proxy.stall('up'),
  (proxy) => proxy.halfOpen('server'),
  (proxy) => proxy.stall('up', 'down'),
  // One of the two connections alone.
  (proxy, random) => [...proxy.links][Math.floor(random() * proxy.links.size)].client.destroy(),
];

describe.each(['quorum', 'classic'])('on %s queues', (type) => {
  test('connection cuts, one-sided and half-open too: 0 lost, 0 repeated, order kept', async () => {
    const proxy = await startProxy(broker.url);
    const trial = (await newTrial({ type, url: proxy.url, heartbeat: 1, backlog: 1000 })).feed();
    const worker = trial.spawn();
    await worker.working();
    for (let cuts = 0; cuts < times(3, 50); cuts++) {
      await trial.jitter(200);
      const old = [...proxy.links];
      CUTS[(cuts + (type === 'quorum' ? 4 : 0)) % CUTS.length](proxy, trial.random);
      await worker.until(
        () => [...proxy.links].some((link) => !old.includes(link)),
        'a new connection',
      );
      await worker.until(async () => (await worker.status()).state === 'running', 'recovery');
      await worker.working();
    }
    expect(await trial.finish().finally(proxy.stop)).toEqual(IN_ORDER);
  });

  test('kill -9 of the broker, at times just before the app: 0 lost, and repeats are identical', async () => {
    const trial = (await newTrial({ type, background: true })).feed();
    let worker = trial.spawn();
    await trial.established(worker);
    for (let kills = 0; kills < times(1, 20); kills++) {
      await worker.working();
      await trial.jitter(400);
      await broker.node.kill();
      if ((kills % 2 === 0) === (type === 'quorum')) {
        await new Promise((resolve) => setTimeout(resolve, 30));
        await worker.kill();
        worker = trial.spawn();
      }
      await broker.node.start();
    }
    // The dead letters from before each kill are part of the count.
    expect(await trial.finish()).toMatchObject(NONE_LOST);
  });
});
