import { Packr } from 'msgpackr';

const packr = new Packr({
  moreTypes: true,
  useBigIntExtension: true,
  useToJSON: false,
  // A decoded Buffer may be changed in place, which must not reach the bytes it came from.
  copyBuffers: true,
});

/** MessagePack that keeps Date, Map, Set, bigint, Buffer and undefined. */
export function serialize(value: unknown): Buffer {
  return packr.pack(value);
}

export function deserialize<T>(bytes: Buffer): T {
  return packr.unpack(bytes) as T;
}
