import { createRequire } from 'node:module';
import { context, metrics, trace } from '@opentelemetry/api';
import { MeterProvider, MetricReader } from '@opentelemetry/sdk-metrics';
import {
  InMemorySpanExporter,
  NodeTracerProvider,
  SimpleSpanProcessor,
} from '@opentelemetry/sdk-trace-node';
import { handler, numbered, range, useBroker } from '../support/app.js';

const t = useBroker();
const traceId = (n) => String(n + 1).padStart(32, '0');
const traced = (count) =>
  range(count).map((n) => [
    { n },
    { correlationId: `id-${n}`, headers: { traceparent: `00-${traceId(n)}-00000000000000aa-01` } },
  ]);

test('without an SDK, outputs carry no trace context', async () => {
  await t.feed(traced(1));
  await t.start(handler((value) => value));
  expect((await t.client.take(t.out, 1))[0].properties.headers).toEqual({
    'rmq-stream-correlation-id': 'id-0',
  });
});

describe('with an SDK', () => {
  const spans = new InMemorySpanExporter();
  const reader = new (class extends MetricReader {
    async onShutdown() {}
    async onForceFlush() {}
  })();
  beforeAll(() => {
    new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(spans)] }).register();
    metrics.setGlobalMeterProvider(new MeterProvider({ readers: [reader] }));
  });
  beforeEach(() => spans.reset());
  afterAll(() => [context, trace, metrics].forEach((api) => api.disable()));

  test.each([{ concurrency: 5 }, { batch: { size: 5 } }])(
    'each output continues the trace of its own input (%j)',
    async (options) => {
      await t.feed(traced(10));
      await t.start(
        handler(async (value) => value, options),
        { source: { guarantee: 'exactly-once' } },
      );
      for (const { content, properties } of await t.client.take(t.out, 10)) {
        const id = traceId(JSON.parse(content).n);
        const span = spans.getFinishedSpans().find((it) => it.spanContext().traceId === id);
        expect(properties.headers.traceparent).toBe(`00-${id}-${span.spanContext().spanId}-01`);
        expect(span).toMatchObject({
          name: `process ${t.in}`,
          parentSpanContext: { spanId: '00000000000000aa' },
          attributes: {
            'messaging.system': 'rabbitmq',
            'messaging.rabbitmq.destination.routing_key': t.in,
            'messaging.rabbitmq.message.delivery_tag': expect.any(Number),
          },
        });
      }
    },
  );

  test('trace context survives the outbox and a restart, and is active in the handler', async () => {
    const exchange = t.name('events');
    const options = {
      source: { guarantee: 'exactly-once' },
      sink: { exchange, declare: { type: 'fanout' }, guarantee: 'at-least-once' },
      shutdown: { timeout: 0 },
    };
    await t.feed(traced(1));
    const first = await t.start(
      handler(async () => (await null, trace.getActiveSpan().spanContext().traceId)),
      options,
    );
    await first.down(/no binding/);
    await first.close();
    await t.client.declare(t.out);
    await t.client.use((channel) => channel.bindQueue(t.out, exchange, ''));
    await t.start(
      handler(() => 'ran again'),
      options,
    );
    const [{ content, properties }] = await t.client.take(t.out, 1);
    expect([JSON.parse(content), properties.headers.traceparent]).toEqual([
      traceId(0),
      expect.stringContaining(traceId(0)),
    ]);
  });

  test("send() carries its caller's trace", async () => {
    const app = await t.start(handler(() => undefined));
    const id = await trace.getTracer('test').startActiveSpan('caller', (span) =>
      app
        .sink()
        .send(1)
        .then(() => span.spanContext().traceId),
    );
    expect((await t.client.take(t.out, 1))[0].properties.headers.traceparent).toContain(id);
  });

  test('counts messages, duplicates, retries and dead letters, and times handlers and checkpoints', async () => {
    await t.feed([...numbered(3), ...numbered(1)]);
    const failing = handler((value) => (value.n === 1 ? Promise.reject(new Error('no')) : value), {
      retry: { delay: 1 },
    });
    const app = await t.start(failing, { source: { guarantee: 'exactly-once' } });
    await app.drain();
    const [{ metrics: collected }] = (await reader.collect()).resourceMetrics.scopeMetrics;
    const own = ({ attributes }) => Object.values(attributes).includes(t.in);
    const totals = collected.map(({ descriptor, dataPoints }) => [
      descriptor.name,
      dataPoints.filter(own).reduce((sum, { value }) => sum + (value.count ?? value), 0),
    ]);
    expect(Object.fromEntries(totals)).toEqual({
      'messaging.client.consumed.messages': 4,
      'messaging.client.sent.messages': 3,
      'messaging.process.duration': 5,
      'rmq_stream.checkpoint.duration': (await app.status()).checkpoints,
      'rmq_stream.duplicates': 1,
      'rmq_stream.retries': 2,
      'rmq_stream.dead_letters': 1,
    });
    expect(
      spans
        .getFinishedSpans()
        .filter(({ attributes }) => attributes['error.type'] === 'handler-failed'),
    ).toHaveLength(3);
  });

  test("amqplib's instrumentation does not replace an output's trace context, and sees no error", async () => {
    const require = createRequire(import.meta.url);
    const { AmqplibInstrumentation } = require('@opentelemetry/instrumentation-amqplib');
    // Jest has a module loader of its own, so the patches are applied by hand.
    const [{ files }] = new AmqplibInstrumentation({ enabled: false }).getModuleDefinitions();
    const patched = files
      .filter(({ name }) => !name.includes('callback'))
      .map((file) => [file, require(`../../node_modules/${file.name}`)]);
    await t.feed(traced(5));
    for (const [file, exports] of patched) file.patch(exports);
    t.defer(() => patched.forEach(([file, exports]) => file.unpatch(exports)));
    await (
      await t.start(
        handler((value) => value),
        { source: { guarantee: 'exactly-once' } },
      )
    ).drain();
    expect(spans.getFinishedSpans().filter(({ status }) => status.code === 2)).toEqual([]);
    const outputs = await t.client.take(t.out, 5);
    expect(outputs.map(({ properties }) => properties.headers.traceparent.split('-')[1])).toEqual(
      range(5).map(traceId),
    );
    expect(
      spans
        .getFinishedSpans()
        .some(({ instrumentationScope }) => instrumentationScope.name.includes('amqplib')),
    ).toBe(true);
  });
});
