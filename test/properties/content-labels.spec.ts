import { gzipSync } from 'node:zlib';
import fc from 'fast-check';
import { decodeText, inflate } from '../../libs/rmq-stream/src/codecs/content.js';

const TEXT = '{"name":"Zoë €"}';
const WINDOWS_1252 = Buffer.from('{"name":"Zo\xeb \x80"}', 'latin1');
const decode = (body, properties) => decodeText(inflate(body, properties), properties);

test('decodeText reads valid UTF-8 under a label that names no charset and no compression', () => {
  const labels = fc.oneof(
    fc.constantFrom('none', 'null', 'json', 'application/json', 'utf8mb4', "'utf-8'", 'binary'),
    fc.stringMatching(/^label-[\w.-]{0,20}$/),
  );
  const property = fc.property(labels, fc.string({ unit: 'grapheme' }), (label, text) => {
    const body = Buffer.from(`>${text}`);
    expect(decode(body, { contentEncoding: label })).toBe(`>${text}`);
    expect(decode(body, { contentType: `text/plain; charset=${label}` })).toBe(`>${text}`);
    expect(decode(gzipSync(body), { contentEncoding: `gzip:${label}` })).toBe(`>${text}`);
  });
  fc.assert(property, { seed: Number(process.env.PROPERTY_SEED ?? 1) });
});

test.each([
  { contentEncoding: 'none, cp1252' },
  { contentType: 'text/plain; charset=none', contentEncoding: 'cp1252' },
])('decodeText uses a charset that follows an unknown label: %j', (properties) => {
  expect(decode(WINDOWS_1252, properties)).toBe(TEXT);
});

test('decodeText names the unknown label if the body is not valid UTF-8', () => {
  expect(() => decode(WINDOWS_1252, { contentEncoding: 'none' })).toThrow(
    /cannot be read as "utf-8".*"none" is no known charset or compression/,
  );
});

test.each([
  ['UTF-32LE', Buffer.from('a\0\0\0')],
  ['utf_7', Buffer.from('Zo+AOs-')],
])(
  'decodeText refuses the unsupported charset %s although the bytes are valid UTF-8',
  (label, body) => {
    expect(() => decode(body, { contentEncoding: label })).toThrow(/charset .* is not supported/);
  },
);
