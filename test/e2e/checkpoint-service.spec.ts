import { jest } from '@jest/globals';
import { CheckpointService, NonRetryableError } from 'nestjs-rmq-stream';
import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { handler, numbered, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const stage = handler((value) => (value.bad ? Promise.reject(new NonRetryableError('no')) : value));
const exact = { guarantee: 'exactly-once' };
const postgres = () => ({
  store: new PostgresStore({ connectionString: process.env.TEST_POSTGRES_URL }),
});

describe.each([
  ['the embedded store', () => ({})],
  ['PostgreSQL', postgres],
])('on %s', (_, checkpoint) => {
  test('tells whether an ID has been seen, and forgets it for good', async () => {
    const options = () => ({ source: exact, checkpoint: checkpoint() });
    const long = 'x'.repeat(200);
    await t.feed([...numbered(2), [{ bad: true }, { correlationId: long }]]);
    const app = await t.start(stage, options());
    await app.drain();
    const seen = ({ checkpoints }) =>
      Promise.all(['id-0', 'id-1', long, 'id-2'].map((id) => checkpoints.hasSeen('in', id)));
    expect(await seen(app)).toEqual([true, true, true, false]);
    app.source().pause();
    expect([
      await app.checkpoints.forget('in', 'id-0'),
      await app.checkpoints.forget('in', 'id-2'),
    ]).toEqual([true, false]);
    await app.close();

    const next = await t.start(stage, options());
    expect(await seen(next)).toEqual([false, true, true, false]);
    // Other content under a forgotten ID is no conflict.
    await t.feed([
      [{ n: 7 }, { correlationId: 'id-0' }],
      [{ n: 7 }, { correlationId: 'id-0' }],
      ...numbered(1, 1),
    ]);
    await next.drain();
    expect(await t.numbers(3)).toEqual([0, 1, 7]);
  });
});

test('a replica that has none of the partitions answers for all of them', async () => {
  const options = () => ({ source: { ...exact, partitions: 1 }, checkpoint: postgres() });
  const apps = [await t.start(stage, options()), await t.start(stage, options())];
  await t.client.publish(`${t.in}.0`, numbered(1));
  await t.numbers(1);
  for (const { checkpoints } of apps) {
    expect(await checkpoints.hasSeen('in', 'id-0')).toBe(true);
    expect(await checkpoints.forget('in', 'id-0')).toBe(true);
    await t.client.publish(`${t.in}.0`, numbered(1));
    expect(await t.numbers(1)).toEqual([0]);
  }
});

test('a replica goes on answering while it hands partitions over', async () => {
  const options = () => ({ source: { ...exact, partitions: 8 }, checkpoint: postgres() });
  const first = await t.start(stage, options());
  const owned = async () => (await first.status()).partitions.length;
  await until(async () => (await owned()) === 8);
  await t.client.publish(`${t.in}.7`, numbered(1));
  await t.numbers(1);
  let isShared = false;
  const ask = async () => {
    while (!isShared) {
      expect(await first.checkpoints.hasSeen('in', 'id-0')).toBe(true);
      expect(await first.checkpoints.forget('in', 'id-1')).toBe(false);
    }
  };
  const share = async () => {
    await t.start(stage, options());
    await until(async () => (await owned()) === 4);
  };
  await Promise.all([ask(), ask(), ask(), share().finally(() => (isShared = true))]);
});

test('a source without IDs, and a standby on the embedded store, say why they cannot answer', async () => {
  const plain = await t.start(stage);
  await expect(plain.checkpoints.hasSeen('in', 'a')).rejects.toThrow(/keeps no IDs/);
  await expect(plain.checkpoints.hasSeen('nope', 'a')).rejects.toThrow(/no source "nope"/);
  await plain.close();
  await t.start(stage, { source: exact });
  const standby = await t.start(stage, { source: exact });
  await expect(standby.checkpoints.forget('in', 'a')).rejects.toThrow(/not consuming/);
});

test('each task acknowledges through the checkpointer that it gets from the service', async () => {
  const open = jest.spyOn(CheckpointService.prototype, 'open');
  t.defer(() => open.mockRestore());
  const app = await t.start(stage, { source: exact });
  await app.drain();
  const acknowledge = jest.spyOn(open.mock.results[0].value, 'acknowledge');
  await t.feed(numbered(1));
  await app.drain();
  expect([open.mock.contexts[0] === app.checkpoints, acknowledge.mock.calls.length]).toEqual([
    true,
    1,
  ]);
});
