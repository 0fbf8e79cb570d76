import { spawnSync } from 'node:child_process';
import {
  copyFileSync,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  rmSync,
  writeFileSync,
} from 'node:fs';
import { dirname, join } from 'node:path';
import { z } from 'zod';
import { handlerSchema } from '../../libs/rmq-stream/src/options/handler-schema.js';
import { moduleSchema } from '../../libs/rmq-stream/src/options/module-schema.js';
import { ROOT } from '../support/programs.js';

const pages = [
  'README.md',
  'CONTRIBUTING.md',
  'CHANGELOG.md',
  ...readdirSync(join(ROOT, 'docs'))
    .filter((it) => it.endsWith('.md'))
    .map((it) => `docs/${it}`),
];
const read = (page) => readFileSync(join(ROOT, page), 'utf8');

test('the examples compile against the built package, and wrong types do not', () => {
  const folder = join(ROOT, 'build/docs');
  rmSync(folder, { recursive: true, force: true });
  mkdirSync(folder, { recursive: true });
  const examples = pages.flatMap((page) =>
    [...read(page).matchAll(/^```ts\n(.*?)^```/gms)].map(([, code], index) => [
      `${page.replace(/\W/g, '-')}-${index}.ts`,
      code,
    ]),
  );
  for (const [name, code] of examples) writeFileSync(join(folder, name), code);
  copyFileSync(join(ROOT, 'test/docs/wrong-types.ts'), join(folder, 'wrong-types.ts'));
  const config = {
    extends: '../../tsconfig.json',
    compilerOptions: { paths: {}, noEmit: true, rootDir: '.' },
    include: ['.'],
  };
  writeFileSync(join(folder, 'tsconfig.json'), JSON.stringify(config));
  const { stdout, status } = spawnSync(
    process.execPath,
    [join(ROOT, 'node_modules/typescript/bin/tsc'), '-p', folder],
    { encoding: 'utf8' },
  );
  expect([stdout, status]).toEqual(['', 0]);
  expect(examples.length).toBeGreaterThan(5);
});

test('the reference names every option', () => {
  const names = new Set();
  const collect = (_, value) => (
    Object.keys(value?.type === 'object' ? (value.properties ?? {}) : {}).forEach((name) =>
      names.add(name),
    ),
    value
  );
  for (const schema of [moduleSchema, handlerSchema])
    JSON.stringify(z.toJSONSchema(schema, { io: 'input', unrepresentable: 'any' }), collect);
  const documented = new Set(
    read('docs/options.md')
      .match(/`[^`]+`/g)
      .join()
      .split(/\W+/),
  );
  expect([...names].filter((name) => !documented.has(name))).toEqual([]);
  expect(names.size).toBeGreaterThan(60);
});

test('links lead to pages and headings that exist, and that the package has', () => {
  const { files } = JSON.parse(read('package.json'));
  const isPacked = (path) => [...files, 'README.md', 'LICENSE'].includes(path.split('/')[0]);
  const anchorsOf = (page) =>
    [...read(page).matchAll(/^#+ (.*)/gm)].map(([, text]) =>
      text
        .toLowerCase()
        .replace(/[^\w -]/g, '')
        .replaceAll(' ', '-'),
    );
  const broken = pages.flatMap((page) =>
    [...read(page).matchAll(/\]\(([^)#:]*)(?:#([^)]+))?\)/g)]
      .filter(([, path, anchor]) => {
        const target = path ? join(dirname(page), path) : page;
        return (
          !existsSync(join(ROOT, target)) ||
          !isPacked(target) ||
          (anchor && !anchorsOf(target).includes(anchor))
        );
      })
      .map(([link]) => `${page} ${link}`),
  );
  expect(broken).toEqual([]);
});
