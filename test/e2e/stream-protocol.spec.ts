import { cpSync, mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { StreamConnection } from '../../libs/rmq-stream/src/rabbitmq/streams/connection.js';
import { StreamClient } from '../../libs/rmq-stream/src/rabbitmq/streams/stream-client.js';
import { IN_ORDER, useTrials } from '../faults/trial.js';
import { gate, handler, range, useBroker } from '../support/app.js';
import { makeCertificates } from '../support/certificates.js';
import { usePrivateBroker } from '../support/private-broker.js';
import { freePort } from '../support/programs.js';
import { streamApps } from '../support/stream-apps.js';
import { GUEST_LOGIN } from '../support/stream-protocol.js';
import { appendAll } from '../support/streams.js';
import { until } from '../support/wait.js';

const folder = mkdtempSync(join(tmpdir(), 'rmq-stream-tls-'));
const certificates = makeCertificates(folder);
const [tlsPort, tlsStreamPort] = [await freePort(), await freePort()];
afterAll(() => rmSync(folder, { recursive: true }));

const broker = usePrivateBroker({
  streams: true,
  impatient: false,
  config: `
listeners.ssl.1 = 127.0.0.1:${tlsPort}
stream.listeners.ssl.1 = 127.0.0.1:${tlsStreamPort}
stream.advertised_tls_host = 127.0.0.1
stream.advertised_tls_port = ${tlsStreamPort}
ssl_options.cacertfile = ${certificates.path('ca.pem')}
ssl_options.certfile = ${certificates.path('server.pem')}
ssl_options.keyfile = ${certificates.path('server.key')}`,
});
const t = useBroker(() => broker.url);
const newTrial = useTrials(() => broker.url);
const echo = handler((value) => value);
const { declare, plain, over, start, numbers } = streamApps(t, broker);

test('relays a stream in order with no staging queue, and keeps its offset across protocols', async () => {
  await t.feed(plain(3000), 'stream');
  const first = await start(echo);
  await first.drain();
  await first.close();
  expect(await t.client.inspect(`${t.in}.rmq-stream.staging.0.q.${t.out}`)).toBeUndefined();
  for (const [round, streamPort] of [undefined, broker.streamPort].entries()) {
    await t.feed(plain(5, 3000 + 5 * round));
    const app = await t.start(echo, over(streamPort));
    await app.drain();
    await app.close();
  }
  expect(await numbers(3010)).toEqual(range(3010));
});

/** The node is reached only through this, as behind a load balancer, since it also answers the question for the leader. */
async function streamProxy(onReceive = (chunk) => void chunk) {
  const proxy = await t.proxy(`stream://127.0.0.1:${broker.streamPort}`);
  const port = Number(new URL(proxy.url).port);
  proxy.onReceive = (chunk) => {
    onReceive(chunk);
    const at = chunk.indexOf(Buffer.from([0, 0, broker.streamPort >> 8, broker.streamPort]));
    if (at !== -1) chunk.writeUInt32BE(port, at);
  };
  return Object.assign(proxy, { port });
}

test.each(['before the broker has them', 'before their confirm'])(
  'outputs whose connection is lost %s arrive once',
  async (when) => {
    const proxy = await streamProxy();
    let cuts = 0;
    proxy.onSend = (chunk, link) => {
      if (!chunk.includes('"n":0') || cuts++ > 0) return;
      link[when === 'before their confirm' ? 'down' : 'up'] = false;
      setImmediate(() => link.client.end());
    };
    await t.feed(plain(3), 'stream');
    await (await t.start(echo, over(proxy.port))).drain();
    expect([await numbers(3), cuts]).toEqual([range(3), 2]);
  },
);

test('takes no chunk that was changed on its way, and reads it again', async () => {
  let changed = 0;
  const proxy = await streamProxy((chunk) => {
    const at = chunk.indexOf('"n":1');
    if (at !== -1 && changed++ === 0) chunk.write('"n":9', at);
  });
  await t.feed(plain(3), 'stream');
  await t.start(echo, over(proxy.port, { sink: {} }));
  expect(await t.numbers(3)).toEqual(range(3));
  expect(t.logged(/does not match its checksum/)).toHaveLength(1);
});

test('holds a bounded number of bytes behind a handler that waits', async () => {
  const held = gate();
  await t.client.declare(t.in, 'stream');
  const body = Buffer.from(JSON.stringify({ n: 0, pad: 'x'.repeat(500_000) }));
  for (let round = 0; round < 100; round++)
    await appendAll(broker, t.in, [{ body, properties: {} }]);
  const app = await start(handler(() => held.opened));
  await until(async () => (await app.status()).inFlight >= 30);
  await appendAll(broker, t.in, [{ body, properties: {} }]);
  expect((await app.status()).inFlight).toBeLessThan(50);
  held.open();
  await app.drain();
  expect((await app.status()).processed).toBe(101);
});

test('an output over the frame size becomes a letter, and those around it arrive', async () => {
  await t.feed(plain(3), 'stream');
  const app = await start(
    handler((value) => ({ ...value, pad: 'x'.repeat(value.n === 1 ? 1_100_000 : 700_000) })),
  );
  expect(await app.deadLetters()).toMatchObject([
    { reason: 'unpublishable', error: expect.stringMatching(/stream.frame_max/) },
  ]);
  await app.source().replayDeadLetters();
  expect(await numbers(3)).toEqual([0, 2, 1]);
});

test('loses no output of a store that has gone back in time', async () => {
  const backup = join(folder, 'backup');
  const run = async (messages) => {
    await t.feed(messages.map(([value]) => [value, { correlationId: `${value.n}` }]));
    const app = await start(echo, {
      source: { guarantee: 'exactly-once' },
      checkpoint: { acceptFreshStore: true },
    });
    await app.drain();
    await app.close();
  };
  await run(plain(1));
  cpSync(t.directory, backup, { recursive: true });
  await run(plain(1, 1));
  rmSync(t.directory, { recursive: true });
  cpSync(backup, t.directory, { recursive: true });
  await run(plain(1, 2));
  expect(await numbers(3)).toEqual(range(3));
});

test('is not starved by the backlog of a queue that shares its state', async () => {
  const busy = t.name('busy');
  const options = { key: ({ n }) => n, state: { name: t.name('shared') } };
  await t.client.declare(busy);
  await t.client.publish(
    busy,
    range(3000).map((n) => [{ n }, { correlationId: `${n}` }]),
  );
  let handled = 0;
  const slow = handler(
    () => new Promise((resolve) => setTimeout(resolve, 5)).then(() => void handled++),
    { ...options, source: 'busy' },
  );
  await start([handler((value) => ({ ...value, handled }), options), slow], {
    sink: {},
    sources: { busy: { queue: busy, guarantee: 'exactly-once' } },
  });
  await until(() => handled > 50);
  await t.feed(plain(1));
  expect((await t.client.values(t.out, 1))[0].handled).toBeLessThan(2000);
});

test('fills batches after a restart', async () => {
  const sizes = handler((values) => values.map(() => ({ n: values.length })), {
    batch: { size: 2, maxWait: 60_000 },
  });
  await t.feed(plain(2), 'stream');
  const first = await start(sizes, { sink: {} });
  await t.numbers(2);
  await first.close();
  const app = await start(sizes, { sink: {} });
  await until(async () => (await app.source().inFlight()).history.length > 1);
  await t.feed(plain(1, 2));
  await until(async () => (await app.status()).received === 1);
  await t.feed(plain(1, 3));
  expect(await t.numbers(2)).toEqual([2, 2]);
});

test('outputs that were left in a staging queue reach the stream before later ones', async () => {
  const trial = await newTrial({
    sinkType: 'stream',
    sink: { declare },
    source: { prefetch: 2000 },
    noneBad: true,
  });
  await trial.send(30_000);
  await trial.spawn({ tripwire: 'decide' }).exited;
  trial.settings.streamPort = broker.streamPort;
  trial.spawn();
  expect(await trial.finish()).toEqual(IN_ORDER);
});

test('feeds the partitions of a stream, and reads them', async () => {
  const log = t.name('log');
  for (const index of range(3)) t.name(`log.${index}`);
  await t.feed(plain(300), 'stream');
  await start(
    [handler((value) => value, { sink: 'log' }), handler((value) => value, { source: 'log' })],
    {
      sink: {},
      sinks: { log: { queue: log, declare, partitions: { count: 3, key: ({ n }) => n } } },
      sources: { log: { queue: log, declare, partitions: 3, guarantee: 'exactly-once' } },
    },
  );
  expect((await t.numbers(300)).sort((a, b) => a - b)).toEqual(range(300));
});

test('works over TLS, and verifies the server there too', async () => {
  const connection = {
    url: `amqps://127.0.0.1:${tlsPort}`,
    streamPort: tlsStreamPort,
    tls: { ca: certificates.read('ca.pem') },
  };
  await t.feed(plain(2), 'stream');
  await start(echo, { connection });
  expect(await numbers(2)).toEqual([0, 1]);
  const untrusting = { host: '127.0.0.1', port: tlsStreamPort };
  await expect(
    StreamConnection.open(untrusting, { tls: {}, timeout: 5000 }, new AbortController().signal),
  ).rejects.toThrow(/self.signed|unable to verify/);
});

test.each([
  ['nothing listens', freePort],
  ['AMQP answers', () => broker.node.port],
])('says what to check when %s at the port', async (_, port) => {
  const app = await t.start(echo, over(await port()));
  await app.down(/Check "streamPort", and that the plugin rabbitmq_stream is enabled/);
});

describe('response code 0x0c, a refused vhost', () => {
  /** Returns the port of a proxy that changes the vhost of each open request to one that does not exist. */
  async function startRefusingProxy() {
    const proxy = await streamProxy();
    proxy.onSend = (chunk) => {
      const suffix = Buffer.from('\0\x01/');
      if (chunk.subarray(-suffix.length).equals(suffix)) {
        chunk.write('x', chunk.length - 1);
      }
    };
    return proxy.port;
  }
  function createClient(ports) {
    const client = new StreamClient(ports.map((port) => ({ ...GUEST_LOGIN, port })));
    t.defer(() => client.close());
    return client;
  }

  test('makes StreamClient try the next host, and is ACCESS_REFUSED only if all refuse', async () => {
    await t.client.declare(t.out, 'stream');
    const refusingPort = await startRefusingProxy();
    const results = await Promise.allSettled(
      [broker.streamPort, refusingPort, await freePort()].map((secondPort) =>
        createClient([refusingPort, secondPort]).openPublisher(t.out),
      ),
    );
    const message = expect.stringMatching(/vhost "\/".*connection limit/);
    expect(results).toMatchObject([
      { status: 'fulfilled' },
      { reason: { code: 'ACCESS_REFUSED', message } },
      { reason: { code: 'BROKER_UNAVAILABLE', message } },
    ]);
  });
});

test('a disk alarm is named when it refuses a new publisher, and when it blocks an open one', async () => {
  const [held, secondHeld] = [gate(), gate()];
  const gates = [undefined, held, secondHeld];
  await t.feed(plain(3), 'stream');
  const relay = await start(handler(async (value) => (await gates[value.n]?.opened, value)));
  await numbers(1);
  const other = t.name('other');
  await t.client.declare(other, 'stream');
  await broker.node.ctl('set_disk_free_limit', '1000000GB');
  try {
    await until(
      async () => {
        const append = appendAll(broker, other, [{ body: Buffer.from('{}'), properties: {} }]);
        return append.then(
          () => false,
          (error) => expect(error.message).toMatch(/a broker alarm blocks publishers/) ?? true,
        );
      },
      'a refused publisher',
      20_000,
    );
    held.open();
    // The broker still reads once from a blocked connection, so it may confirm the first output.
    await until(async () => (await relay.status()).checkpoints > 1, 'a checkpoint', 2000).catch(
      () => {},
    );
    secondHeld.open();
    await relay.down(/a broker alarm blocks publishers \(low on disk\)/);
  } finally {
    await broker.node.ctl('set_disk_free_limit', '50MB');
  }
  await relay.drain();
  await relay.up();
});
