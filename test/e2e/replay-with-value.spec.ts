import { gzipSync } from 'node:zlib';
import { NonRetryableError } from 'nestjs-rmq-stream';
import { writeLetter } from '../../libs/rmq-stream/src/dead-letters/letter.js';
import { handler, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const ID = { correlationId: 'a' };

/** Starts an app whose handler accepts only the value `'valid'`, and waits until all `messages` are dead letters. */
async function startWithDeadLetters(codec, messages, handlerOptions = {}) {
  const handle = (value, { properties: { contentType, contentEncoding } }) => {
    if (value !== 'valid') {
      throw new NonRetryableError('invalid value');
    }
    return { contentType, contentEncoding };
  };
  await t.feed(messages);
  const app = await t.start(handler(handle, handlerOptions), { source: { codec } });
  await until(async () => (await app.source().listDeadLetters()).length === messages.length);
  return app.source();
}

async function expectRefusal(source, options, message) {
  const listBodies = async () => (await source.listDeadLetters()).map(({ body }) => body);
  const before = await listBodies();
  await expect(source.replayDeadLetters({ id: 'a', ...options })).rejects.toMatchObject({
    code: 'INVALID_USE',
    message: expect.stringMatching(message),
  });
  expect(await listBodies()).toEqual(before);
}

describe('replayDeadLetters() with a new value', () => {
  test("keeps the pattern of a compressed UTF-16 message with codec 'nest'", async () => {
    const body = gzipSync(Buffer.from('{"pattern":{"cmd":"pay"},"data":1}', 'utf16le'));
    const labels = { contentType: 'text/plain; charset = utf-16le', contentEncoding: 'gzip' };
    const source = await startWithDeadLetters('nest', [[body, { ...ID, ...labels }]], {
      match: { cmd: 'pay' },
    });
    expect(await source.replayDeadLetters({ id: 'a', value: 'valid' })).toEqual({
      replayed: 1,
      failed: [],
    });
    expect(await t.client.values(t.out, 1)).toEqual([{ contentType: 'application/json' }]);
  });

  test('sets the content type that a custom codec writes', async () => {
    const contentType = 'text/plain; charset=utf-16le';
    const codec = {
      contentType,
      encode: (text) => Buffer.from(text, 'utf16le'),
      decode: (body, { properties }) =>
        body.toString(properties.contentType === contentType ? 'utf16le' : 'utf8'),
    };
    const source = await startWithDeadLetters(codec, [[Buffer.from('x'), ID]]);
    await source.replayDeadLetters({ id: 'a', value: 'valid' });
    expect(await t.client.values(t.out, 1)).toEqual([{ contentType }]);
  });

  test.each([
    ['a decode-only codec', { decode: String }, { value: 'valid' }, /codec has no encode/],
    ['an original without a Nest pattern', 'nest', { value: 'valid' }, /no Nest pattern/],
    ['a value that the codec cannot encode', 'text', { value: 1 }, /needs a string/],
    ['a body that is not JSON', 'json', { body: Buffer.from('{') }, /cannot be read as JSON/],
    ['a value together with a body', 'json', { value: 1, body: Buffer.from('1') }, /not both/],
    [
      'a value that the codec cannot decode again',
      { encode: Buffer.from, decode: (body) => JSON.parse(body) },
      { value: 'valid' },
      /could not decode/,
    ],
  ])('refuses %s, and keeps the original', async (_, codec, options, message) => {
    const source = await startWithDeadLetters(codec, [[Buffer.from('1'), ID]]);
    await expectRefusal(source, options, message);
  });

  test('refuses an id that matches two dead letters, and accepts the own ID of one', async () => {
    const source = await startWithDeadLetters('json', [
      [Buffer.from('1'), ID],
      [Buffer.from('2'), ID],
    ]);
    await expectRefusal(source, { value: 'valid' }, /matches 2 dead letters/);
    const [first, second] = await source.listDeadLetters();
    await source.replayDeadLetters({ id: first.id, value: 'valid' });
    expect(await source.listDeadLetters()).toMatchObject([{ id: second.id }]);
  });

  test('refuses a pack, a Spring batch, a timer and a parked output', async () => {
    const source = await startWithDeadLetters('json', [
      [Buffer.from('1'), { correlationId: 'pack', headers: { 'rmq-stream-pack': 1 } }],
      [Buffer.from('1'), { correlationId: 'spring', headers: { springBatchFormat: 'other' } }],
    ]);
    const [template] = await source.listDeadLetters();
    const otherKinds = ['firing', 'output'].map((kind) => {
      const { body, properties } = writeLetter({ ...template, id: kind, kind, properties: {} }, '');
      return [body, properties];
    });
    await t.client.publish(t.dead, otherKinds);
    const body = Buffer.from('"valid"');
    await expectRefusal(source, { id: 'pack', value: 'valid' }, /several records/);
    await expectRefusal(source, { id: 'spring', body }, /several records/);
    await expectRefusal(source, { id: 'firing', body }, /timer or a window/);
    await expectRefusal(source, { id: 'output', value: 'valid' }, /is an output/);
  });
});
