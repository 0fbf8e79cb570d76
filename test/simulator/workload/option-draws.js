// A scenario's options are one flat object, keyed by path. Paths outside the library's schemas describe its
// surroundings: `broker`, `store`, `deployment`, `producer` and `job`. A value such as 'getKey()' names a callback.
import { SCHEMA_OPTIONS } from './option-paths.js';

const EXACTLY_ONCE = { 'source.guarantee': 'exactly-once' };
const KEYED = { 'handler.key': 'getKey()' };
const STATEFUL = { ...KEYED, 'handler.state.initial': 'createState()' };
const WINDOWED = {
  'handler.window.initial': 'createAggregate()',
  'handler.window.add': 'addToWindow()',
};
const EVENT_TIME = { 'handler.window.time': 'getEventTime()', 'handler.window.grace': 2000 };
const SESSIONS = { 'handler.window.gap': 4000, 'handler.window.merge': 'mergeWindows()' };
const BOUNDED = { 'x-max-length': 5, 'x-overflow': 'reject-publish' };

/** With `probability`, one of the `choices` is added to the options. Each choice sets one or more paths. */
function drawGroup(probability, choices) {
  return { probability, choices };
}

/** Without `values`, the choices are the values of the option's enum. */
function drawOption(probability, path, values = SCHEMA_OPTIONS.get(path)) {
  return drawGroup(
    probability,
    values.map((value) => ({ [path]: value })),
  );
}

/** Marks a draw whose option a deploy may change, as the manual allows. `deployWeight` is higher for one that changes stored data. */
function allowInDeploy(draw, deployWeight = 1) {
  return { ...draw, deployWeight };
}

function createRateLimit(max, duration) {
  return { 'handler.rateLimit.max': max, 'handler.rateLimit.duration': duration };
}

/** They are tried in this order. One whose result the library or `isSupported` rejects is skipped. */
export const OPTION_DRAWS = [
  drawOption(0.6, 'store.kind', ['postgres']),
  drawOption(0.55, 'deployment.replicaCount', [2, 2, 3, 4]),
  drawOption(0.4, 'broker.defaultQueueType', ['quorum']),
  drawOption(0.5, 'broker.latencyMs', [0.1, 2, 10]),
  drawOption(0.5, 'store.latencyMs', [0.1, 2, 10]),
  drawOption(0.3, 'postgres.lease', [1000, 15_000]),
  drawOption(0.85, 'connection.heartbeat', [1, 2, 5]),
  drawOption(0.1, 'connection.connectTimeout', [2000]),
  drawOption(0.05, 'connection.channelMax', [8]),
  drawOption(0.4, 'connection.streamPort', [5552]),

  drawOption(0.95, 'source.guarantee'),
  drawGroup(0.65, [EXACTLY_ONCE]),
  drawOption(0.6, 'source.declare.type'),
  drawGroup(0.08, [
    { 'source.declare.arguments': { 'x-single-active-consumer': true } },
    { 'source.declare.type': 'quorum', 'source.declare.arguments': { 'x-delivery-limit': 5 } },
  ]),
  drawOption(0.25, 'source.partitions', [1, 2, 3]),
  drawOption(0.3, 'source.stream.from', [...SCHEMA_OPTIONS.get('source.stream.from'), 0]),
  drawOption(0.3, 'source.stream.reader', ['reader']),
  drawOption(0.3, 'source.stream.onGap'),
  drawGroup(0.35, [
    { 'broker.policy': { expires: 7000 } },
    { 'broker.policy': { expires: 7000 } },
    { 'broker.policy': { overflow: 'reject-publish' } },
    { 'broker.policy': { 'delivery-limit': 6 } },
    { 'broker.policy': { 'delivery-limit': 8 } },
    { 'broker.policy': { 'delivery-limit': 5 }, 'source.deliveryLimit': 5 },
  ]),
  drawOption(0.2, 'source.dedup.id', [...SCHEMA_OPTIONS.get('source.dedup.id'), 'getId()']),
  drawOption(0.25, 'source.dedup.retention', [1000, 5000]),
  drawOption(0.15, 'source.dedup.onConflict'),
  drawOption(0.1, 'source.deadLetter.queue', ['failed.dead-letter']),
  drawOption(0.1, 'source.deadLetter.declare.type', ['classic', 'quorum']),
  drawOption(0.04, 'source.endOfStream', ['isEndMarker()']),

  drawGroup(0.18, [
    { ...WINDOWED, ...KEYED, 'handler.window.size': 4000 },
    { ...WINDOWED, ...KEYED, ...SESSIONS },
    { ...WINDOWED, ...EVENT_TIME, 'handler.window.size': 4000 },
    { ...WINDOWED, ...KEYED, ...EVENT_TIME, 'handler.window.size': 4000 },
    { ...WINDOWED, ...KEYED, ...EVENT_TIME, ...SESSIONS },
    { ...WINDOWED, ...KEYED, ...EVENT_TIME, 'handler.window.calendar': 'day' },
  ]),
  drawOption(0.3, 'handler.window.slide', [1000, 2000]),
  drawOption(0.7, 'handler.window.calendar'),
  drawOption(0.6, 'handler.window.timeZone', ['America/New_York', 'Asia/Kolkata']),
  drawOption(0.4, 'handler.window.grace', [0, 10_000]),
  drawOption(0.3, 'handler.window.idle', [1000]),
  drawOption(0.3, 'handler.window.late', ['late']),
  drawOption(0.2, 'handler.window.maxAhead', [60_000]),
  drawGroup(0.45, [KEYED, STATEFUL, STATEFUL]),
  drawGroup(0.15, [{ ...KEYED, 'handler.onTimer': 'handleTimer' }]),
  drawOption(0.2, 'handler.state.ttl', [2000, 86_400_000]),
  drawGroup(0.2, [{ 'handler.state.name': 'totals', 'job.join': true }]),
  drawOption(0.15, 'job.lookup', ['table', 'partitioned table']),
  drawOption(0.25, 'handler.transaction', [true]),
  drawOption(0.15, 'job.onCommit', [true]),
  drawOption(0.4, 'job.outputStyle', ['return', 'generator', 'send']),
  drawOption(0.2, 'job.downstream', [true]),
  drawOption(0.4, 'producer.kind', ['upstream', 'send', 'outbox', 'outbox']),
  drawOption(0.25, 'producer.pack', [true]),
  drawGroup(0.15, [
    {
      'source.bindings.exchange': 'events',
      'source.bindings.type': 'topic',
      'source.bindings.routingKey': 'event.*',
    },
  ]),
  drawOption(0.6, 'handler.match', ['event.even']),

  drawOption(0.5, 'sink.declare.type', ['classic', 'quorum', 'stream']),
  drawGroup(0.15, [
    { 'sink.declare.arguments': BOUNDED },
    { 'sink.maxLength': 5 },
    {
      ...{ 'sink.exchange': 'results', 'sink.declare.type': 'direct' },
      ...{ 'sink.routingKey': 'result', 'sink.guarantee': 'at-least-once' },
    },
    {
      ...{ 'sink.exchange': 'results', 'sink.declare.type': 'topic' },
      ...{ 'sink.routingKey': 'result', 'sink.guarantee': 'exactly-once' },
    },
  ]),
  drawOption(0.4, 'job.unreadSink', [true]),
  drawGroup(0.15, [{ 'sink.partitions.count': 2, 'sink.partitions.key': 'getKey()' }]),
  allowInDeploy(drawOption(0.35, 'sink.guarantee')),
  allowInDeploy(drawOption(0.2, 'sink.pack', [true])),
  drawOption(0.1, 'sink.onUnroutable'),
  drawOption(0.1, 'sink.parkAfter', [1000]),
  drawOption(0.05, 'sink.logFailuresOnly', [true]),
  drawOption(0.1, 'sink.sendTimeout', [2000]),

  allowInDeploy(drawOption(0.45, 'handler.concurrency', [2, 4, 16])),
  allowInDeploy(drawOption(0.3, 'source.prefetch', [1, 3, 10, 100])),
  allowInDeploy(drawOption(0.2, 'handler.batch.size', [2, 8])),
  drawOption(0.4, 'handler.batch.maxWait', [0, 1000]),
  allowInDeploy(drawOption(0.4, 'handler.retry.attempts', [1, 2, 5, Infinity])),
  drawOption(0.3, 'handler.retry.delay', [0, 20, 1000]),
  drawOption(0.4, 'handler.retry.maxDelay', [500, 2000]),
  allowInDeploy(drawOption(0.3, 'handler.retry.delayed', [[500], [1000, 3000], [8000], [8000]]), 5),
  allowInDeploy(drawOption(0.8, 'handler.timeout', [1000, 2000, 5000, Infinity])),
  allowInDeploy(drawGroup(0.12, [createRateLimit(10, 1000), createRateLimit(3, 200)])),
  drawGroup(0.015, [
    createRateLimit(10, 125_000),
    { ...createRateLimit(10, 125_000), 'producer.pack': true },
  ]),
  allowInDeploy(drawOption(0.15, 'source.deadLetter.guarantee')),
  allowInDeploy(drawOption(0.05, 'handler.state.name', ['totals'])),
  allowInDeploy(drawOption(0.1, 'job.tableVersion', [1]), 20),
  allowInDeploy(
    drawGroup(0.1, [{ 'handler.state.version': 1, 'handler.state.migrate': 'migrateValue()' }]),
    3,
  ),
  allowInDeploy(
    drawGroup(0.1, [{ 'handler.window.version': 1, 'handler.window.migrate': 'migrateValue()' }]),
    3,
  ),
  allowInDeploy(drawOption(0.3, 'module.checkpoint.interval', [1, 1000])),
  drawOption(0.3, 'module.shutdown.timeout', [0, 500]),
  drawOption(0.1, 'module.startup.timeout', [5000]),
  drawOption(0.15, 'module.startup.background', [true]),
];

const ADDRESSING = 'It only decides how the RabbitMQ adapter reaches the broker';
const TOPOLOGY = 'The workload sets it, to connect its sources, handlers and sinks';
const ENCODING = 'It is a pure function of one message, which the property tests cover';
const CHANNEL_HOOK = 'It needs a real amqplib channel';
const DATABASE_CLIENT = 'It only decides how the store reaches PostgreSQL, or its SQL';
const DECLARATION = 'The library passes it to the broker, and does not act on it';

function listReasons(reason, paths) {
  return Object.fromEntries(paths.map((path) => [path, reason]));
}

/** The options of the schemas that no scenario draws, each with its reason. */
export const UNDRAWN_OPTIONS = {
  ...listReasons(
    ADDRESSING,
    'url host port vhost username password tls auth frameMax name connect'
      .split(' ')
      .map((name) => `connection.${name}`),
  ),
  ...listReasons(TOPOLOGY, ['source.queue', 'sink.queue', 'handler.source', 'handler.sink']),
  ...listReasons('The model rolls transactions back at random instead', [
    'handler.transaction.isolationLevel',
  ]),
  ...listReasons('The model has one broker', [
    'module.connections',
    'source.connection',
    'sink.connection',
  ]),
  ...listReasons(ENCODING, ['source.codec', 'sink.codec', 'sink.pattern', 'sink.properties']),
  ...listReasons(CHANNEL_HOOK, [
    'source.setupTopology',
    'source.setupChannel',
    'sink.setupTopology',
    'sink.setupChannel',
  ]),
  ...listReasons(
    DATABASE_CLIENT,
    ['connectionString', 'database', 'pool', 'schema', 'migrate'].map((name) => `postgres.${name}`),
  ),
  ...listReasons(DECLARATION, ['source.bindings.arguments', 'source.deadLetter.declare.arguments']),
  ...listReasons('A queue that is not durable loses its messages in a restart by definition', [
    'source.declare.durable',
    'source.deadLetter.declare.durable',
    'sink.declare.durable',
  ]),
  ...listReasons('Nest reads it, above the runtime that is simulated', [
    'module.inheritAppConfig',
    'module.remoteAdmin.secret',
  ]),
  ...listReasons('It stops the replica from running handlers', ['module.consume', 'module.idle']),
  'module.checkpoint.store': 'It is drawn as store.kind',
  'module.checkpoint.acceptFreshStore': 'It gives up the guarantees that are checked',
  'sink.onReturn': 'It only observes a failed publish',
};
