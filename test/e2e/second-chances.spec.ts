// A message that never succeeded can run again, however it comes back.
import { NonRetryableError } from 'nestjs-rmq-stream';
import { gate, handler, numbered, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const exact = { source: { guarantee: 'exactly-once' }, shutdown: { timeout: 0 } };
const failing = handler(() => Promise.reject(new NonRetryableError('no')));
const echo = handler((value) => value);

/** Leaves the app stopped, and gives the letter as a plain consumer gets it. */
async function makeLetter(type = 'classic') {
  await t.feed(numbered(1), type);
  const app = await t.start(failing, { source: exact.source });
  await app.drain();
  const [letter] = await t.letters(1);
  await app.close();
  return letter;
}

const asText = (headers) =>
  Object.fromEntries(
    Object.entries(headers)
      .map(([name, value]) => [name, String(value)])
      .filter(([, value]) => !value.includes('[object')),
  );
const WAYS = {
  'moved as it is': ({ content, properties }) => [content, properties],
  'pasted with its headers as text': ({ content, properties }) => [
    content,
    { ...properties, headers: asText(properties.headers) },
  ],
  'pasted with only its ID': ({ content }) => [content, { correlationId: 'id-0' }],
  mended: () => [{ n: 0, mended: true }, { correlationId: 'id-0' }],
};

test.each(Object.keys(WAYS))('a letter that is %s runs, once', async (way) => {
  const message = WAYS[way](await makeLetter());
  await t.feed([message, message]);
  await (await t.start(echo, exact)).drain();
  expect([await t.numbers(1), await t.client.depth(t.dead)]).toEqual([[0], 0]);
});

test.each(['classic', 'quorum'])(
  'a pasted message runs even if a %s queue has to redeliver it',
  async (type) => {
    await t.feed([WAYS['pasted with only its ID'](await makeLetter(type))]);
    const reached = gate();
    const first = await t.start(
      handler(() => (reached.open(), new Promise(() => {}))),
      exact,
    );
    await reached.opened;
    await first.close();
    await t.start(echo, exact);
    expect(await t.numbers(1)).toEqual([0]);
  },
);

test('a moved letter has its routing key back', async () => {
  const exchange = t.name('events');
  const source = { ...exact.source, bindings: [{ exchange, type: 'topic', routingKey: '#' }] };
  let broken = true;
  const stage = handler(
    (value, ctx) => (broken ? value.no.such : [ctx.envelope.routingKey, ctx.properties.headers]),
    { match: 'order.*', retry: { attempts: 1 } },
  );
  await t.start(stage, { source });
  await t.client.publish('order.paid', numbered(1), exchange);
  const [letter] = await t.letters(1);
  broken = false;
  await t.feed([WAYS['moved as it is'](letter)]);
  expect(await t.client.values(t.out, 1)).toEqual([['order.paid', {}]]);
});

test('once a mended body has succeeded, the old letter gives no second result', async () => {
  const letter = await makeLetter();
  await t.feed([WAYS.mended(), WAYS['moved as it is'](letter)]);
  await (await t.start(echo, exact)).drain();
  expect(await t.client.values(t.out, 1)).toEqual([{ n: 0, mended: true }]);
  expect((await t.letters(1))[0].dead.reason).toBe('id-conflict');
});

test('the first repeat that is dropped is logged', async () => {
  await t.feed([...numbered(1), ...numbered(1), ...numbered(1)]);
  const app = await t.start(echo, exact);
  await until(async () => (await app.status()).duplicates === 2);
  expect(t.logged(/dropped a repeat .*"id-0"/)).toHaveLength(1);
});
