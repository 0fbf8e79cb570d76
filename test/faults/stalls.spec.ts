import { execFileSync } from 'node:child_process';
import { usePrivateBroker } from '../support/private-broker.js';
import { startProxy } from '../support/proxy.js';
import { LONG, NONE_LOST, useTrials } from './trial.js';
import { expectationsOf } from './workload.js';

const broker = usePrivateBroker();
const newTrial = useTrials(() => broker.url);
const ctl = (...args) => broker.node.ctl(...args);

/** Past this limit a process's writes to files fail, as they do on a full disk. */
const limitFiles = (worker, bytes) =>
  execFileSync('prlimit', [`--pid=${worker.process.pid}`, `--fsize=${bytes}:`]);

/** Each begins with the worker idle, and returns at the first moment of the trouble. */
const TROUBLES = {
  'a full sink': {
    async begin(trial, worker) {
      await ctl(
        'set_policy',
        trial.out,
        `^${trial.out}$`,
        '{"max-length":1000,"overflow":"reject-publish"}',
      );
      trial.feed();
      await worker.until(async () => (await trial.client.depth(trial.out)) >= 1000, 'a full sink');
    },
    reason: /the sink is full/,
    end: (trial) => ctl('clear_policy', trial.out),
  },
  'a deleted sink': {
    async begin(trial) {
      await trial.client.remove(trial.out);
      await trial.send(1000);
    },
    reason: /does not exist/,
    end: (trial) => trial.client.declare(trial.out, trial.type),
  },
  'an alarm': {
    async begin(trial, worker) {
      // The alarm blocks the producer too, so the backlog is laid while the worker is frozen.
      worker.signal('SIGSTOP');
      await trial.send(3000);
      await trial.client.close();
      await ctl('set_vm_memory_high_watermark', '0');
      worker.signal('SIGCONT');
    },
    reason: /alarm blocks publishers/,
    end: () => ctl('set_vm_memory_high_watermark', '0.6'),
  },
  'a full disk': {
    async begin(trial, worker) {
      limitFiles(worker, 1);
      await trial.send(1000);
    },
    onRestart: (worker) => limitFiles(worker, 1),
    reason: /checkpoint store .* cannot be used/,
    end: (_, worker) => limitFiles(worker, 'unlimited'),
  },
};

const names = Object.keys(TROUBLES).filter(
  (name) => name !== 'a full disk' || process.platform === 'linux',
);
const ALSO = ['nothing else', 'a kill', 'a cut'];
const TYPES = ['classic', 'quorum'];
const cases = LONG
  ? names.flatMap((name) => ALSO.flatMap((also) => TYPES.map((type) => [name, also, type])))
  : names.map((name, index) => [name, ALSO[(index + 1) % 3], TYPES[index % 2]]);

test.each(cases)(
  '%s, with %s at its first moment, on %s queues: 0 lost, and work resumes',
  async (name, also, type) => {
    const { begin, onRestart, reason, end } = TROUBLES[name];
    const proxy = await startProxy(broker.url);
    const trial = await newTrial({
      type,
      url: proxy.url,
      heartbeat: 3,
      background: true,
      sink: { declare: false },
    });
    let worker = trial.spawn();
    await trial.send(500);
    await worker.until(
      async () =>
        (await trial.client.depth(trial.out)) === expectationsOf(500, 'relay').outputs.size,
      'the first outputs',
    );
    await trial.collect();

    await begin(trial, worker);
    if (also === 'a cut') proxy.cut();
    if (also === 'a kill') {
      await worker.kill();
      worker = trial.spawn();
      onRestart?.(worker);
    }
    await worker.stalled(reason).finally(() => end(trial, worker));
    expect(await trial.finish().finally(proxy.stop)).toMatchObject(NONE_LOST);
    expect(worker.output.split('\n').filter((line) => reason.test(line)).length).toBeLessThan(5);
  },
);
