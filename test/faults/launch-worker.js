// Runs the bundle of worker.js, whose path is the second argument, with V8's code cache.
// The first worker that starts writes the cache, which then includes the functions that a start calls.
import { existsSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { Script } from 'node:vm';

const bundlePath = process.argv[3];
const cachePath = `${bundlePath}.cache`;
const cachedData = existsSync(cachePath) ? readFileSync(cachePath) : undefined;
const source = `(module, exports, require) => {${readFileSync(bundlePath, 'utf8')}\n}`;
const script = new Script(source, { filename: bundlePath, cachedData });

const bundle = { exports: {} };
script.runInThisContext()(bundle, bundle.exports, createRequire(bundlePath));
await bundle.exports.startWorker();

if (!cachedData) {
  // The worker can be killed at any moment, and other workers must not read half a file.
  const temporaryPath = `${cachePath}.${process.pid}`;
  writeFileSync(temporaryPath, script.createCachedData());
  renameSync(temporaryPath, cachePath);
}
