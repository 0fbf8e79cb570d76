// What an operator can get wrong before, during and after a repartition.
import { cpSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { handler, range, useBroker } from '../support/app.js';
import { count, countsOf, exact, keyed, stepsFor, valueOf } from '../support/repartition.js';
import { until } from '../support/wait.js';

const t = useBroker();
const { store, repartition, counts, send, run } = stepsFor(t);

test('changes nothing while the app runs, with a wrong key, or without a yes', async () => {
  const stage = handler(count, keyed);
  await send(range(8), 2);
  await run(stage, { source: exact(2) }, async (app) => {
    await app.drain();
    expect((await repartition(t.in, '--to', '3', '--yes')).output).toMatch(/Stop it first/);
  });
  await send(range(40, 8), 2);
  const wrongKey = `${t.directory}/key.mjs`;
  writeFileSync(wrongKey, 'export default ({ body }) => JSON.parse(body).n');
  expect((await repartition(t.in, '--to', '3', '--key-module', wrongKey, '--yes')).output).toMatch(
    /have a key of another partition/,
  );
  expect(await repartition(t.in, '--to', '3', '--key-field', 'key')).toEqual({
    code: 2,
    output: expect.stringMatching(/from 2 partitions to 3.*Pass --yes/s),
  });
  await run(stage, { source: exact(2) });
  expect(await counts(48)).toEqual(countsOf(range(48)));
});

test('a move that keeps failing uses up no delivery limit, and goes on only with the same flags', async () => {
  const stage = handler(count, keyed);
  await t.client.declare(t.in, 'quorum', { 'x-delivery-limit': 7 });
  await run(stage, { source: exact() });
  await t.client.publish(
    t.in,
    range(16).map((n) => [valueOf(n), { correlationId: `id-${n}` }]),
  );
  const full = t.name('in.0');
  await t.client.declare(full, 'classic', { 'x-max-length': 0, 'x-overflow': 'reject-publish' });
  const flags = [t.in, '--to', '1', '--yes', '--key-field'];
  for (let tries = 0; tries < 8; tries++)
    expect((await repartition(...flags, 'key')).output).toMatch(/Cannot write/);
  await t.client.remove(full);
  await t.client.declare(full);
  expect((await repartition(...flags, 'n')).output).toMatch(/was interrupted.*--key-field key/);
  expect((await repartition(...flags, 'key')).code).toBe(0);
  await run(stage, { source: exact(1) });
  expect(await counts(16)).toEqual(countsOf(range(16)));
});

test("refuses a field or a header that has not held the handler's key, and names the one that has", async () => {
  await send(range(8));
  await run(handler(count, keyed), { source: exact() });
  await send(range(8, 8));
  for (const flags of [[], ['--key-field', 'n'], ['--key-header', 'key']])
    expect(await repartition(t.in, '--to', '3', '--yes', ...flags)).toEqual({
      code: 1,
      output: expect.stringMatching(/Pass --key-field key\b/),
    });
});

test('refuses every field if the handler computes its key', async () => {
  await send(range(8));
  await run(handler(count, { ...keyed, key: ({ key }) => key.toUpperCase() }), { source: exact() });
  await send([8]);
  expect((await repartition(t.in, '--to', '3', '--yes', '--key-field', 'key')).output).toMatch(
    /Pass --key-module/,
  );
});

test('moves a backup from before the first repartition again', async () => {
  const stage = handler(count, keyed);
  await send(range(8));
  await run(stage, { source: exact() });
  cpSync(t.directory, `${t.directory}.backup`, { recursive: true });
  await repartition(t.in, '--to', '2', '--yes');
  rmSync(t.directory, { recursive: true });
  renameSync(`${t.directory}.backup`, t.directory);
  expect(await repartition(t.in, '--to', '2', '--yes')).toEqual({
    code: 1,
    output: expect.stringMatching(/does not have it.*store accept/),
  });
  await store('accept', t.in, '--yes');
  expect((await repartition(t.in, '--to', '2', '--yes')).output).toMatch(/of 8 keys/);
  await send(range(8, 8), 2);
  await run(stage, { source: exact(2) });
  expect(await counts(16)).toEqual(countsOf(range(16)));
});

test('reports messages in a queue that is no longer read, until they are gone', async () => {
  const stage = handler(count, keyed);
  await send([0]);
  await run(stage, { source: exact() });
  await repartition(t.in, '--to', '2', '--yes');
  expect((await store('inspect', t.in)).output).toContain(
    `Name one partition, such as "${t.in}.0"`,
  );
  await send([1]);
  const app = await t.start(stage, { source: exact(2) });
  await until(async () => /1 message.*no longer read/.test((await app.status()).reasons.join()));
  await t.client.remove(t.in);
  await until(async () => (await app.status()).state === 'running');
});
