import { setTimeout as sleep } from 'node:timers/promises';
import { sql } from '../support/postgres.js';
import { usePrivateBroker } from '../support/private-broker.js';
import { startProxy } from '../support/proxy.js';
import { until } from '../support/wait.js';
import { lease, postgres, startReplicas } from './replicas.js';
import { EXACT, LONG, times, useTrials } from './trial.js';

const MODES = {
  competing: {},
  partitioned: { job: 'totals', source: { partitions: 4 } },
};

async function shares(replicas) {
  const statuses = await Promise.all(replicas.map((replica) => replica.status()));
  return statuses
    .map(({ partitions }) => partitions.length)
    .sort()
    .join();
}

describe('on one broker', () => {
  const broker = usePrivateBroker();
  const newTrial = useTrials(() => broker.url);

  describe.each(['partitioned', 'competing'])('three %s replicas', (mode) => {
    const options = MODES[mode];

    test('survive kills, a freeze past the lease, and a crash of PostgreSQL', async () => {
      const { trial, replicas, finish } = await startReplicas(newTrial, options);
      for (let kills = 0; kills < times(2, 100); kills++) {
        const victim = Math.floor(trial.random() * 3);
        await trial.jitter(300);
        await replicas[victim].kill();
        const next = (replicas[victim] = trial.spawn());
        // Most kills follow one another before the work has been shared out again.
        await (kills % 5 === 4 ? next.working() : next.until(() => next.started, 'the start'));
      }
      for (let freezes = 0; freezes < times(1, 5); freezes++) {
        const frozen = replicas[freezes % 3];
        await frozen.working();
        await trial.jitter(50);
        frozen.signal('SIGSTOP');
        await sleep(lease * 1.5);
        frozen.signal('SIGCONT');
        await frozen.working();
      }
      for (let crashes = 0; crashes < times(1, 3); crashes++) {
        await trial.jitter(200);
        await postgres.crash();
        await postgres.start();
        await Promise.all(replicas.map((replica) => replica.working()));
      }
      expect(await finish()).toMatchObject(EXACT);
    });

    test('scale 1-3-1 under load, and the survivor finishes what a killed one left', async () => {
      const { trial, replicas, finish } = await startReplicas(newTrial, options, 1);
      replicas.push(trial.spawn(), trial.spawn());
      await Promise.all(replicas.map((replica) => replica.working()));
      if (mode === 'partitioned') await until(async () => (await shares(replicas)) === '1,1,2');
      await replicas.pop().stop();
      await replicas[1].working();
      await trial.jitter(100);
      await replicas.pop().kill();
      const killedAt = Date.now();
      const owned = `SELECT FROM rmq_stream.lanes JOIN rmq_stream.queues ON id = queue WHERE position($1::bytea IN name) = 1 AND unfinished`;
      // Competing, the dead replica's lane is finished and given up. Partitioned, the survivor owns them all.
      await until(async () =>
        mode === 'partitioned'
          ? (await shares(replicas)) === '4'
          : (await sql(postgres.url, owned, [trial.in])).length === 1,
      );
      await replicas[0].working();
      if (LONG) process.stderr.write(`      ${mode}: took over in ${Date.now() - killedAt} ms\n`);
      expect(await finish()).toMatchObject(EXACT);
    });
  });

  describe('a standby keeps the order of a key when the owner', () => {
    /** With this heartbeat the broker never drops the owner by itself. */
    const options = { job: 'totals', heartbeat: 600 };

    test('is frozen past its lease, and holds messages', async () => {
      const { trial, replicas, finish } = await startReplicas(newTrial, options, 1);
      const [owner] = replicas;
      const standby = trial.spawn();
      await standby.until(async () => (await standby.status()).state === 'standby', 'the standby');
      owner.signal('SIGSTOP');
      await standby.until(
        () => standby.checkpoints > 0 || /waiting for the last owner/.test(standby.output),
        'the end of the lease',
      );
      await owner.kill();
      await standby.working();
      expect(await finish()).toMatchObject(EXACT);
    });

    test('has lost PostgreSQL alone', async () => {
      const proxy = await startProxy(postgres.url);
      const through = { postgres: { connectionString: proxy.url, lease } };
      const { trial, replicas, finish } = await startReplicas(
        newTrial,
        { ...options, ...through },
        1,
      );
      const standby = trial.spawn({ postgres: { connectionString: postgres.url, lease } });
      await proxy.stop();
      await standby.working();
      await replicas[0].kill();
      expect(await finish()).toMatchObject(EXACT);
    });
  });

  test('windows follow their partitions from a killed or stopped replica', async () => {
    const { trial, replicas, finish } = await startReplicas(
      newTrial,
      { job: 'windows', source: { partitions: 4 } },
      2,
    );
    for (let kills = 0; kills < times(2, 6); kills++) {
      await trial.jitter(300);
      await (kills % 2 ? replicas[1].stop() : replicas[0].kill());
      await (replicas[kills % 2] = trial.spawn()).working();
    }
    expect(await finish()).toMatchObject(EXACT);
  });
});
