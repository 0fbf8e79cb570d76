import { join } from 'node:path';
import { useBroker } from '../support/app.js';
import { Child } from '../support/process.js';
import { freePort, ROOT } from '../support/programs.js';
import { until } from '../support/wait.js';

const t = useBroker();

function run(sample, env) {
  const child = new Child(process.execPath, [join(ROOT, 'build', sample, 'main.js')], {
    cwd: t.directory,
    env: { RABBITMQ_URL: t.url, ...env },
  });
  t.defer(() => child.kill());
  return child;
}

test('relay moves typed-in text between queues that were made by hand', async () => {
  for (const queue of [t.in, t.out]) await t.client.declare(queue);
  await t.client.publish(t.in, [[Buffer.from('héllo\r\nworld'), { persistent: false }]]);
  run('relay', { SOURCE_QUEUE: t.in, SINK_QUEUE: t.out });
  expect(String((await t.client.take(t.out, 1))[0].content)).toBe('héllo\r\nworld');
});

test('orders bills once, and serves health and metrics', async () => {
  const [proxy, PORT, QUEUE_PREFIX] = [await t.proxy(), await freePort(), t.name('shop')];
  const [orders, invoices, reviews] = ['orders', 'invoices', 'reviews', 'orders.dead-letter'].map(
    (it) => t.name(`shop.${it}`),
  );
  const get = (path) => fetch(`http://127.0.0.1:${PORT}/${path}`);
  const app = run('orders', { PORT, QUEUE_PREFIX, RABBITMQ_URL: proxy.url });
  await until(
    async () => (await get('health')).ok,
    () => app.output,
  );

  const order = [{ id: 'a', cents: 5, flagged: true }, { correlationId: 'a' }];
  await t.client.publish(orders, [order, order, [{ id: 'b', cents: -1 }, { correlationId: 'b' }]]);
  await until(async () =>
    /^rmq_stream_dead_letters_total\{.*\} 1$/m.test(await (await get('metrics')).text()),
  );
  expect(await (await get('metrics')).text()).toMatch(/^rmq_stream_duplicates_total\{.*\} 1$/m);
  expect(await t.client.values(invoices, 1)).toEqual([{ orderId: 'a', cents: 5 }]);
  expect(await t.client.values(reviews, 1)).toEqual([order[0]]);

  proxy.refusing = true;
  proxy.cut();
  const down = await until(
    async () => await get('health').then((response) => response.status === 503 && response.json()),
  );
  expect(down.error.streams).toMatchObject({
    status: 'down',
    reason: expect.stringMatching(/connect/),
  });
});
