import { NonRetryableError } from 'nestjs-rmq-stream';
import { RmqStreamDashboardModule } from 'nestjs-rmq-stream/dashboard';
import { handler, numbered, useBroker } from '../support/app.js';
import { PLATFORMS, startDashboard } from '../support/dashboard.js';
import { until } from '../support/wait.js';

const t = useBroker();
const echo = handler((value) => value);
const pause = { do: 'pause', source: 'in', isPaused: true };

test.each([[{}], [{ guards: [] }], [{ guards: [class {}], openToAnyone: true }]])(
  'refuses to start with %j',
  (options) => {
    expect(() => RmqStreamDashboardModule.forRoot(options)).toThrow(
      /expected "guards".*openToAnyone: true/,
    );
  },
);

describe.each(Object.keys(PLATFORMS))('on %s', (platform) => {
  test('the guards cover the page and every call', async () => {
    class Guard {
      canActivate = (context) => context.switchToHttp().getRequest().headers.cookie === 'operator';
    }
    const app = await startDashboard(t, echo, { platform, dashboard: { guards: [Guard] } });
    expect([
      (await fetch(app.url)).status,
      (await app.call({ do: 'overview' })).status,
      (await app.call(pause)).status,
    ]).toEqual([403, 403, 403]);

    const headers = { cookie: 'operator' };
    const page = await fetch(app.url, { headers });
    expect([page.status, page.headers.get('content-security-policy')]).toEqual([
      200,
      expect.stringMatching(/^default-src 'none'.*frame-ancestors 'none'/),
    ]);
    await until(
      async () =>
        (await app.call({ do: 'overview' }, headers)).result.sources[0].state === 'running',
    );
  });

  test('another site can neither change nor read anything', async () => {
    const app = await startDashboard(t, echo, { platform });
    const form = await fetch(app.url, { method: 'POST', body: JSON.stringify(pause) });
    const others = [
      { origin: 'https://elsewhere.test' },
      { origin: 'null' },
      { 'sec-fetch-site': 'same-site' },
    ];
    const answers = await Promise.all(
      others.flatMap((headers) => [
        app.call(pause, headers),
        app.call({ do: 'overview' }, headers),
      ]),
    );
    expect([form, ...answers].map(({ status }) => status)).toEqual(Array(7).fill(403));
    await until(async () => (await app.status()).state === 'running');
    expect((await app.call(pause, { origin: new URL(app.url).origin })).status).toBe(200);
    expect((await app.status()).state).toBe('paused');
  });
});

test('a read-only page refuses every change', async () => {
  const app = await startDashboard(t, echo, { dashboard: { openToAnyone: true, readOnly: true } });
  const selection = { ids: ['1'] };
  for (const call of [
    pause,
    { do: 'replay', selection },
    { do: 'discard', selection },
    { do: 'mend', id: '1', body: '', bodyEncoding: 'utf8' },
  ])
    expect(await app.call({ source: 'in', ...call })).toMatchObject({
      status: 403,
      error: 'The dashboard is read-only.',
    });
  expect(await app.call({ do: 'letters', source: 'in' })).toMatchObject({ result: { groups: [] } });
});

test('no password reaches the page, while the broker refuses it or in an error', async () => {
  const url = Object.assign(new URL(t.url), { username: 'nobody', password: 'hunter2' }).href;
  const app = await startDashboard(
    t,
    [
      handler(() => Promise.reject(new NonRetryableError(`cannot reach ${url}`))),
      handler(() => {}, { source: 'far' }),
    ],
    {
      connections: { far: url },
      sources: { far: { connection: 'far' } },
      startup: { background: true },
    },
  );
  await app.down(/refused the login/);
  await t.feed(numbered(1));
  const [{ id }] = await app.deadLetters();
  const calls = [
    { do: 'overview' },
    { do: 'source', source: 'far' },
    { do: 'letters', source: 'far' },
    { do: 'letter', source: 'in', id },
  ];
  const texts = (await Promise.all(calls.map((it) => app.call(it)))).map(({ text }) => text);
  expect(texts.filter((it) => it.includes('nobody'))).toHaveLength(4);
  expect(texts.join()).not.toContain('hunter2');
});

test('letters are grouped by the kind of their error, and a group is discarded only as far as it was seen', async () => {
  const failing = handler(({ n }) =>
    Promise.reject(new NonRetryableError(n % 3 ? `No customer c-${n}` : `Bad price "${n}"`)),
  );
  await t.feed(numbered(9));
  const app = await startDashboard(t, failing);
  await until(async () => (await t.client.depth(t.dead)) === 9);
  const { groups } = (await app.call({ do: 'letters', source: 'in' })).result;
  expect(groups).toMatchObject([
    { pattern: 'No customer …', count: 6 },
    { pattern: 'Bad price …', count: 3 },
  ]);

  await t.feed(numbered(1, 10));
  await until(async () => (await t.client.depth(t.dead)) === 10);
  const [{ reason, pattern, lastAt }] = groups;
  expect(
    (
      await app.call({
        do: 'discard',
        source: 'in',
        selection: { reason, pattern, until: lastAt, count: 6 },
      })
    ).result,
  ).toBe(6);
  expect((await t.letters(4)).map(({ content }) => JSON.parse(content).n).sort()).toEqual([
    0, 10, 3, 6,
  ]);
});

test('an instance that only serves the page shows, reads and pauses those that consume', async () => {
  const counter = handler((value, ctx) => void ctx.state.set(value.n), {
    key: () => 'k',
    state: {},
  });
  const source = { guarantee: 'exactly-once' };
  await t.feed(numbered(3));
  const worker = await t.start(counter, { source });
  await worker.drain();
  const web = await startDashboard(t, counter, { source, consume: false });
  await until(
    async () => (await web.call({ do: 'source', source: 'in' })).result.state === 'running',
  );
  expect((await web.call({ do: 'key', source: 'in', key: 'k' })).result.state).toBe(2);
  expect((await web.source().inspectKey('k')).state).toBe(2);
  await web.call(pause);
  expect((await worker.status()).state).toBe('paused');
});

test("other programs' messages among the letters are told apart, though they share an ID", async () => {
  const app = await startDashboard(t, echo, { source: { guarantee: 'exactly-once' } });
  const foreign = (...numbers) =>
    t.client.publish(
      t.dead,
      numbers.map((n) => [{ n }, { correlationId: 'same' }]),
    );
  await foreign(0, 1);
  const [{ reason, pattern, lastAt, letters }] = (await app.call({ do: 'letters', source: 'in' }))
    .result.groups;
  const discard = async (selection) =>
    (await app.call({ do: 'discard', source: 'in', selection })).result;
  expect(await discard({ ids: [letters[0].id] })).toBe(1);
  await foreign(2);
  expect(await discard({ reason, pattern, until: lastAt, count: 1 })).toBe(1);
  expect(await t.numbers(1, t.dead)).toEqual([2]);
});
