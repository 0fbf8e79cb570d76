// Installs and builds what is out of date. It needs nothing installed but Node.
import { spawnSync } from 'node:child_process';
import { existsSync, readdirSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { ROOT } from './programs.js';

const INSTALL_OUTPUT = 'node_modules/.package-lock.json';
const LIBRARY_OUTPUT = 'dist/cjs/dashboard/page.js';
const BUILD_SETTINGS = ['package.json', 'tsconfig.json', 'nest-cli.json', INSTALL_OUTPUT];

/** Runs a command in the foreground, and exits with its status if it fails. */
export function runCommand(command, args, { cwd = ROOT, env } = {}) {
  const { status } = spawnSync(command, args, {
    cwd,
    stdio: 'inherit',
    env: { ...process.env, ...env },
  });
  if (status !== 0) {
    process.exit(status ?? 1);
  }
}

/** Returns the latest modification time of `path` and of all that it contains. */
function getModifiedAt(path) {
  const stats = statSync(path);
  const names = stats.isDirectory() ? readdirSync(path) : [];
  return Math.max(stats.mtimeMs, ...names.map((name) => getModifiedAt(join(path, name))));
}

/** Runs npm with `args`, unless `output`, the last file that it writes, is newer than all `inputs`. */
function runNpmIfOutdated({ cwd = ROOT, output, inputs, args }) {
  const outputPath = join(cwd, output);
  const builtAt = existsSync(outputPath) ? getModifiedAt(outputPath) : 0;
  if (inputs.some((input) => getModifiedAt(join(cwd, input)) > builtAt)) {
    runCommand('npm', args, { cwd });
  }
}

/** Installs the dependencies of the package in `cwd`. */
export function installDependencies(cwd = ROOT) {
  runNpmIfOutdated({
    cwd,
    output: INSTALL_OUTPUT,
    inputs: ['package-lock.json'],
    args: ['ci', '--ignore-scripts', '--loglevel=error'],
  });
}

/** Builds the library into `dist/`. */
export function buildLibrary() {
  runNpmIfOutdated({
    output: LIBRARY_OUTPUT,
    inputs: ['libs', ...BUILD_SETTINGS],
    args: ['run', '--silent', 'build'],
  });
}

/** Builds the library, and the sample apps into `build/`. */
export function buildSampleApps() {
  buildLibrary();
  runNpmIfOutdated({
    output: 'build/fulfilment/main.js',
    inputs: ['apps', LIBRARY_OUTPUT],
    args: ['run', '--silent', 'build:apps'],
  });
}
