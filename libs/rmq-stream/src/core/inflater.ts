import zlib from 'node:zlib';

export type Inflater = (bytes: Buffer, options: { maxOutputLength: number }) => Buffer;

/** Zstandard came with Node 22.15. */
export const unzstd = Reflect.get(zlib, 'zstdDecompressSync') as Inflater | undefined;
