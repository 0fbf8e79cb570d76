import { connect } from 'amqplib';
import { gate, handler, numbered, range, useBroker } from '../support/app.js';
import { freePort } from '../support/programs.js';
import { until } from '../support/wait.js';

const t = useBroker();
const echo = handler((value) => value);
const withPart = (part, value) => Object.assign(new URL(t.url), { [part]: value }).href;

test('connects by host, port, vhost, user and password', async () => {
  const { hostname, port, username, password, pathname } = new URL(t.url);
  const login = {
    username: username || 'guest',
    password: password || 'guest',
    vhost: decodeURIComponent(pathname.slice(1)) || '/',
  };
  await t.feed(numbered(1));
  await t.start(echo, { connection: { host: hostname, port: Number(port || 5672), ...login } });
  expect(await t.numbers(1)).toEqual([0]);
});

test('a hook supplies one connection to consume and one to publish, and the library closes them', async () => {
  const open = new Set();
  const supply = async (role) => (
    open.add(role),
    (await connect(t.url)).on('close', () => open.delete(role))
  );
  await t.feed(numbered(1));
  const app = await t.start(echo, { connection: { connect: supply } });
  await t.numbers(1);
  expect([...open]).toEqual(['consume', 'publish']);
  await app.close();
  expect(open.size).toBe(0);
});

test('a closed port fails the start by its deadline, with the cause', async () => {
  const connection = `amqp://me:hunter2@127.0.0.1:${await freePort()}`;
  const error = await t
    .start(echo, { connection, startup: { timeout: 300 } })
    .catch((thrown) => thrown);
  expect(error.message).toMatch(/not ready within 300 ms: .*ECONNREFUSED/);
  expect([error.stack, ...t.logs].join()).not.toContain('hunter2');
});

test('a host that never answers is given up after connectTimeout', async () => {
  const silent = await t.proxy();
  silent.onSend = (_, link) => (link.down = false);
  await t.feed(numbered(1));
  await t.start(echo, { connection: { url: [silent.url, t.url], connectTimeout: 200 } });
  expect(await t.numbers(1)).toEqual([0]);
  await until(() => silent.links.size === 0);
});

test.each([
  [
    'password',
    () => Object.assign(new URL(withPart('username', 'me')), { password: 'hunter2' }).href,
    /refused the login of user "me"/,
  ],
  ['vhost', () => withPart('pathname', '/no-such-vhost'), /refused vhost "no-such-vhost"/],
])('a wrong %s fails the start at once', async (_, url, message) => {
  const error = await t
    .start(echo, { connection: url(), startup: { timeout: 3_600_000 } })
    .catch((thrown) => thrown);
  expect(error.message).toMatch(message);
  expect([error.stack, ...t.logs].join()).not.toContain('hunter2');
});

test('in the background, the app starts without the broker and connects later', async () => {
  const proxy = await t.proxy();
  proxy.refusing = true;
  await t.feed(numbered(1));
  const app = await t.start(echo, { connection: proxy.url, startup: { background: true } });
  await app.down(/Cannot connect to RabbitMQ/);
  proxy.refusing = false;
  expect(await t.numbers(1)).toEqual([0]);
  await app.up();
});

test('fails over to the next host', async () => {
  const [first, second] = [await t.proxy(), await t.proxy()];
  const app = await t.start(echo, {
    connection: [first.url, second.url],
    source: { guarantee: 'exactly-once' },
  });
  await t.feed(numbered(1));
  await app.drain();
  expect(second.links.size).toBe(0);
  await first.stop();
  await t.feed(numbered(2));
  expect(await t.numbers(2)).toEqual([0, 1]);
});

test('sources and sinks use their named connections, and one that is cut leaves the others running', async () => {
  const proxy = await t.proxy();
  const far = t.name('far');
  const app = await t.start([echo, handler((value) => value, { source: 'far' })], {
    connections: { far: proxy.url },
    sources: { far: { queue: far, connection: 'far', guarantee: 'exactly-once' } },
  });
  await t.client.publish(far, numbered(1));
  expect(await t.numbers(1)).toEqual([0]);
  proxy.refusing = true;
  proxy.cut();
  await app.down(/^far: /);
  await t.feed(numbered(1, 1));
  expect(await t.numbers(1)).toEqual([1]);
  expect(app.health().sources).toEqual({ in: 'running', far: 'stalled' });
});

test('a cut during a slow handler gives one result, and no stale tag reaches the new channel', async () => {
  const proxy = await t.proxy();
  const [started, held] = [gate(), gate()];
  await t.feed(numbered(20));
  const slow = handler(
    async (value) => (value.n === 10 && (started.open(), await held.opened), value),
  );
  const app = await t.start(slow, { connection: proxy.url, source: { guarantee: 'exactly-once' } });
  await started.opened;
  proxy.cut();
  await app.down(/Lost the connection/);
  held.open();
  await app.up();
  await app.drain();
  expect(await t.numbers(20)).toEqual(range(20));
  expect(t.logged(/delivery tag/)).toEqual([]);
  expect(await t.leftAfter(app)).toBe(0);
});

test('a handler that blocks the event loop past the heartbeat gives one result, and the log says why', async () => {
  let blocked = false;
  await t.feed(numbered(2));
  const blocking = handler((value) => {
    if (!blocked) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 4500);
    blocked = true;
    return value;
  });
  const app = await t.start(blocking, {
    connection: { url: t.url, heartbeat: 1 },
    source: { guarantee: 'exactly-once' },
  });
  await until(
    () => t.logged(/event loop was blocked for \d s/).length > 0,
    () => t.logs.join('\n'),
  );
  await app.up();
  await app.drain();
  expect(await t.numbers(2)).toEqual([0, 1]);
});

test('much-returned messages among others are all handled, and none is taken for a crash loop', async () => {
  await t.feed(numbered(120), 'quorum');
  const isOften = ({ content }) => JSON.parse(content).n % 4 === 3;
  await t.client.use(async (channel) => {
    const held = [];
    const { consumerTag } = await channel.consume(t.in, (message) => {
      const returns = message.properties.headers['x-delivery-count'] ?? 0;
      if (isOften(message) && returns < 12) channel.reject(message, true);
      else held[JSON.parse(message.content).n] = message;
    });
    await until(() => held.filter(Boolean).length === 120);
    await channel.cancel(consumerTag);
    for (const message of held) channel.reject(message, true);
    await until(async () => (await t.client.depth(t.in)) === 120);
  });
  await (await t.start(echo)).drain();
  expect([await t.client.depth(t.out), await t.client.depth(t.dead)]).toEqual([120, 0]);
});

test('shutdown ends while the network swallows everything', async () => {
  const proxy = await t.proxy();
  const started = gate();
  await t.client.declare(t.in);
  const stalling = handler((value) => (proxy.stall('up', 'down'), started.open(), value));
  const app = await t.start(stalling, {
    connection: proxy.url,
    source: { guarantee: 'exactly-once' },
    shutdown: { timeout: 100 },
  });
  await app.drain();
  await t.feed(numbered(1));
  await started.opened;
  expect(await t.leftAfter(app)).toBe(1);
  await until(() => proxy.links.size === 0);
});
