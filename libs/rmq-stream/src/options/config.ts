import { names } from '../core/names.js';
import { checkProperties } from '../core/properties.js';
import { describe, listNames, quote } from '../core/text.js';
import type { ConnectionConfig } from './connection-schema.js';
import { DEFAULT_CONNECTION, type SinkConfig, type SourceConfig } from './endpoint-schemas.js';
import { featureSchema, moduleSchema, type ModuleSettings } from './module-schema.js';
import { invalidOptions, validate } from './validate.js';

export interface Config extends ModuleSettings {
  readonly connections: ReadonlyMap<string, ConnectionConfig>;
  readonly sources: ReadonlyMap<string, SourceConfig>;
  readonly sinks: ReadonlyMap<string, SinkConfig>;
}

/** A condition that is wrong when it is truthy, and what to say then. */
export type Rule = readonly [broken: unknown, problem: string];

export function broken(path: string, rules: readonly Rule[]): string[] {
  return rules.filter(([isBroken]) => isBroken).map(([, problem]) => `${path}${problem}`);
}

/** Validates the options of `forRoot` and every `forFeature`, and merges them. */
export function resolveConfig(options: unknown, features: readonly unknown[]): Config {
  const root = validate(moduleSchema, options, '');
  const connections = new Map(Object.entries(root.connections));
  const sources = new Map<string, SourceConfig>();
  const sinks = new Map<string, SinkConfig>();
  const problems: string[] = [];
  const add = <T>(kind: string, map: Map<string, T>, name: string, value: T): void => {
    if (map.has(name)) problems.push(`${kind}.${name}: this name is registered twice`);
    map.set(name, value);
  };

  if (root.connection) add('connections', connections, DEFAULT_CONNECTION, root.connection);
  for (const part of [root, ...features.map((it) => validate(featureSchema, it, ''))]) {
    for (const [name, source] of Object.entries(part.sources)) {
      const stream =
        source.stream ??
        (isStream(source.declare) ? ({ from: 'first', onGap: 'stop' } as const) : undefined);
      add('sources', sources, name, { ...source, name, queue: source.queue ?? name, stream });
    }
    for (const [name, sink] of Object.entries(part.sinks)) {
      const queue = sink.queue ?? (sink.exchange === undefined ? name : undefined);
      const streamed =
        queue !== undefined &&
        isStream(sink.declare) &&
        !!connections.get(sink.connection)?.streamPort;
      add('sinks', sinks, name, { ...sink, name, queue, streamed });
    }
  }

  const config: Config = { ...root, connections, sources, sinks };
  for (const source of sources.values()) problems.push(...checkSource(source, config));
  for (const sink of sinks.values()) problems.push(...checkSink(sink, config));
  if (problems.length > 0) throw invalidOptions(problems);
  return config;
}

export function deadLetterQueueOf(source: SourceConfig): string {
  return (
    source.deadLetter.queue ?? names.deadLetter(names.scope(source.queue, source.stream?.reader))
  );
}

/** Whether the two would go by one name in the store. */
export function isNamesake(one: SourceConfig, other: SourceConfig): boolean {
  return one.queue === other.queue && one.stream?.reader === other.stream?.reader;
}

function isStream(declare: SinkConfig['declare']): boolean {
  return !!declare && (declare.type ?? declare.arguments?.['x-queue-type']) === 'stream';
}

function connectionRule({ connection }: SourceConfig | SinkConfig, config: Config): Rule {
  return [
    !config.connections.has(connection) && !config.idle,
    config.connections.size === 0
      ? ': there is no connection. Pass "connection" to forRoot()'
      : `.connection = ${quote(connection)}: unknown. Known: ${listNames(config.connections.keys())}`,
  ];
}

function checkSource(source: SourceConfig, config: Config): string[] {
  const exact = source.guarantee === 'exactly-once';
  const twin = [...config.sources.values()].find(
    (other) => isNamesake(other, source) && other.connection === source.connection,
  );
  return broken(`sources.${source.name}`, [
    connectionRule(source, config),
    [
      twin !== source,
      `.queue = ${quote(source.queue)}: source ${quote(twin?.name ?? '')} reads a queue of this name too. ` +
        'Use one source, and "match" for several handlers',
    ],
    [source.dedup && !exact, `.dedup: is used only with guarantee: 'exactly-once'`],
    [
      source.deadLetter.guarantee === 'exactly-once' && !exact,
      `.deadLetter.guarantee = 'exactly-once': needs the same guarantee on the source`,
    ],
    [
      isStream(source.deadLetter.declare),
      '.deadLetter.declare: a replay cannot take letters from a stream',
    ],
    [deadLetterQueueOf(source) === source.queue, '.deadLetter.queue: is the source queue itself'],
    [typeof source.codec === 'object' && !source.codec.decode, '.codec: has no decode()'],
    [
      source.partitions && source.bindings.length,
      '.bindings: would copy each message to every partition. Feed them from a sink with "partitions"',
    ],
    [source.partitions && source.endOfStream, '.endOfStream: cannot end several partitions'],
    [
      source.stream && source.guarantee === 'none',
      `.guarantee = 'none': a stream's offset is always checkpointed. Use 'at-least-once'`,
    ],
  ]);
}

/** The options that act on a direct publish, which a staged sink does not make. */
export function directOnlyOptions(sink: SinkConfig): string[] {
  const options = ['parkAfter', 'onReturn', 'logFailuresOnly'] as const;
  return options.filter((name) => sink[name] !== undefined && sink[name] !== false);
}

function checkSink(sink: SinkConfig, config: Config): string[] {
  const type = sink.declare ? sink.declare.type : undefined;
  const toExchange = sink.exchange !== undefined;
  const isQueueType = type === 'classic' || type === 'quorum' || type === 'stream';
  const problems = broken(`sinks.${sink.name}`, [
    connectionRule(sink, config),
    [toExchange && sink.queue, ': give "queue" or "exchange", not both'],
    [!toExchange && sink.routingKey !== undefined, '.routingKey: is used only with "exchange"'],
    [toExchange && sink.maxLength, '.maxLength: is used only with "queue"'],
    [toExchange && sink.partitions, '.partitions: is used only with "queue"'],
    [
      toExchange && sink.declare && (!type || isQueueType),
      `.declare.type = ${type}: expected "direct", "fanout", "topic" or "headers" for an exchange`,
    ],
    [
      !toExchange && type && !isQueueType,
      `.declare.type = ${type}: expected "classic", "quorum" or "stream" for a queue`,
    ],
    [typeof sink.codec === 'object' && !sink.codec.encode, '.codec: has no encode()'],
    [sink.codec === 'nest' && sink.pattern === undefined, `.pattern: is needed with codec: 'nest'`],
    [
      sink.codec !== 'nest' && sink.pattern !== undefined,
      `.pattern: is used only with codec: 'nest'`,
    ],
    [sink.pack && type === 'headers', '.pack: hides the headers that this exchange routes by'],
    [
      sink.parkAfter !== undefined && (sink.onUnroutable === 'drop' || sink.logFailuresOnly),
      '.parkAfter: is never reached, since this sink drops unroutable outputs',
    ],
  ]);
  try {
    if (typeof sink.properties === 'object') checkProperties(sink.properties);
  } catch (error) {
    problems.push(`sinks.${sink.name}.properties: ${describe(error)}`);
  }
  return problems;
}
