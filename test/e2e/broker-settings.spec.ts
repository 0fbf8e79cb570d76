// What depends on how the broker is set up: TLS, permissions, policies and its own limits.
import { randomBytes } from 'node:crypto';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { NonRetryableError } from 'nestjs-rmq-stream';
import { handler, numbered, range, useBroker } from '../support/app.js';
import { makeCertificates } from '../support/certificates.js';
import { usePrivateBroker } from '../support/private-broker.js';
import { freePort } from '../support/programs.js';
import { until } from '../support/wait.js';

const folder = mkdtempSync(join(tmpdir(), 'rmq-stream-tls-'));
const certificates = makeCertificates(folder);
const tlsPort = await freePort();
afterAll(() => rmSync(folder, { recursive: true }));

const broker = usePrivateBroker({
  plugins: ['rabbitmq_auth_mechanism_ssl'],
  config: `
listeners.ssl.1 = 127.0.0.1:${tlsPort}
ssl_options.cacertfile = ${certificates.path('ca.pem')}
ssl_options.certfile = ${certificates.path('server.pem')}
ssl_options.keyfile = ${certificates.path('server.key')}
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = true
ssl_cert_login_from = common_name
auth_mechanisms.1 = PLAIN
auth_mechanisms.2 = EXTERNAL
max_message_size = 100000
consumer_timeout = 1500`,
});
const t = useBroker(() => broker.url);
const ctl = (...args) => broker.node.ctl(...args);
const echo = handler((value) => value);
const exact = { source: { guarantee: 'exactly-once' } };

describe('TLS', () => {
  const url = `amqps://127.0.0.1:${tlsPort}`;
  const tls = {
    ca: certificates.read('ca.pem'),
    cert: certificates.read('client.pem'),
    key: certificates.read('client.key'),
  };

  test.each([
    ['a URL', { url, tls }],
    ['a host', { host: '127.0.0.1', port: tlsPort, tls }],
    ['the certificate as the login', { url, tls, auth: 'external', password: 'not used' }],
  ])('works with %s', async (_, connection) => {
    await t.feed(numbered(1));
    await t.start(echo, { connection });
    expect(await t.numbers(1)).toEqual([0]);
  });

  test.each([
    ['an unknown CA', url, /self.signed certificate|unable to verify/],
    ['another host name', { url, tls: { ...tls, servername: 'elsewhere.test' } }, /does not match/],
    [
      'no client certificate',
      { url, tls: { ca: tls.ca } },
      /certificate required|closed abruptly|handshake failure/,
    ],
  ])('fails with %s', async (_, connection, cause) => {
    await expect(t.start(echo, { connection, startup: { timeout: 1000 } })).rejects.toThrow(cause);
  });
});

test('the broker sees the name, heartbeat, frame and channel maximum', async () => {
  await t.start(echo, {
    connection: { url: t.url, name: 'billing', heartbeat: 7, frameMax: 16_384, channelMax: 33 },
  });
  const listing = await ctl(
    'list_connections',
    'timeout',
    'frame_max',
    'channel_max',
    'client_properties',
  );
  expect(listing).toMatch(/^7\t16384\t33\t.*billing \(consume\)/m);
});

test('with a small frameMax, large headers are parked instead of closing the connection', async () => {
  await t.feed(numbered(2));
  const properties = ({ n }) => ({ headers: { pad: 'x'.repeat(n === 0 ? 20_000 : 1) } });
  const app = await t.start(echo, {
    connection: { url: t.url, frameMax: 8192 },
    sink: { properties },
  });
  await app.drain();
  expect(await t.numbers(1)).toEqual([1]);
  expect(await app.deadLetters()).toMatchObject([
    { reason: 'unpublishable', properties: properties({ n: 0 }) },
  ]);
});

test('a user who may not declare staging queues is told at start, and can do without them', async () => {
  const allowed = '^(?!.*staging).*$';
  await ctl('add_user', 'limited', 'p@ss/word');
  await ctl('set_permissions', 'limited', allowed, allowed, allowed);
  const connection = t.url.replace('//', `//limited:${encodeURIComponent('p@ss/word')}@`);
  await expect(t.start(echo, { ...exact, connection })).rejects.toThrow(
    /needs the staging queue .* refused for user 'limited'.* set sinks.out.guarantee to 'at-least-once'/,
  );
  await t.start(echo, { ...exact, connection, sink: { guarantee: 'at-least-once' } });
  await t.feed(numbered(1));
  expect(await t.numbers(1)).toEqual([0]);
});

test('a drop-head policy is found at start, and the policy that the error gives mends it', async () => {
  await ctl('set_policy', 'drop', `^${t.in}`, '{"overflow":"drop-head"}', '--apply-to', 'queues');
  const error = await t.start(echo, exact).catch((thrown) => thrown);
  expect(error.message).toMatch(/a policy sets overflow to drop-head/);
  await ctl(.../rabbitmqctl (.*');/.exec(error.message)[1].replaceAll("'", '').split(' '));
  await t.start(echo, exact);
  await t.feed(numbered(1));
  expect(await t.numbers(1)).toEqual([0]);
});

test.each(['exactly-once', 'at-least-once'])(
  'under %s, an output that is too large is parked whole, and the rest flow',
  async (guarantee) => {
    const pad = randomBytes(150_000).toString('hex');
    await t.feed(numbered(3));
    const app = await t.start(
      handler(({ n }) => ({ n, pad: n === 1 ? pad : '' })),
      { source: { guarantee } },
    );
    await app.drain();
    expect([...new Set(await t.numbers(2))]).toEqual([0, 2]);
    const letters = await app.deadLetters();
    expect(letters).toMatchObject([
      {
        kind: 'output',
        reason: 'unpublishable',
        routingKey: t.out,
        error: expect.stringMatching(/max_message_size of 100000/),
      },
    ]);
    expect(JSON.parse(letters[0].body).pad === pad).toBe(true);
  },
);

test('an input of the largest size can still become a dead letter', async () => {
  await t.feed([[Buffer.alloc(100_000, 'x'), { correlationId: 'a' }]]);
  await t.start(
    handler(() => Promise.reject(new NonRetryableError('no'))),
    { source: { guarantee: 'exactly-once', codec: 'text' } },
  );
  expect((await t.letters(1))[0].content).toHaveLength(100_000);
});

test('a batch whose maxWait is above the consumer timeout is delivered', async () => {
  await t.feed(numbered(3), 'quorum');
  await t.start(handler((values) => values, { batch: { size: 100, maxWait: 3_600_000 } }));
  expect(await t.numbers(3)).toEqual(range(3));
});

describe.each(['exactly-once', 'at-least-once'])(
  'under %s, consumer timeouts do not use up the delivery limit',
  (guarantee) => {
    /** Lasts until a bystander has been timed out more often than the limit allows. */
    async function outlastLimit() {
      const clock = t.name('clock');
      await t.client.declare(clock);
      await t.client.publish(clock, numbered(1));
      for (let timeouts = 0; timeouts < 4; timeouts++) {
        await t.client.use(
          (channel) =>
            new Promise((resolve) =>
              channel.on('close', resolve).consume(clock, (message) => message ?? resolve()),
            ),
        );
      }
    }

    test('while a sink is refusing, or a handler holds the line', async () => {
      let broken = true;
      const [held, heldOut, exchange] = ['held', 'held-out', 'events'].map(t.name);
      for (const queue of [t.in, held]) {
        await t.client.declare(queue, 'quorum', { 'x-delivery-limit': 2 });
        await t.client.publish(queue, numbered(10));
      }
      const holding = handler((value) => (broken ? Promise.reject(new Error('down')) : value), {
        source: 'held',
        sink: 'held',
        retry: { attempts: Infinity, maxDelay: 50 },
      });
      const app = await t.start([echo, holding], {
        source: { guarantee },
        sink: { exchange, declare: { type: 'fanout' }, guarantee: 'at-least-once' },
        sources: { held: { queue: held, guarantee } },
        sinks: { held: { queue: heldOut } },
      });
      await outlastLimit();
      expect(app.health().reason).toMatch(/timed out|consumer timeout/);
      broken = false;
      await t.client.declare(t.out);
      await t.client.use((channel) => channel.bindQueue(t.out, exchange, ''));
      await until(() => app.health().status === 'up');
      await app.drain();
      for (const queue of [t.out, heldOut])
        expect([...new Set(await t.numbers(10, queue))].sort()).toEqual(range(10));
    });
  },
);
