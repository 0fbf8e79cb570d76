import { check } from './checker.js';
import { IN_ORDER, killRepeatedly, NONE_LOST, times, useTrials } from './trial.js';

const newTrial = useTrials(() => process.env.TEST_BROKER_URL);
const direct = { sink: { guarantee: 'at-least-once' } };

test.each(['quorum', 'classic'])(
  'kill -9 of the app on %s queues: 0 lost, 0 repeated, order kept',
  async (type) => {
    const trial = (await newTrial({ type })).feed();
    await killRepeatedly(trial, times(5, 200));
    expect(await trial.finish()).toEqual(IN_ORDER);
  },
);

describe('the checker can fail', () => {
  test('it counts the repeats of a direct sink', async () => {
    const trial = await newTrial(direct);
    await trial.send(2000);
    await trial.spawn({ tripwire: 'publish' }).exited;
    trial.spawn();
    const counts = await trial.finish();
    expect(counts).toMatchObject(NONE_LOST);
    expect(counts.repeated).toBeGreaterThan(0);
  });

  test('it counts each kind of fault', () => {
    const expected = new Map([0, 1, 2, 3].map((n) => [n, { total: n }]));
    const outputs = [
      [1, 1, 'a'],
      [0, 0, 'b'],
      [0, 0, 'b'],
      [1, 1, 'other'],
      [2, 9, 'c'],
    ];
    const counts = check(
      expected,
      outputs.map(([n, total, id]) => ({ id, text: JSON.stringify({ n, total }) })),
      ({ n }) => n,
    );
    expect(counts).toEqual({
      lost: 1,
      repeated: 2,
      changedRepeats: 1,
      wrong: 1,
      outOfOrder: 1,
      keysOutOfOrder: 1,
    });
  });
});
