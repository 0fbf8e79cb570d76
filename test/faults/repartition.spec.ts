import { CLI, finished } from '../support/cli.js';
import { Child } from '../support/process.js';
import { until } from '../support/wait.js';
import { EXACT, LONG, times, useTrials } from './trial.js';

const newTrial = useTrials(() => process.env.TEST_BROKER_URL);
const STORES = {
  'the embedded store': undefined,
  PostgreSQL: { connectionString: process.env.TEST_POSTGRES_URL },
};

test.each(Object.keys(STORES).slice(0, times(1, 2)))(
  'from 2 partitions to 5 on %s, with open timers, a backlog and kills of the command: 0 lost, 0 repeated, each key in order',
  async (store) => {
    const postgres = STORES[store];
    const trial = await newTrial({ job: 'totalsAndTimers', source: { partitions: 2 }, postgres });
    await trial.send(2000);
    const before = trial.spawn();
    await before.until(
      async () => (await before.status()).processed === 1998,
      'the first messages',
    );
    await before.stop();
    await trial.send(times(6000, 40_000));

    const where = postgres ? ['--postgres', postgres.connectionString] : [];
    const args = [
      CLI,
      'store',
      'repartition',
      trial.in,
      '--to',
      '5',
      '--key-field',
      'key',
      '--yes',
      '--url',
      trial.client.url,
      ...where,
    ];
    const start = () => new Child(process.execPath, args, { cwd: trial.cwd });
    const moved = async () => (await trial.client.depth(`${trial.in}.4`)) ?? -1;
    const moments = [
      ...Array.from(
        { length: times(2, 10) },
        () => (from) => moved().then((it) => it > Math.max(from, 0)),
      ),
      // While the stores are being put in place.
      () => trial.client.inspect(`${trial.in}.2.rmq-stream.marker.0`),
    ];
    for (const hasCome of moments) {
      const [from, command] = [await moved(), start()];
      await until(
        () => hasCome(from),
        () => `the command, which said:\n${command.output}`,
        60_000,
      );
      if (LONG) await trial.jitter(20);
      expect(await command.kill()).toBe('SIGKILL');
    }
    const early = trial.spawn({ source: { ...trial.settings.source, partitions: 5 } });
    await early.exited;
    expect(early.output).toMatch(/is being repartitioned/);
    expect(await finished(start())).toEqual({
      code: 0,
      output: expect.stringMatching(/finish the interrupted repartition/),
    });

    trial.usePartitions(5);
    // A producer repeats some that were handled before the move, and goes on.
    await trial.sendAgain(0, 100);
    await trial.send(1000);
    trial.spawn();
    expect(await trial.finish()).toMatchObject({ ...EXACT, keysOutOfOrder: 0 });

    const late = trial.spawn({ clockShift: 7_200_000 });
    const expected = trial.values.map(({ n }) => n).sort((a, b) => a - b);
    const timers = `${trial.out}-timers`;
    await until(
      async () => (await trial.client.depth(timers)) >= expected.length,
      'every timer',
      120_000,
    );
    await late.stop();
    expect((await trial.client.values(timers)).map(({ n }) => n).sort((a, b) => a - b)).toEqual(
      expected,
    );
  },
);
