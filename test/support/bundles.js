import { readFileSync, rmSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { ROOT } from './programs.js';

/** What Nest loads only when an app uses it. */
export const OPTIONAL_TO_NEST = [
  '@nestjs/websockets',
  '@nestjs/platform-express',
  '@grpc/grpc-js',
  '@grpc/proto-loader',
  'kafkajs',
  'mqtt',
  'nats',
  '@nats-io/transport-node',
  'ioredis',
  'class-validator',
  'class-transformer',
];

export const WORKER_BUNDLE = join(ROOT, 'build/faults/worker.cjs');

/** The fault suite starts its app hundreds of times, and one file loads much faster than a thousand. */
export async function bundleWorker() {
  const { build } = await import('esbuild');
  const { peerDependenciesMeta } = JSON.parse(readFileSync(join(ROOT, 'package.json')));
  // V8 accepts a code cache for any source of the same length.
  rmSync(dirname(WORKER_BUNDLE), { recursive: true, force: true });
  await build({
    entryPoints: [join(ROOT, 'test/faults/worker.js')],
    outfile: WORKER_BUNDLE,
    bundle: true,
    platform: 'node',
    // Node 20 has a code cache only for scripts, and a cached script cannot use `import()`.
    format: 'cjs',
    supported: { 'dynamic-import': false },
    define: { 'import.meta.url': JSON.stringify(pathToFileURL(WORKER_BUNDLE)) },
    external: [
      ...OPTIONAL_TO_NEST,
      ...Object.keys(peerDependenciesMeta),
      'classic-level',
      'msgpackr',
    ],
    banner: { js: "'use strict';" },
    // Without this, the library's name would lead to its source and not to its build.
    tsconfigRaw: {},
    logLevel: 'error',
  });
}
