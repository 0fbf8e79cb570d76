// Tracking chunks take offsets, so a skipped offset is not always a deleted message.
import { handler, useBroker } from '../support/app.js';
import { usePrivateBroker } from '../support/private-broker.js';
import { streamApps } from '../support/stream-apps.js';
import { storeOffset } from '../support/stream-protocol.js';
import { withStreams } from '../support/streams.js';
import { until } from '../support/wait.js';

const broker = usePrivateBroker({ streams: true, impatient: false });
const t = useBroker(() => broker.url);
const { over, read } = streamApps(t, broker);
const echo = handler(({ n }) => ({ n }));
const SEGMENT_BYTES = 1000;
const GAP_ERROR = /Retention|does not hold/;

/** Retention deletes each segment as soon as the next one starts. */
beforeEach(() =>
  t.client.declare(t.in, 'stream', {
    'x-max-length-bytes': 1,
    'x-stream-max-segment-size-bytes': SEGMENT_BYTES,
  }),
);

/** Appends message `n`. If `fillsSegment`, the next chunk starts a segment. */
function append(n, { fillsSegment = false, publisher = 'producer' } = {}) {
  const body = Buffer.from(
    JSON.stringify({ n, pad: 'x'.repeat(fillsSegment ? SEGMENT_BYTES : 0) }),
  );
  return withStreams(broker, async (streams) => {
    const writer = await streams.openPublisher(t.in);
    const numbering = { publisher, numbers: [n + 1] };
    expect(await writer.publish([{ body, properties: {} }], numbering)).toEqual([]);
  });
}

const waitForOldest = (n) =>
  until(async () => JSON.parse((await read(t.in, 1))[0].content).n === n, `retention up to ${n}`);

const startOver = (streamPort) =>
  t.start(echo, over(streamPort, { source: { guarantee: 'exactly-once', stream: {} }, sink: {} }));

async function expectNextOutput(app, n) {
  const getErrors = () => t.logged(GAP_ERROR);
  await until(
    async () => getErrors().length > 0 || (await t.client.depth(t.out)) > 0,
    `output ${n}`,
  );
  expect(t.logs.join('\n')).not.toMatch(GAP_ERROR);
  expect(await t.numbers(1)).toEqual([n]);
  await until(async () => (await app.status()).inFlight === 0, 'a checkpoint');
}

describe.each([
  ['the stream protocol', () => broker.streamPort],
  ['AMQP', () => undefined],
])('a reader over %s', (_, getStreamPort) => {
  const startReader = () => startOver(getStreamPort());

  test('that has caught up reports no gap when its segment is deleted, running or stopped', async () => {
    await append(0);
    const first = await startReader();
    await expectNextOutput(first, 0);
    for (const n of [1, 2, 3]) {
      await append(n, { fillsSegment: n !== 2 });
      await expectNextOutput(first, n);
    }
    await first.close();
    await append(4);
    await waitForOldest(4);
    await expectNextOutput(await startReader(), 4);
  });

  test.each([
    ['a named', 'producer'],
    ['an unnamed', ''],
  ])('reports one deleted message of %s publisher', async (_, publisher) => {
    await append(0, { publisher });
    const first = await startReader();
    await expectNextOutput(first, 0);
    await first.close();
    await append(1, { publisher, fillsSegment: true });
    await append(2, { publisher });
    await waitForOldest(2);
    await (await startReader()).down(/Retention has deleted offsets 1 to/);
    expect(await t.client.depth(t.out)).toBe(0);
  });
});

test("a reader over the stream protocol reports no gap for another consumer's stored offsets", async () => {
  await append(0);
  const app = await startOver(broker.streamPort);
  await expectNextOutput(app, 0);
  // These fill the first segment, and start the second.
  for (let offset = 1; offset <= 20; offset++) {
    await storeOffset(broker.streamPort, t.in, offset);
  }
  await append(1);
  await expectNextOutput(app, 1);
});
