import { chmodSync, writeFileSync } from 'node:fs';
import { buildPage } from './page/build.js';

// The root package is ESM, so the CommonJS build needs a package.json of its own.
writeFileSync('dist/cjs/package.json', '{ "type": "commonjs" }\n');
chmodSync('dist/esm/cli/main.js', 0o755);

// As a module, so that an app's bundler takes the page along.
const page = Object.entries(await buildPage()).map(([name, value]) => [
  name,
  JSON.stringify(value),
]);
writeFileSync(
  'dist/esm/dashboard/page.js',
  page.map(([name, value]) => `export const ${name} = ${value};\n`).join(''),
);
writeFileSync(
  'dist/cjs/dashboard/page.js',
  page.map(([name, value]) => `exports.${name} = ${value};\n`).join(''),
);
