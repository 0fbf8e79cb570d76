import { EXACT, killRepeatedly, times, useTrials } from './trial.js';

const newTrial = useTrials(() => process.env.TEST_BROKER_URL);

test('a join of two quorum queues gives each pair once through kills', async () => {
  const trial = (await newTrial({ job: 'join' })).feed();
  await killRepeatedly(trial, times(4, 100));
  expect(await trial.finish()).toMatchObject(EXACT);
});

test('and so it does on three replicas with partitions', async () => {
  const postgres = { connectionString: process.env.TEST_POSTGRES_URL, lease: 1000 };
  const trial = (
    await newTrial({ job: 'join', postgres, source: { partitions: 3 }, backlog: 1000 })
  ).feed();
  const replicas = [trial.spawn(), trial.spawn(), trial.spawn()];
  for (let kills = 0; kills < times(3, 100); kills++) {
    await replicas[0].working();
    await trial.jitter(250);
    await replicas.shift().kill();
    replicas.push(trial.spawn());
  }
  expect(await trial.finish()).toMatchObject(EXACT);
});
