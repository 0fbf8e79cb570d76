// Installs the package outside the clone, from a tarball and from git, and runs the README's app with it.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { cpSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Client } from '../support/client.js';
import { Child } from '../support/process.js';
import { ROOT } from '../support/programs.js';
import { startRabbitMq } from '../support/rabbitmq.js';

const run = (cwd, command, ...args) =>
  execFileSync(command, args, { cwd, encoding: 'utf8', stdio: ['ignore', 'pipe', 'inherit'] });
const show = (cwd, command, ...args) => execFileSync(command, args, { cwd, stdio: 'inherit' });
const folder = mkdtempSync(join(tmpdir(), 'rmq-stream-package-'));
const [, readmeApp] = /^```ts\n(.*?)^```/ms.exec(readFileSync(join(ROOT, 'README.md'), 'utf8'));

const APPS = {
  11: {
    type: 'commonjs',
    typescript: '5',
    jest: { transform: { '\\.ts$': 'ts-jest' } },
    flags: [],
  },
  12: {
    type: 'module',
    typescript: '6.0',
    jest: {
      transform: { '\\.ts$': ['ts-jest', { useESM: true }] },
      extensionsToTreatAsEsm: ['.ts'],
    },
    flags: ['--experimental-vm-modules', '--no-warnings'],
  },
};

function createApp(nest) {
  const { type, typescript, jest } = APPS[nest];
  const cwd = join(folder, `nest-${nest}`);
  cpSync(join(import.meta.dirname, 'app'), cwd, { recursive: true });
  writeFileSync(join(cwd, 'app.module.ts'), readmeApp);
  const nestPackages = ['common', 'core', 'microservices', 'testing'].map((name) => [
    `@nestjs/${name}`,
    nest,
  ]);
  const tools = {
    'reflect-metadata': '0.2',
    rxjs: '7',
    typescript,
    jest: '30',
    'ts-jest': '29',
    '@types/jest': '30',
    '@types/node': '20',
  };
  const manifest = {
    type,
    dependencies: { ...Object.fromEntries(nestPackages), ...tools },
    jest: { ...jest, testRegex: 'spec\\.ts$', moduleNameMapper: { '^(\\./.*)\\.js$': '$1' } },
  };
  writeFileSync(join(cwd, 'package.json'), JSON.stringify(manifest));
  return cwd;
}

async function runMainJob(cwd, broker, id) {
  const client = new Client(broker.url);
  const order = [{ id, cents: 5 }, { correlationId: id }];
  await client.declare('shop.orders');
  await client.publish('shop.orders', [order, order]);
  const app = new Child(process.execPath, [join(cwd, 'out/main.js')], {
    cwd: folder,
    env: { RABBITMQ_URL: broker.url },
  });
  assert.equal(await app.exited, 0, app.output);
  assert.deepEqual(await client.values('invoices', 1), [{ orderId: id, cents: 5 }]);
  await client.close();
}

const broker = await startRabbitMq();
try {
  const [{ filename, files }] = JSON.parse(
    run(ROOT, 'npm', 'pack', '--json', '--ignore-scripts', '--pack-destination', folder).replace(
      /^[^[]*/,
      '',
    ),
  );
  const tarball = join(folder, filename);
  assert.deepEqual(
    files
      .map(({ path }) => path)
      .filter((path) => !/^(dist\/|docs\/|package\.json$|README|LICENSE|CHANGELOG)/.test(path)),
    [],
  );
  show(ROOT, 'npx', 'publint', '--strict', tarball);
  show(ROOT, 'npx', 'attw', '--no-definitely-typed', tarball);

  const sources = process.argv.includes('--tarball-only')
    ? [tarball]
    : [`git+file://${ROOT}`, tarball];
  for (const nest of Object.keys(APPS)) {
    const cwd = createApp(nest);
    for (const source of sources) {
      rmSync(join(cwd, 'node_modules/nestjs-rmq-stream'), { recursive: true, force: true });
      run(cwd, 'npm', 'install', '--loglevel=error', `nestjs-rmq-stream@${source}`);
      show(cwd, 'npx', 'tsc');
      await runMainJob(cwd, broker, `${nest} ${source}`);
      assert.match(run(cwd, 'npx', 'rmq-stream', '--help'), /dead-letters/);
      console.log(
        `Nest ${nest}, ${APPS[nest].type}, from ${source === tarball ? 'the tarball' : 'git'}: the main job ran`,
      );
    }
    show(cwd, process.execPath, ...APPS[nest].flags, 'node_modules/jest/bin/jest.js');
  }
} finally {
  await broker.stop();
  rmSync(folder, { recursive: true, force: true });
}
