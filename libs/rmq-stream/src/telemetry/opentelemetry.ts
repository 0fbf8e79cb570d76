import type * as Api from '@opentelemetry/api';
import type { Delivery } from '../core/broker.js';
import type { MessageHeaders } from '../core/message.js';
import type { Counts, HandlerSpan, Telemetry } from '../core/telemetry.js';
import { describe } from '../core/text.js';

const SCOPE = 'nestjs-rmq-stream';
/** The boundaries that the messaging conventions advise, in seconds. */
const BUCKETS = [0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10];

const COUNTERS: readonly (readonly [keyof Counts, string, string])[] = [
  ['received', 'messaging.client.consumed.messages', 'Messages delivered to the app'],
  [
    'published',
    'messaging.client.sent.messages',
    'Outputs and dead letters that the broker confirmed',
  ],
  ['duplicates', 'rmq_stream.duplicates', 'Repeats that were dropped'],
  ['retries', 'rmq_stream.retries', 'Attempts after the first'],
  ['deadLetters', 'rmq_stream.dead_letters', 'Messages and outputs that became dead letters'],
];

export interface Observed {
  readonly queue: string;
  readonly counts: Counts;
}

function attributesOf(queue: string, operation: string): Api.Attributes {
  return {
    'messaging.system': 'rabbitmq',
    'messaging.destination.name': queue,
    'messaging.operation.name': operation,
  };
}

/** Gives nothing unless `@opentelemetry/api` is installed and an SDK has been registered. */
export async function startTelemetry(
  sources: readonly Observed[],
  outbox: () => { backlog: number; oldestMs: number } | undefined,
  stopped: AbortSignal,
): Promise<Telemetry | undefined> {
  const api = await import('@opentelemetry/api').catch(() => undefined);
  if (!api) return undefined;
  const meter = api.metrics.getMeter(SCOPE);
  const tracer = api.trace.getTracer(SCOPE);
  const measures = meter !== api.createNoopMeter();
  // Only an SDK makes up a valid span context. This span is never ended, so it is never exported.
  const traces = api.isSpanContextValid(tracer.startSpan('probe', { root: true }).spanContext());
  if (!measures && !traces) return undefined;

  // Counters are read from the totals when they are collected, which costs the messages nothing.
  for (const [field, name, description] of COUNTERS) {
    const counter = meter.createObservableCounter(name, { description, unit: '{message}' });
    const observe: Api.ObservableCallback = (result) => {
      for (const { queue, counts } of sources) {
        const attributes =
          field === 'published'
            ? {
                'messaging.system': 'rabbitmq',
                'messaging.operation.name': 'send',
                'rmq_stream.source.queue': queue,
              }
            : attributesOf(queue, 'process');
        result.observe(counts[field], attributes);
      }
    };
    counter.addCallback(observe);
    stopped.addEventListener('abort', () => counter.removeCallback(observe));
  }
  const backlog = meter.createObservableGauge('rmq_stream.outbox.backlog', {
    description: 'Rows of sendOnCommit() that wait',
    unit: '{message}',
  });
  const age = meter.createObservableGauge('rmq_stream.outbox.age', {
    description: 'How long the oldest has waited',
    unit: 's',
  });
  const observeOutbox: Api.BatchObservableCallback = (result) => {
    const status = outbox();
    if (status) result.observe(backlog, status.backlog);
    if (status) result.observe(age, status.oldestMs / 1000);
  };
  meter.addBatchObservableCallback(observeOutbox, [backlog, age]);
  stopped.addEventListener('abort', () =>
    meter.removeBatchObservableCallback(observeOutbox, [backlog, age]),
  );
  const seconds = (name: string, description: string): Api.Histogram =>
    meter.createHistogram(name, {
      description,
      unit: 's',
      advice: { explicitBucketBoundaries: BUCKETS },
    });
  const handlerTime = seconds('messaging.process.duration', 'Duration of one attempt of a handler');
  const checkpointTime = seconds(
    'rmq_stream.checkpoint.duration',
    'Time from sealing to acknowledging',
  );

  const headersOf = (context: Api.Context): MessageHeaders => {
    const headers: MessageHeaders = {};
    api.propagation.inject(context, headers);
    return headers;
  };
  const textHeaders: Api.TextMapGetter<MessageHeaders> = {
    keys: Object.keys,
    // Some clients send header text as bytes.
    get(headers, name) {
      const value = headers[name];
      return typeof value === 'string' || Buffer.isBuffer(value) ? value.toString() : undefined;
    },
  };

  return {
    startHandler(queue, { body, envelope, properties }): HandlerSpan {
      const { headers = {} } = properties;
      const startedAt = performance.now();
      const attributes = attributesOf(queue, 'process');
      // From the root: whatever is active belongs to some other message.
      const parent = traces
        ? api.propagation.extract(api.ROOT_CONTEXT, headers, textHeaders)
        : undefined;
      const options = {
        kind: api.SpanKind.CONSUMER,
        attributes: {
          ...attributes,
          'messaging.operation.type': 'process',
          'messaging.message.id': properties.messageId,
          'messaging.message.conversation_id': properties.correlationId,
          'messaging.message.body.size': body.length,
          'messaging.rabbitmq.destination.routing_key': envelope.routingKey || undefined,
          'messaging.rabbitmq.message.delivery_tag': (envelope as Partial<Delivery['fields']>)
            .deliveryTag,
        },
      };
      const span = parent && tracer.startSpan(`process ${queue}`, options, parent);
      const context = span && api.trace.setSpan(parent, span);
      return {
        headers: context && headersOf(context),
        run: (work) => (context ? api.context.with(context, work) : work()),
        end(failure) {
          if (failure) {
            attributes['error.type'] = failure.reason;
            span?.setAttribute('error.type', failure.reason);
            span?.setStatus({ code: api.SpanStatusCode.ERROR, message: describe(failure.error) });
          }
          span?.end();
          handlerTime.record((performance.now() - startedAt) / 1000, attributes);
        },
      };
    },
    checkpointTook: (queue, ms) =>
      checkpointTime.record(ms / 1000, attributesOf(queue, 'checkpoint')),
    activeHeaders: () => (traces ? headersOf(api.context.active()) : undefined),
  };
}
