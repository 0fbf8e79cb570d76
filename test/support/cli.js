import { join } from 'node:path';
import { Child } from './process.js';
import { ROOT } from './programs.js';

export const CLI = join(ROOT, 'dist/esm/cli/main.js');

export async function finished(child) {
  await new Promise((resolve) => child.process.on('close', resolve));
  return { code: await child.exited, output: child.output };
}

/** Runs the CLI in the working directory `cwd`, with `env` and PATH as its environment. */
export const runCliWith = ({ cwd = undefined, env = {} }, ...args) =>
  finished(new Child(CLI, args, { cwd, env: { PATH: process.env.PATH, ...env } }));

export const runCli = (...args) => runCliWith({}, ...args);

/** Runs the command that ends an error's text, as an operator would paste it into a shell. */
export function runAdvice(text) {
  const [, command] = /.*rmq-stream (store .*)$/.exec(text);
  return finished(
    new Child('sh', ['-c', `"$0" ${command}`, CLI], { env: { PATH: process.env.PATH } }),
  );
}
