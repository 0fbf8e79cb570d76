// The dashboard in Chromium, against a real broker. SCREENSHOTS names a folder for pictures of each screen.
import { join } from 'node:path';
import { NonRetryableError } from 'nestjs-rmq-stream';
import { writeLetter } from '../../libs/rmq-stream/src/dead-letters/letter.js';
import { gate, handler, numbered, range, useBroker } from '../support/app.js';
import { launchBrowser } from '../support/browser.js';
import { startDashboard } from '../support/dashboard.js';
import { until } from '../support/wait.js';

const t = useBroker();
const echo = handler((value) => value);
const LETTERS = Number(process.env.LETTERS ?? 20_000);
let browser, page, complaints;

beforeAll(async () => (browser = await launchBrowser()), 300_000);
afterAll(() => browser?.close());
afterEach(() => expect(complaints).toEqual([]));

async function open(app, hash = '', settings = {}) {
  const context = await browser.newContext(settings);
  t.defer(() => context.close());
  page = await context.newPage();
  complaints = [];
  page.on('pageerror', (error) => complaints.push(error.message));
  page.on(
    'console',
    (line) => /Content Security Policy/.test(line.text()) && complaints.push(line.text()),
  );
  page.on(
    'request',
    (request) => request.url().startsWith(app.url) || complaints.push(request.url()),
  );
  await page.goto(app.url + hash);
}
const see = (text, scope = page) => scope.getByText(text).first().waitFor();
const press = (name, scope = page) => scope.getByRole('button', { name, exact: true }).click();
const shoot = (name) =>
  process.env.SCREENSHOTS &&
  page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}.png`), fullPage: true });

test('finds a stuck message from the graph, and the state of its key', async () => {
  const held = gate();
  const charge = ({ n }, ctx) =>
    n < 2
      ? ctx.state.set({ note: `<b>${n}</b>` })
      : ctx.attempt === 1
        ? Promise.reject(new Error('card <i>declined</i>'))
        : held.opened;
  await t.feed(numbered(4));
  const app = await startDashboard(t, handler(charge, { key: () => 'acme', state: {} }), {
    source: { guarantee: 'exactly-once' },
  });
  t.defer(held.open);
  await open(app);
  await page.getByRole('link', { name: /Stage.handle/ }).click();
  const stuck = page.getByRole('row').filter({ hasText: 'id-2' }).filter({ hasText: 'running' });
  await see('card <i>declined</i>', stuck);
  expect(await stuck.getByRole('cell').allInnerTexts()).toEqual([
    'running',
    expect.any(String),
    'id-2',
    'acme',
    'Stage.handle',
    '2',
    'card <i>declined</i>',
  ]);
  await page.getByLabel('Key', { exact: true }).fill('acme');
  await page.keyboard.press('Enter');
  await see('"note": "<b>1</b>"');
  await shoot('stuck');
});

test.each(['Express', 'Fastify'])(
  'mends and replays a letter whose body holds HTML, on %s',
  async (platform) => {
    const html =
      '<img src=x onerror="document.title=`run`"></textarea><script>document.title=`run`</script>';
    await t.feed([[Buffer.from(html), { correlationId: '<u>id</u>', headers: { note: html } }]]);
    const app = await startDashboard(t, echo, { platform, source: { guarantee: 'exactly-once' } });
    await app.deadLetters();
    await open(app, '#/sources/in/letters');
    await press('<u>id</u>');
    const body = page.getByLabel(/^Body/);
    expect(await body.inputValue()).toBe(html);
    await page.getByText('Properties and headers').click();
    await see('</textarea><script>');
    expect([await page.locator('img, u').count(), await page.title()]).toEqual([
      0,
      'Dead letters · in · Streams',
    ]);
    await body.fill(JSON.stringify({ n: 7, html }));
    await shoot('letter');
    await press('Replay with this body');
    await see('Replayed 1 letter.');
    await see('This source has no dead letters.');
    await shoot('no-letters');
    expect(await t.client.values(t.out, 1)).toEqual([{ n: 7, html }]);
  },
);

test('pauses and resumes a source with the keyboard alone', async () => {
  const app = await startDashboard(t, echo);
  await open(app);
  async function activate(name) {
    await see(name);
    await until(
      async () => (
        await page.keyboard.press('Tab'),
        (await page.locator(':focus:is(a, button)').allInnerTexts())[0]?.startsWith(name)
      ),
    );
    await page.keyboard.press('Enter');
  }
  await activate('Stage.handle');
  await activate('Pause');
  await see('paused');
  await t.feed(numbered(2));
  await page
    .getByText('Backlog', { exact: true })
    .locator('..')
    .getByText('2', { exact: true })
    .waitFor();
  expect(await t.client.depth(t.out)).toBe(0);
  await page.keyboard.press('Enter');
  expect(await t.numbers(2)).toEqual([0, 1]);
});

test('groups a long queue of letters, and replays and discards in bulk with progress', async () => {
  const letter = (n) => ({
    ...{
      id: `1.${n}`,
      kind: 'message',
      attempts: 3,
      deaths: 1,
      failedAt: new Date().toISOString(),
      queue: t.in,
      exchange: '',
      routingKey: t.in,
    },
    ...(n % 100
      ? { reason: 'timeout', error: `Order ${n} took too long` }
      : { reason: 'invalid', error: `"sku-${n}" is not a product` }),
    ...{ body: Buffer.from(`{"n":${n}}`), properties: { correlationId: `order-${n}` } },
  });
  const app = await startDashboard(t, echo);
  await t.client.publish(
    t.dead,
    range(LETTERS)
      .map((n) => writeLetter(letter(n), ''))
      .map(({ body, properties }) => [body, properties]),
  );
  await open(app, '#/sources/in/letters', { colorScheme: 'dark' });
  page.setDefaultTimeout(120_000);
  await see(/^Reading [\d,]+ of [\d,]+/);
  await page.getByLabel('Select order-1', { exact: true }).check();
  await shoot('letters');
  await press('Discard 1 selected');
  await shoot('confirm');
  await press('Discard', page.getByRole('dialog'));
  await see('Discarded 1 letter.');

  await page.locator('fieldset:enabled').getByText('… is not a product').click();
  await press(`Replay all ${(LETTERS / 100).toLocaleString('en')}`);
  await press('Replay', page.getByRole('dialog'));
  await see(/^Working through [\d,]+ of [\d,]+/);
  await shoot('progress');
  await see(/^Replayed [\d,]+ letters/);
  expect(await t.numbers(LETTERS / 100)).toHaveLength(LETTERS / 100);
  await see((LETTERS - LETTERS / 100 - 1).toLocaleString('en'));
});

test('shows 100 sources on a narrow screen, with trouble first, and says when the app is away', async () => {
  const others = range(99).map((n) => `source-${n}`);
  await t.feed(numbered(2));
  const app = await startDashboard(
    t,
    [
      handler(({ n }) => (n ? { n } : Promise.reject(new NonRetryableError('no')))),
      ...others.map((source) => handler(() => {}, { source, sink: undefined })),
    ],
    {
      sources: Object.fromEntries(
        others.map((name) => [
          name,
          { queue: t.name(name), deadLetter: { declare: { type: 'classic' } } },
        ]),
      ),
      sink: { exchange: t.name('events'), declare: { type: 'topic' } },
      dashboard: { openToAnyone: true, readOnly: true },
    },
  );
  await open(app, '', { viewport: { width: 375, height: 700 } });
  await see(/no binding matches/, page.getByRole('alert'));
  expect([
    await page.getByRole('row').count(),
    await page.getByRole('rowheader').first().innerText(),
  ]).toEqual([101, 'in']);
  expect(await page.evaluate('document.documentElement.scrollWidth')).toBe(375);
  await shoot('narrow');
  await page.getByRole('searchbox').fill('no such thing');
  await see('No source matches the filter.');

  await page.getByRole('alert').getByRole('link').first().click();
  await see('Messages a second');
  expect([
    await page.getByRole('button', { name: 'Pause' }).count(),
    await page.evaluate('document.documentElement.scrollWidth'),
  ]).toEqual([0, 375]);
  await app.close();
  await see('The app cannot be reached. These figures are the last that came.');
  await shoot('away');
});
