import { handler, range, useBroker } from '../support/app.js';
import { runCli } from '../support/cli.js';
import { until } from '../support/wait.js';

const t = useBroker();
const messages = (count, from = 0) =>
  range(count, from).map((n) => [{ n }, { correlationId: `id-${n}` }]);
const seek = (...args) =>
  runCli('store', 'seek', t.in, '--url', t.url, '--directory', t.directory, ...args);

/** Runs the app until it has read everything, and gives its outputs. */
async function run(stage, source = {}) {
  const app = await t.start(stage, {
    source: { guarantee: 'exactly-once', stream: {}, ...source },
  });
  await app.drain();
  await app.close();
  return (await t.client.take(t.out)).map(({ content, properties }) => ({
    ...JSON.parse(content),
    id: properties.messageId,
  }));
}

test.each([[{}], [{ dedup: {} }]])(
  'reads again from an offset, with the same output IDs only if asked (%j)',
  async (source) => {
    const echo = handler((value) => value);
    await t.feed(messages(5), 'stream');
    const first = await run(echo, source);
    expect(await seek('--to', '3')).toEqual({
      code: 2,
      output: expect.stringMatching(/from offset 5 to offset 3.*new IDs.*Pass --yes/s),
    });
    expect((await seek('--to', '9', '--yes')).output).toMatch(/has the offsets 0 to 4/);

    expect((await seek('--to', '3', '--same-ids', '--yes')).code).toBe(0);
    expect(await run(echo, source)).toEqual(first.slice(3));
    await seek('--to', 'first', '--yes');
    const again = await run(echo, source);
    expect([
      again.map(({ n }) => n),
      new Set([...first, ...again].map(({ id }) => id)).size,
    ]).toEqual([range(5), 10]);
  },
);

test('reads again from a time, with its state kept or cleared', async () => {
  const counter = handler(
    ({ n }, ctx) => (ctx.state.set(ctx.state.get() + 1), { n, count: ctx.state.get() }),
    { key: () => 'k', state: { initial: 0 } },
  );
  await t.feed(messages(2), 'stream');
  const between = new Date(Math.ceil((Date.now() + 1) / 1000) * 1000);
  await until(() => Date.now() > between.getTime() + 10);
  await t.feed(messages(1, 2));
  await run(counter);

  const to = ['--to', between.toISOString(), '--yes'];
  expect(await seek(...to)).toEqual({
    code: 1,
    output: expect.stringMatching(/--keep-state or --clear-state/),
  });
  await seek(...to, '--keep-state');
  expect(await run(counter)).toMatchObject([{ n: 2, count: 4 }]);
  await seek(...to, '--clear-state');
  expect(await run(counter)).toMatchObject([{ n: 2, count: 1 }]);
});
