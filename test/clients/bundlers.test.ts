// A bundled app, run where no node_modules can be found.
import { join } from 'node:path';
import { promisify } from 'node:util';
import { build } from 'esbuild';
import webpack from 'webpack';
import { numbered, useBroker } from '../support/app.js';
import { OPTIONAL_TO_NEST as external } from '../support/bundles.js';
import { Child } from '../support/process.js';
import { ROOT } from '../support/programs.js';

const t = useBroker();
const entry = join(ROOT, 'test/clients/bundled-app.js');

const BUNDLERS = {
  esbuild: (outfile) =>
    build({
      entryPoints: [entry],
      outfile,
      bundle: true,
      platform: 'node',
      external,
      logLevel: 'error',
    }),
  async webpack(file) {
    const stats = await promisify(webpack)({
      entry,
      mode: 'none',
      target: 'node',
      output: {
        path: t.directory,
        filename: file.slice(t.directory.length + 1),
        asyncChunks: false,
      },
      externals: ({ request }, done) =>
        external.some((it) => request.startsWith(it)) ? done(null, `commonjs ${request}`) : done(),
    });
    expect(stats.toJson().errors).toEqual([]);
  },
};

test.each(Object.keys(BUNDLERS))('an app that %s has bundled runs', async (name) => {
  const file = join(t.directory, 'main.cjs');
  await BUNDLERS[name](file);
  await t.feed(numbered(1));
  const app = new Child(process.execPath, [file, t.url, t.in, t.out], { cwd: t.directory });
  expect([await app.exited, app.output]).toEqual([0, '']);
  expect(await t.numbers(1)).toEqual([0]);
});
