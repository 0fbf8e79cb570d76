// Finds the server programs that tests need, and installs them when they are missing.
import { execFileSync, spawnSync } from 'node:child_process';
import { existsSync, readdirSync, realpathSync } from 'node:fs';
import { createServer } from 'node:net';
import { delimiter, dirname, join } from 'node:path';
import { fileURLToPath } from 'node:url';

export const ROOT = fileURLToPath(new URL('../..', import.meta.url));

function onPath(program) {
  const folder = process.env.PATH.split(delimiter).find((it) => existsSync(join(it, program)));
  return folder && join(folder, program);
}

function run(command, args, env) {
  process.stderr.write(`> ${command} ${args.join(' ')}\n`);
  execFileSync(command, args, { stdio: ['ignore', 2, 2], env: { ...process.env, ...env } });
}

/** Gives the folder that holds `program`. `installed` looks for a system-wide copy. */
function provide({ program, conda = '', apt, installed }) {
  const prefix = join(ROOT, '.servers', (conda || program).replace(/[= ]/g, '-'));
  const local = () => (existsSync(join(prefix, 'bin', program)) ? join(prefix, 'bin') : undefined);
  const create = ['create', '-q', '-y', '-p', prefix, '-c', 'conda-forge', ...conda.split(' ')];
  const ways = [
    () => undefined,
    () => conda && onPath('micromamba') && run('micromamba', create),
    () => {
      if (!apt || !onPath('apt-get') || process.getuid() !== 0) return;
      run('apt-get', ['update', '-q']);
      // RUNLEVEL keeps the package from starting a system-wide server.
      run('apt-get', ['install', '-qy', ...apt.split(' ')], {
        DEBIAN_FRONTEND: 'noninteractive',
        RUNLEVEL: '1',
      });
    },
  ];
  for (const install of ways) {
    try {
      install();
    } catch (error) {
      process.stderr.write(`${error.message}\n`);
    }
    const folder = installed() ?? local();
    if (folder) return folder;
  }
  const command =
    apt && (!conda || onPath('apt-get'))
      ? `sudo apt-get install ${apt}`
      : `micromamba ${create.join(' ')}`;
  throw new Error(`${program} is not installed. Run:\n\n  ${command}\n`);
}

/** RABBITMQ_VERSION asks for that version from conda-forge, whatever is on the PATH. */
export function rabbitmqFolder() {
  const version = process.env.RABBITMQ_VERSION;
  return provide({
    program: 'rabbitmq-server',
    conda: `rabbitmq-server=${version ?? '4.2.5'}`,
    apt: version ? undefined : 'rabbitmq-server',
    installed() {
      if (version) return undefined;
      // Debian's script on the PATH switches to the system's user and folders. The real ones are here.
      if (existsSync('/usr/lib/rabbitmq/bin/rabbitmq-server')) return '/usr/lib/rabbitmq/bin';
      return onPath('rabbitmq-server') && dirname(onPath('rabbitmq-server'));
    },
  });
}

export function postgresFolder() {
  const debian = '/usr/lib/postgresql';
  return provide({
    program: 'initdb',
    conda: 'postgresql',
    apt: 'postgresql',
    installed() {
      if (onPath('initdb')) return dirname(realpathSync(onPath('initdb')));
      const folders = existsSync(debian)
        ? readdirSync(debian).map((it) => join(debian, it, 'bin'))
        : [];
      return folders.findLast((it) => existsSync(join(it, 'initdb')));
    },
  });
}

export function pgbouncerFolder() {
  return provide({
    program: 'pgbouncer',
    conda: 'pgbouncer',
    apt: 'pgbouncer',
    installed: () => onPath('pgbouncer') && dirname(onPath('pgbouncer')),
  });
}

/** CHROMIUM names a browser that is not on the PATH. conda-forge has none. */
export function chromiumProgram() {
  const names = ['chromium', 'chromium-browser', 'google-chrome'];
  const found = () => process.env.CHROMIUM ?? names.map(onPath).find(Boolean);
  provide({ program: 'chromium', apt: 'chromium', installed: found });
  return found();
}

/** A Python that has pika and kombu. */
export function pythonWithClients() {
  const has = (python) => spawnSync(python, ['-c', 'import pika, kombu']).status === 0;
  const folder = provide({
    program: 'python3',
    conda: 'python pika kombu',
    apt: 'python3-pika python3-kombu',
    installed: () =>
      [onPath('python3'), '/usr/bin/python3'].filter((it) => it && has(it)).map(dirname)[0],
  });
  return join(folder, 'python3');
}

const given = new Set();

/** A port below the range of outgoing connections, so that it stays free while its server restarts. */
export async function freePort() {
  for (;;) {
    const port = 10_000 + Math.floor(Math.random() * 20_000);
    const server = createServer();
    const free = await new Promise((resolve) => {
      server
        .once('error', () => resolve(false))
        .listen(port, '127.0.0.1', () => server.close(() => resolve(true)));
    });
    if (free && !given.has(port)) return given.add(port) && port;
  }
}
