import { execFileSync } from 'node:child_process';
import { createHmac } from 'node:crypto';
import { connect } from 'amqplib';
import { NonRetryableError } from 'nestjs-rmq-stream';
import { Marker } from '../../libs/rmq-stream/src/checkpoint/marker.js';
import { connectionSchema } from '../../libs/rmq-stream/src/options/connection-schema.js';
import { RabbitBroker } from '../../libs/rmq-stream/src/rabbitmq/rabbit-broker.js';
import { handler, numbered, range, useBroker } from '../support/app.js';
import { runCli } from '../support/cli.js';
import { Client } from '../support/client.js';
import { api, base64url, KEY, management, useManagedBroker } from '../support/managed-broker.js';
import { until } from '../support/wait.js';

const broker = useManagedBroker();
const t = useBroker(() => broker.url);
const ctl = (...args) => broker.node.ctl(...args);
const echo = handler((value) => value);
const failing = handler(() => Promise.reject(new NonRetryableError('no')));
const exact = { source: { guarantee: 'exactly-once' } };

const policy = (definition, pattern = `^${t.in}\\.`) =>
  api('PUT', `policies/%2F/${t.in}`, { pattern, definition, 'apply-to': 'queues' });

describe('dead letters survive a policy', () => {
  test('with a delivery limit, however often they are listed, and keep their order', async () => {
    await policy({ 'delivery-limit': 2 });
    await t.feed(numbered(3));
    const app = await t.start(failing);
    await app.drain();
    for (let reads = 0; reads < 7; reads++)
      expect((await app.source().listDeadLetters()).map(({ body }) => JSON.parse(body).n)).toEqual(
        range(3),
      );
  });

  test('with a length limit, which holds the input instead', async () => {
    await policy({ 'max-length': 3 }, `^${t.dead}$`);
    await t.feed(numbered(10));
    const app = await t.start(failing, { source: { prefetch: 1 } });
    await app.down(/the queue is full/);
    const seen = new Set();
    await until(
      async () => (await t.numbers(0, t.dead)).forEach((n) => seen.add(n)) ?? seen.size === 10,
    );
  });

  test('with an expiry, and keep their order', async () => {
    await policy({ expires: 4000 });
    await t.feed(numbered(20));
    const app = await t.start(failing);
    await app.drain();
    await app.deadLetters();
    // Two such queues expire one after the other meanwhile.
    for (const witness of ['in.first', 'in.second'].map(t.name)) {
      await t.client.declare(witness, 'quorum');
      await until(async () => !(await t.client.inspect(witness)));
    }
    expect((await app.deadLetters()).map(({ body }) => JSON.parse(body).n)).toEqual(range(20));
  });
});

test("under a reject-publish policy, as Amazon MQ's, the marker's queue stays and keeps up", async () => {
  await policy({ overflow: 'reject-publish' });
  const proxy = await t.proxy();
  const app = await t.start(echo, { ...exact, connection: proxy.url });
  let deletions = 0;
  const marker = `${t.in}.rmq-stream.marker.0`;
  const queueDelete = Buffer.from([0, 50, 0, 40, 0, 0, marker.length, ...Buffer.from(marker)]);
  proxy.onSend = (chunk) => (deletions += Number(chunk.includes(queueDelete)));
  const startedAt = Date.now();
  let sent = 0;
  await until(async () => (await t.feed(numbered(1, sent++)), Date.now() - startedAt > 4000));
  await app.drain();
  await app.close();
  expect([deletions, t.logged(/Cannot write/)]).toEqual([0, []]);
  await until(async () => (await t.client.depth(marker)) === 1);
});

test('under that policy, marks that are written at once leave only the last', async () => {
  await policy({ overflow: 'reject-publish' });
  const rabbit = new RabbitBroker(connectionSchema.parse({ url: t.url }));
  t.defer(() => rabbit.close());
  const marker = new Marker(rabbit, t.in, 0, false);
  const write = (commits) => marker.write({ id: 'store', commits });
  for (const commits of range(4)) await write(commits);
  await Promise.all([write(4), write(5)]);
  await marker.close();
  await until(async () => (await t.client.depth(`${t.in}.rmq-stream.marker.0`)) === 1);
  expect(await marker.read()).toMatchObject({ commits: 5 });
});

describe('rmq-stream doctor', () => {
  const doctor = async (url = t.url, ...queues) => {
    const { code, output } = await runCli(
      'doctor',
      ...queues,
      '--url',
      url,
      '--management',
      management.replace('//', '//guest:guest@'),
      '--json',
    );
    return { code, ...JSON.parse(output) };
  };
  const mend = (findings) => {
    const { bin, env } = broker.node;
    for (const fix of new Set(findings.map((it) => it.fix)))
      execFileSync('sh', ['-c', fix], { env: { ...env, PATH: `${bin}:${env.PATH}` } });
  };

  test('finds nothing on a default broker', async () => {
    await t.feed(numbered(1));
    await (await t.start(echo, exact)).drain();
    expect(await doctor()).toEqual({ code: 0, findings: [], unread: [] });
  });

  test('finds policies, permissions and limits, and its commands mend them', async () => {
    await api('PUT', 'vhosts/shop');
    await api('PUT', 'permissions/shop/guest', { configure: '.*', write: '.*', read: '.*' });
    await api('PUT', 'users/app', { password: 'secret', tags: '' });
    await api('PUT', 'permissions/shop/app', {
      configure: '',
      write: '^invoices$',
      read: '^orders$',
    });
    await api('PUT', 'policies/shop/all', {
      pattern: '.*',
      definition: { 'message-ttl': 1000, 'delivery-limit': 2 },
    });
    await api('PUT', 'operator-policies/shop/tidy', {
      pattern: 'rmq-stream',
      definition: { expires: 9000 },
      'apply-to': 'queues',
    });
    await api('PUT', 'vhost-limits/shop/max-queues', { value: 2 });
    await api('PUT', 'queues/shop/orders', {
      durable: true,
      arguments: { 'x-queue-type': 'quorum' },
    });
    const url = `${t.url.replace('//', '//app:secret@')}/shop`;

    const { code, findings } = await doctor(url, 'orders');
    expect([code, findings.map(({ subject, problem }) => `${subject} ${problem}`).sort()]).toEqual([
      1,
      [
        /^operator policy "tidy" sets expires/,
        /^policy "all" sets delivery-limit to 2/,
        /^policy "all" sets message-ttl/,
        /^source queue "orders" deletes messages that wait/,
        /^source queue "orders" has a delivery limit of 2/,
        /^user "app" may not configure .* write .* read/,
        /^vhost "shop" may have 2 queues/,
      ].map((pattern) => expect.stringMatching(pattern)),
    ]);
    mend(findings);
    expect((await doctor(url, 'orders')).findings).toEqual([]);
  });

  test('names a wrong login without its password', async () => {
    const { code, output } = await runCli(
      'doctor',
      '--url',
      t.url,
      '--management',
      management.replace('//', '//guest:hunter2@'),
    );
    expect([code, output.includes('hunter2'), output]).toEqual([
      1,
      false,
      expect.stringContaining('401'),
    ]);
  });
});

test('a token that expires is renewed on the live connections', async () => {
  let issued = 0;
  const password = async () => {
    const claims = {
      aud: ['rabbit'],
      sub: 'app',
      exp: Math.ceil(Date.now() / 1000) + 2,
      jti: issued++,
      scope: ['configure', 'write', 'read'].map((it) => `rabbit.${it}:*/*`),
    };
    const signed = `${base64url({ alg: 'HS256', kid: 'key' })}.${base64url(claims)}`;
    return `${signed}.${createHmac('sha256', KEY).update(signed).digest('base64url')}`;
  };
  const proxy = await t.proxy();
  // The AMQP 1.0 connection holds no messages, and is opened again with each new token.
  const amqp10Links = new Set();
  proxy.onSend = (chunk, link) => chunk.includes('AMQP\x03\x01') && amqp10Links.add(link);
  const app = await t.start(echo, { connection: { url: proxy.url, username: 'app', password } });
  const startedAt = Date.now();
  await app.drain();
  const links = [...proxy.links].filter((link) => !amqp10Links.has(link));
  await until(() => Date.now() - startedAt > 4000);
  await t.feed(numbered(1));
  expect(await t.numbers(1)).toEqual([0]);
  expect([
    links.every((it) => proxy.links.has(it)),
    t.logs.filter((it) => /Lost|refused/.test(it)),
  ]).toEqual([true, []]);
});

test('a host that is at its connection limit is passed over', async () => {
  await api('PUT', 'vhosts/crowded');
  await api('PUT', 'vhost-limits/crowded/max-connections', { value: 0 });
  await t.feed(numbered(1));
  await t.start(echo, { connection: [`${t.url}/crowded`, t.url] });
  expect(await t.numbers(1)).toEqual([0]);
});

test('one queue name on two vhosts has two stores', async () => {
  await ctl('add_vhost', 'other');
  await api('PUT', 'permissions/other/guest', { configure: '.*', write: '.*', read: '.*' });
  const other = new Client(`${t.url}/other`);
  t.defer(() => other.close());
  const app = await t.start([echo, handler((value) => value, { source: 'twin' })], {
    ...exact,
    connections: { other: other.url },
    sources: { twin: { ...exact.source, queue: t.in, connection: 'other' } },
    sink: { guarantee: 'at-least-once' },
  });
  await t.feed(numbered(1));
  await other.publish(t.in, numbered(1));
  await app.drain();
  expect(await t.numbers(2)).toEqual([0, 0]);
});

describe('brokers that differ', () => {
  /** A connection to the real broker that `change` makes behave as another does. */
  const through = (change, url = t.url) => ({
    connect: async () => {
      const model = await connect(url);
      change(model);
      return model;
    },
  });

  test('one that is not RabbitMQ is refused staging', async () => {
    const connection = through((model) => (model.connection.serverProperties.product = 'LavinMQ'));
    await expect(t.start(echo, { ...exact, connection })).rejects.toThrow(
      /LavinMQ .* not known to support.*'at-least-once'/,
    );
  });

  test('a sink that may be written to and not looked at, as on 4.3, works', async () => {
    await api('PUT', 'users/narrow', { password: 'secret', tags: '' });
    const allowed = `^${t.in}|amq.default`;
    await api('PUT', 'permissions/%2F/narrow', {
      configure: allowed,
      write: allowed,
      read: allowed,
    });
    await t.client.declare(t.out);
    const needingPermission = (model) => {
      const create = model.createChannel.bind(model);
      model.createChannel = async () => {
        const channel = await create();
        const check = channel.checkQueue.bind(channel);
        return Object.assign(channel, {
          checkQueue: (name) => (name === t.out ? channel.assertQueue(name) : check(name)),
        });
      };
    };
    await t.feed(numbered(1));
    await t.start(echo, {
      connection: through(needingPermission, t.url.replace('//', '//narrow:secret@')),
      sink: { declare: false },
    });
    expect(await t.numbers(1)).toEqual([0]);
  });

  test('a queue that is not durable fails the start at once where the broker refuses those', async () => {
    await expect(t.start(echo, { sink: { declare: { durable: false } } })).rejects.toThrow(
      /Remove "durable: false"/,
    );
  });

  test('a delayed-message exchange is refused as a sink', async () => {
    const exchange = t.name('later');
    const asFanout = (model) => {
      const create = model.createChannel.bind(model);
      model.createChannel = async () => {
        const channel = await create();
        const assert = channel.assertExchange.bind(channel);
        return Object.assign(channel, { assertExchange: (name) => assert(name, 'fanout') });
      };
    };
    await expect(
      t.start(echo, {
        connection: through(asFanout),
        sink: { exchange, declare: { type: 'x-delayed-message' } },
      }),
    ).rejects.toThrow(/x-delayed-message.*onUnroutable/);
  });
});
