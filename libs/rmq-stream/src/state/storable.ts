import * as v8 from 'node:v8';
import { RmqStreamError } from '../core/errors.js';
import { LIMITS } from '../core/limits.js';
import { deserialize, serialize } from '../core/serial.js';
import { clip } from '../core/text.js';

/** V8's format starts with this byte, and no stored MessagePack value does. */
const V8_TAG = 0xff;

/** What is wrong, and the way to it from the value that was checked. */
interface Flaw {
  readonly what: string;
  path: string;
}

/** What a look through some values has found that MessagePack would change. */
class Survey {
  needsV8 = false;
  /** Objects without a prototype, which V8 gives one. */
  readonly bare: object[] = [];

  flawOf(value: unknown, depth: number): Flaw | undefined {
    if (typeof value === 'string') {
      // Without its native addon, msgpackr takes this for a byte order mark.
      this.needsV8 ||= value.charCodeAt(0) === 0xfeff;
      return value.isWellFormed() ? undefined : flaw('half of a surrogate pair');
    }
    if (typeof value === 'function' || typeof value === 'symbol') return flaw(`a ${typeof value}`);
    this.needsV8 ||= Object.is(value, -0);
    if (typeof value !== 'object' || value === null) return undefined;
    if (depth >= LIMITS.nesting)
      return flaw(`circular, or nested more than ${LIMITS.nesting} deep`);
    return this.flawOfObject(value, depth);
  }

  private flawOfObject(value: object, depth: number): Flaw | undefined {
    const prototype = Object.getPrototypeOf(value) as object | null;
    if (prototype === null) this.needsV8 = this.bare.push(value) > 0;
    // By name, since `instanceof` fails for objects from another realm, such as a test runner's.
    const type = prototype === null ? 'Object' : prototype.constructor?.name;
    switch (type) {
      case 'Object':
        if (Object.hasOwn(value, '__proto__')) return flaw('an object with the key "__proto__"');
        if (Object.getOwnPropertySymbols(value).length > 0)
          return flaw('an object with a symbol as a key');
        return (
          this.flawIn(Object.entries(value), depth) ??
          this.flawIn(Object.keys(value).entries(), depth)
        );
      case 'Array': {
        const array = value as unknown[];
        if (Object.values(array).length === array.length)
          return this.flawIn(array.entries(), depth);
        // It has holes, or named properties.
        this.needsV8 = true;
        return this.flawIn(Object.entries(array), depth);
      }
      case 'Set':
        return this.flawIn((value as Set<unknown>).entries(), depth);
      case 'Map': {
        const map = value as Map<unknown, unknown>;
        return this.flawIn(map, depth) ?? this.flawIn([...map.keys()].entries(), depth);
      }
      case 'Date':
      case 'Buffer':
      case 'Uint8Array':
        return undefined;
      default:
        return flaw(`an instance of ${type}`);
    }
  }

  private flawIn(items: Iterable<readonly [unknown, unknown]>, depth: number): Flaw | undefined {
    for (const [key, item] of items) {
      const found = this.flawOf(item, depth + 1);
      const step = typeof key === 'string' || typeof key === 'number' ? key : '?';
      if (found) return { what: found.what, path: `.${step}${found.path}` };
    }
    return undefined;
  }
}

function flaw(what: string): Flaw {
  return { what, path: '' };
}

/** Throws unless the value can come back from the store as it went in. Tells whether that takes `encodeExactly`. */
export function assertStorable(value: unknown, name: string): boolean {
  const survey = new Survey();
  const found = survey.flawOf(value, 0);
  if (!found) return survey.needsV8;
  throw new RmqStreamError(
    'UNSTORABLE',
    `${name}${clip(found.path, 200)} is ${found.what}, which cannot be stored. Use plain objects, ` +
      'arrays, primitives, Date, Map, Set and Buffer.',
  );
}

/** MessagePack where that keeps the value, and otherwise V8's slower format. */
export function encodeExactly(value: unknown): Buffer {
  const survey = new Survey();
  // The library's own wrapping does not count towards the nesting.
  survey.flawOf(value, -4);
  return survey.needsV8 ? v8.serialize([value, survey.bare]) : serialize(value);
}

export function isExactlyEncoded(bytes: Buffer | undefined): boolean {
  return bytes?.[0] === V8_TAG;
}

export function decodeStored<T>(bytes: Buffer): T {
  if (!isExactlyEncoded(bytes)) return deserialize<T>(bytes);
  // From a copy, since V8's Buffers are views on what it reads.
  const [value, bare] = v8.deserialize(Buffer.from(bytes)) as [T, object[]];
  for (const object of bare) Object.setPrototypeOf(object, null);
  return value;
}

/** A fresh initial value: from its factory, or as a copy so that no two keys share it. */
export function initialFactory(initial: unknown, name: string): () => unknown {
  if (typeof initial === 'function') return initial as () => unknown;
  assertStorable(initial, name);
  if (typeof initial !== 'object') return () => initial;
  const bytes = encodeExactly(initial);
  return () => decodeStored(bytes);
}
