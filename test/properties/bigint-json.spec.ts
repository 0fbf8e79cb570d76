import fc from 'fast-check';
import { parseJson, stringifyJson } from '../../libs/rmq-stream/src/codecs/json.js';
import { toJson } from '../../libs/rmq-stream/src/core/text.js';
import { patternText } from '../../libs/rmq-stream/src/options/handler-schema.js';

const UNSAFE_INTEGER = 9007199254740993n;

describe.each([
  ['absent', undefined],
  ['Number', Number],
  ['String', String],
])('with BigInt.prototype.toJSON = %s', (_, convert) => {
  beforeAll(() => {
    if (convert) {
      BigInt.prototype['toJSON'] = function () {
        return convert(this);
      };
    }
  });
  afterAll(() => {
    delete BigInt.prototype['toJSON'];
  });

  test('stringifyJson writes every bigint as an exact JSON number', () => {
    const property = fc.property(fc.bigInt(), (integer) => {
      expect(stringifyJson(integer)).toBe(`${integer}`);
      expect(stringifyJson({ a: [1, { b: integer }], c: `${integer}` })).toBe(
        `{"a":[1,{"b":${integer}}],"c":"${integer}"}`,
      );
    });
    fc.assert(property, { seed: Number(process.env.PROPERTY_SEED ?? 1) });
  });

  test("stringifyJson writes a bigint in the result of an object's toJSON exactly", () => {
    expect(stringifyJson([{ toJSON: () => ({ id: UNSAFE_INTEGER }) }])).toBe(
      '[{"id":9007199254740993}]',
    );
    expect(stringifyJson([{ toJSON: () => UNSAFE_INTEGER }, new Date(0)])).toBe(
      '[9007199254740993,"1970-01-01T00:00:00.000Z"]',
    );
  });

  test('toJson writes a bigint as a string, also in a Map or a Set', () => {
    const value = [UNSAFE_INTEGER, new Map([[1n, 2n]]), new Set([3n])];
    expect(toJson(value)).toBe('["9007199254740993",[["1","2"]],["3"]]');
  });

  test('patternText keeps the digits of a decoded pattern', () => {
    expect(patternText(parseJson('{"tenant":9007199254740993,"cmd":"a"}'))).toBe(
      '{"cmd":"a","tenant":9007199254740993}',
    );
  });
});
