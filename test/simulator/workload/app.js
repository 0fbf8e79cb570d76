// The simulated app:
//
//   [upstream] -> input -> main handler -> output -> [downstream] -> [final]
//                [joined] ---^   ^--- [table]
import { handlerSchema, resolveConfig, validate } from '../library.js';

export const TABLE_STATE = 'table';
const TABLE_PARTITION_COUNT = 2;

const PURE_CALLBACKS = {
  'getKey()': ({ key }) => key,
  'getId()': ({ correlationId }) => correlationId,
  'getEventTime()': ({ eventTimeMs }) => eventTimeMs,
  'isEndMarker()': ({ isEndMarker }) => isEndMarker === true,
  'mergeWindows()': (earlier, later) => ({ ...earlier, ids: [...earlier.ids, ...later.ids] }),
  'migrateValue()': (old, fromVersion) => ({ ...old, version: old.version + 1 + fromVersion }),
};

/** Turns the paths that start with `section` into a nested object. */
function expandSection(options, section, callbacks) {
  const root = {};
  for (const [path, value] of Object.entries(options)) {
    const [first, ...names] = path.split('.');
    if (first === section) {
      const parent = names.slice(0, -1).reduce((object, name) => (object[name] ??= {}), root);
      parent[names.at(-1)] = callbacks[value] ?? value;
    }
  }
  return root;
}

export function getTablePartitionCount(options) {
  return options['job.lookup'] === 'partitioned table' ? TABLE_PARTITION_COUNT : undefined;
}

function createEndpoints(options, callbacks) {
  const { bindings, ...source } = expandSection(options, 'source', callbacks);
  const { sendTimeout, ...sink } = expandSection(options, 'sink', callbacks);
  const { declare, partitions, deliveryLimit } = source;
  const guarantee = source.guarantee === 'exactly-once' ? 'exactly-once' : 'at-least-once';
  const sources = { main: { ...source, queue: 'input', bindings: bindings && [bindings] } };
  const sinks = { output: { ...sink, queue: sink.exchange ? undefined : 'output' } };
  if (options['job.join']) {
    sources.joined = { ...source, deadLetter: { ...source.deadLetter, queue: undefined } };
  }
  if (options['job.lookup']) {
    const tablePartitions = getTablePartitionCount(options);
    sources.table = { guarantee: 'exactly-once', partitions: tablePartitions, deliveryLimit };
  }
  if (options['producer.kind']) {
    sinks.input = {
      declare,
      sendTimeout,
      pack: options['producer.pack'],
      partitions: partitions && { count: partitions, key: callbacks['getKey()'] },
    };
  }
  if (options['producer.kind'] === 'upstream') {
    sources.upstream = {
      guarantee,
      deliveryLimit,
      dedup: source.dedup && { onConflict: 'handle' },
    };
  }
  if (options['job.downstream']) {
    sources.downstream = {
      guarantee,
      deliveryLimit,
      dedup: guarantee === 'exactly-once' ? {} : undefined,
      queue: 'output',
      declare: sink.exchange ? undefined : sink.declare,
      partitions: sink.partitions?.count,
    };
    sinks.final = {};
  }
  if (options['handler.window.late']) {
    sinks.late = {};
  }
  return { sources, sinks };
}

function listHandlerOptions(options, sources, callbacks) {
  const main = { ...expandSection(options, 'handler', callbacks), source: 'main', sink: 'output' };
  const version = options['job.tableVersion'];
  const handlers = {
    main,
    odd: main.match && { ...main, match: 'event.odd' },
    joined: sources.joined && {
      ...main,
      source: 'joined',
      sink: main.window ? undefined : 'output',
      match: undefined,
      onTimer: undefined,
    },
    table: sources.table && {
      source: 'table',
      key: callbacks['getKey()'],
      state: { name: TABLE_STATE, version, migrate: version && callbacks['migrateValue()'] },
    },
    upstream: sources.upstream && { source: 'upstream', sink: 'input' },
    downstream: sources.downstream && { source: 'downstream', sink: 'final' },
  };
  return Object.entries(handlers).filter(([, handlerOptions]) => handlerOptions);
}

/**
 * Returns the validated `config` and the `handlers` for `Runtime`. `code` is the app's `HandlerCode`,
 * or `undefined` if they are only to be checked.
 */
export function createApp(options, store, code) {
  const createValue = (version = 0) => ({ version, ids: [] });
  const callbacks = {
    __proto__: null,
    ...PURE_CALLBACKS,
    'createState()': () => createValue(options['handler.state.version']),
    'createAggregate()': () => createValue(options['handler.window.version']),
    'addToWindow()': (aggregate, value) => code.addToWindow(aggregate, value),
  };
  const { sources, sinks } = createEndpoints(options, callbacks);
  const settings = expandSection(options, 'module', callbacks);
  const config = resolveConfig(
    {
      ...settings,
      connection: { host: 'simulated', ...expandSection(options, 'connection', callbacks) },
      checkpoint: { ...settings.checkpoint, store },
      sources,
      sinks,
    },
    [],
  );
  const handlers = listHandlerOptions(options, sources, callbacks).map(
    ([name, handlerOptions]) => ({
      name,
      config: validate(handlerSchema, handlerOptions, name),
      call: (value, context) => code.callHandler(name, value, context),
      onTimer: handlerOptions.onTimer && ((timer, context) => code.handleTimer(timer, context)),
    }),
  );
  return { config, handlers };
}
