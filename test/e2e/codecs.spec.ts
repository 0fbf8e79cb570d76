import { brotliCompressSync, deflateSync, gzipSync } from 'node:zlib';
import { handler, useBroker } from '../support/app.js';

const t = useBroker();
const echo = handler((value) => value);
const JSON_TEXT = '{"name":"Zoë €"}';
const latin = Buffer.from('{"name":"Zo\xeb \x80"}', 'latin1');

test('JSON as real producers send it gives the same result as clean JSON', async () => {
  const utf16 = Buffer.from(`\ufeff${JSON_TEXT}`, 'utf16le');
  const messages = [
    [Buffer.from(JSON_TEXT)],
    [Buffer.from(`\ufeff${JSON_TEXT}`), { contentType: 'text/plain' }],
    [Buffer.from('{\r\n "name": "Zoë €"\r\n}\r\n')],
    [latin, { contentType: 'application/json; Charset="Windows-1252"' }],
    [latin, { contentEncoding: 'windows-1252' }],
    [utf16, { contentType: 'application/json;charset=utf-16' }],
    [Buffer.from(utf16).swap16(), { contentType: 'application/json;charset=UTF-16' }],
    [Buffer.from(JSON_TEXT), { contentEncoding: 'UTF-8' }],
    ...['7bit', '8bit', 'none', 'ASCII-8BIT', 'utf_8', 'utf-8-sig', 'UTF8'].map(
      (contentEncoding) => [Buffer.from(JSON_TEXT), { contentEncoding }],
    ),
    ...['cp1252', 'Cp1252', 'windows_1252'].map((contentEncoding) => [latin, { contentEncoding }]),
    [Buffer.from(JSON_TEXT, 'utf16le'), { contentEncoding: 'utf_16_le' }],
    [gzipSync(JSON_TEXT), { contentEncoding: 'gzip' }],
    [gzipSync(JSON_TEXT), { contentEncoding: 'gzip:UTF-8' }],
    [deflateSync(JSON_TEXT), { contentEncoding: 'deflate' }],
    [brotliCompressSync(JSON_TEXT), { contentEncoding: 'br' }],
  ];
  await t.feed(messages);
  await t.start(echo);
  const out = await t.client.take(t.out, messages.length);
  expect(out.map(({ content }) => String(content))).toEqual(messages.map(() => JSON_TEXT));
});

test('integers past 2^53 arrive as bigint and leave digit for digit', async () => {
  const text =
    '{"big":9007199254740993,"low":-123456789012345678901234567890,"safe":9007199254740991,"text":"x 9007199254740993"}';
  let seen;
  await t.feed([[Buffer.from(text)]]);
  await t.start(handler((value) => (seen = value)));
  expect(String((await t.client.take(t.out, 1))[0].content)).toBe(text);
  expect([typeof seen.big, typeof seen.safe, typeof seen.text]).toEqual([
    'bigint',
    'number',
    'string',
  ]);
});

test('what does not decode is a dead letter with its bytes, and the next message flows', async () => {
  const bad = [
    [Buffer.from('{"a":'), {}, /cannot be read as JSON/],
    [Buffer.alloc(0), {}, /cannot be read as JSON/],
    [latin, {}, /cannot be read as "utf-8" text/],
    [latin, { contentType: 'text/plain; charset=klingon' }, /"klingon"/],
    [Buffer.from('{}'), { contentEncoding: 'gzip' }, /declared as gzip/],
    [Buffer.from('42', 'utf16le'), { contentEncoding: 'utf-16' }, /no byte order mark/],
    [Buffer.from('PK'), { contentEncoding: 'zip:UTF-8' }, /compressed with "zip"/],
    [Buffer.from('{}'), { contentEncoding: 'zstd' }, /zstd/],
    [
      Buffer.from('BZ'),
      { headers: { compression: 'application/x-bz2' } },
      /compressed with "application.x-bz2"/,
    ],
    [Buffer.from('e30='), { contentEncoding: 'base64' }, /cannot be read as JSON/],
    [
      gzipSync(Buffer.alloc(65 * 1024 * 1024, ' ')),
      { contentEncoding: 'gzip' },
      /past the limit of 64 MiB/,
    ],
  ];
  await t.feed([...bad, [{ n: 1 }]]);
  await t.start(echo);
  expect(await t.numbers(1)).toEqual([1]);
  const letters = await t.letters(bad.length);
  bad.forEach(([bytes, , error], index) => {
    expect(letters[index].content.equals(bytes)).toBe(true);
    expect(letters[index].dead).toMatchObject({
      reason: 'undecodable',
      error: expect.stringMatching(error),
    });
  });
});

test('text drops a byte order mark and keeps the rest, and bytes keeps everything', async () => {
  const [raw, rawOut] = [t.name('raw'), t.name('raw-out')];
  await t.feed([[Buffer.from('\ufeffone\r\ntwo')], [Buffer.alloc(0)]]);
  await t.start([echo, handler((bytes) => bytes, { source: 'raw', sink: 'raw' })], {
    source: { codec: 'text' },
    sink: { codec: 'text' },
    sources: { raw: { queue: raw, codec: 'bytes' } },
    sinks: { raw: { queue: rawOut, codec: 'bytes' } },
  });
  await t.client.publish(raw, [[latin]]);
  expect((await t.client.take(t.out, 2)).map(({ content }) => String(content))).toEqual([
    'one\r\ntwo',
    '',
  ]);
  expect((await t.client.take(rawOut, 1))[0].content.equals(latin)).toBe(true);
});

test('a custom codec sees the properties and the envelope', async () => {
  const codec = {
    contentType: 'text/csv',
    decode: (body, { properties, envelope }) => [
      ...String(body).split(','),
      properties.type,
      envelope.routingKey,
    ],
    encode: (cells, { contentType }) => new TextEncoder().encode([...cells, contentType].join(';')),
  };
  await t.feed([[Buffer.from('a,b'), { type: 'row' }]]);
  await t.start(echo, { source: { codec }, sink: { codec } });
  expect(String((await t.client.take(t.out, 1))[0].content)).toBe(`a;b;row;${t.in};text/csv`);
});
