import { EXACT, NONE_LOST, useTrials } from './trial.js';

const newTrial = useTrials(() => process.env.TEST_BROKER_URL);
const direct = { sink: { guarantee: 'at-least-once' } };

describe('a kill after each step of a checkpoint', () => {
  const steps = ['collect', 'seal', 'commit', 'publish', 'acknowledge', 'forget'];
  test.each([
    ['a staged sink', {}, [...steps, 'prepare', 'decide'], EXACT],
    ['a direct sink', direct, steps, NONE_LOST],
    [
      'at-least-once',
      { source: { guarantee: 'at-least-once' } },
      ['collect', 'commit', 'publish', 'acknowledge'],
      { lost: 0, wrong: 0 },
    ],
  ])('with %s', async (_, options, killSteps, result) => {
    const trial = (await newTrial(options)).feed();
    for (const step of killSteps)
      expect([step, await trial.spawn({ tripwire: step }).exited]).toEqual([step, 'SIGKILL']);
    trial.spawn();
    expect(await trial.finish()).toMatchObject(result);
  });
});
