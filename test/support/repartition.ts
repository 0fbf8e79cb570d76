import { crc32 } from 'node:zlib';
import { runCli } from './cli.js';

export const key = (value) => value.key;
export const keyed = { key, state: { initial: 0 } };
export const valueOf = (n) => ({ n, key: `k${n % 8}` });
export const exact = (partitions?) => ({ guarantee: 'exactly-once', partitions });
export const countsOf = (numbers) => numbers.map((n) => [n, Math.floor(n / 8) + 1]);

export function count(value, ctx) {
  ctx.state.set(ctx.state.get() + 1);
  return { ...value, count: ctx.state.get() };
}

export function stepsFor(t) {
  const store = (...args) => runCli('store', ...args, '--url', t.url, '--directory', t.directory);
  const repartition = (...args) => store('repartition', ...args);
  const counts = async (total) =>
    (await t.client.values(t.out, total))
      .sort((a, b) => a.n - b.n)
      .map(({ n, count }) => [n, count]);

  async function send(numbers, partitions, queue = t.in) {
    for (const value of numbers.map(valueOf)) {
      const to = partitions ? `${queue}.${crc32(value.key) % partitions}` : queue;
      t.made.add(to);
      if (!(await t.client.inspect(to))) {
        await t.client.declare(to);
      }
      await t.client.publish(to, [[value, { correlationId: `id-${value.n}` }]]);
    }
  }

  async function run(stages, options, work = async (app) => app) {
    const app = await t.start(stages, options);
    await work(app);
    await app.drain();
    await app.close();
  }

  return { store, repartition, counts, send, run };
}
