// Other people's clients, as producers and as consumers of our outputs.
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { NonRetryableError } from 'nestjs-rmq-stream';
import rhea from 'rhea';
import { handler, numbered, range, useBroker } from '../support/app.js';
import { usePrivateBroker } from '../support/private-broker.js';
import { pythonWithClients, ROOT } from '../support/programs.js';
import { until } from '../support/wait.js';

const broker = usePrivateBroker({ plugins: ['rabbitmq_shovel'] });
const t = useBroker(() => broker.url);
const echo = handler((value) => value);
const exact = { source: { guarantee: 'exactly-once' } };
const TEXT = '{"name":"Zoë €","big":1152921504606846977}';
const python = (...args) =>
  execFileSync(pythonWithClients(), [join(ROOT, 'test/clients/clients.py'), ...args], {
    encoding: 'utf8',
  }).trim();

test.each([
  ['pika', 4],
  ['kombu', 3],
])('%s', async (client, count) => {
  const app = await t.start(echo, exact);
  python(client, 'send', t.url, t.in);
  await app.drain();
  expect(python(client, 'receive', t.url, t.out)).toBe('True');
  expect((await t.client.take(t.out, count - 1)).map(({ content }) => String(content))).toEqual(
    range(count - 1).map(() => TEXT),
  );
});

test('an AMQP 1.0 client', async () => {
  await t.start(echo, exact);
  const connection = rhea.create_container().connect({
    host: '127.0.0.1',
    port: Number(new URL(t.url).port),
    username: 'guest',
    password: 'guest',
    reconnect: false,
  });
  t.defer(() => connection.close());
  const sender = connection.open_sender(`/queues/${t.in}`);
  await once(sender, 'sendable');
  const bodies = [
    TEXT,
    Buffer.from(TEXT),
    rhea.message.data_section(Buffer.from(TEXT)),
    { a: 'map' },
  ];
  bodies.forEach((body, index) =>
    sender.send({ body, correlation_id: `id-${index}`, durable: true }),
  );

  const received = [];
  connection
    .open_receiver(`/queues/${t.out}`)
    .on('message', ({ message }) => received.push(String(message.body.content)));
  await until(() => received.length === 3);
  expect(received).toEqual([TEXT, TEXT, TEXT]);
  expect((await t.letters(1))[0].dead.error).toMatch(
    /AMQP 1.0 value that is neither text nor bytes/,
  );
});

test("the broker's shovel moves outputs on, and dead letters back", async () => {
  const shovel = (from, to) =>
    broker.node.ctl(
      'set_parameter',
      'shovel',
      from,
      JSON.stringify({
        'src-uri': t.url,
        'src-queue': from,
        'dest-uri': t.url,
        'dest-queue': to,
        'src-delete-after': 'queue-length',
      }),
    );
  let broken = true;
  await t.feed(numbered(3));
  const app = await t.start(
    handler((value) => (broken ? Promise.reject(new NonRetryableError('no')) : value)),
    exact,
  );
  await app.drain();
  broken = false;
  await shovel(t.dead, t.in);
  await until(async () => (await t.client.depth(t.out)) === 3);
  await shovel(t.out, t.name('far'));
  expect(await t.numbers(3, t.name('far'))).toEqual(range(3));
});
