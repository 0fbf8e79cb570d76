import { LIMITS } from '../core/limits.js';
import { listNames, quote } from '../core/text.js';
import { topicsOverlap } from '../core/topic.js';
import { broken, type Config, directOnlyOptions, type Rule } from './config.js';
import type { SinkConfig, SourceConfig } from './endpoint-schemas.js';
import { type HandlerConfig, isStateful, patternsOf, type WindowConfig } from './handler-schema.js';
import { checkNamedStates } from './named-state-rules.js';
import { invalidOptions } from './validate.js';

export interface NamedHandler {
  readonly name: string;
  readonly config: HandlerConfig;
}

/** Throws unless the handlers fit the sources, the sinks and each other. */
export function checkHandlers(handlers: readonly NamedHandler[], config: Config): void {
  const problems = handlers.flatMap((handler) => checkHandler(handler, config));
  for (const source of config.sources.values()) {
    const group = handlers.filter((handler) => handler.config.source === source.name);
    if (group.length === 0) {
      problems.push(
        `sources.${source.name}: has no handler. Add @StreamHandler({ source: ${quote(source.name)} }) ` +
          `to a method of a provider. Sources with a handler: ${listNames(new Set(handlers.map((it) => it.config.source)))}`,
      );
    }
    group.forEach((one, index) => {
      for (const other of group.slice(index + 1)) problems.push(...checkPair(one, other));
    });
  }
  problems.push(...(problems.length > 0 ? [] : checkNamedStates(handlers, config)));
  if (problems.length > 0) throw invalidOptions(problems);
}

export function isStaged(source: Pick<SourceConfig, 'guarantee'>, sink: SinkConfig): boolean {
  return source.guarantee === 'exactly-once' && sink.guarantee !== 'at-least-once';
}

/** Why the source cannot feed the sink, if it cannot. */
export function feedingProblem(
  source: Pick<SourceConfig, 'name' | 'guarantee'>,
  sink: SinkConfig,
): string | undefined {
  const exact = source.guarantee === 'exactly-once';
  const fed = `source ${quote(source.name)}`;
  const [directOnly] = directOnlyOptions(sink);
  return broken(`sinks.${sink.name}`, [
    [
      sink.guarantee === 'exactly-once' && !exact,
      `.guarantee = 'exactly-once': needs the same guarantee on ${fed}`,
    ],
    [
      exact && sink.exchange !== undefined && !sink.guarantee,
      `.guarantee: must be stated for an exchange fed by the exactly-once ${fed}. 'exactly-once' ` +
        `never repeats, but tries a refused output only every three minutes; 'at-least-once' may repeat, and tries again at once`,
    ],
    [
      isStaged(source, sink) && directOnly,
      `.${directOnly}: has no effect on an exactly-once sink. Set the sink's guarantee to 'at-least-once'`,
    ],
    [
      typeof sink.properties === 'object' && sink.properties.expiration && isStaged(source, sink),
      `.properties.expiration: the broker removes it on an exactly-once sink. Give the queue a ` +
        `TTL, or set the sink's guarantee to 'at-least-once'`,
    ],
  ])[0];
}

function checkHandler({ name, config: handler }: NamedHandler, config: Config): string[] {
  const source = config.sources.get(handler.source);
  if (!source) {
    return [
      `${name}.source = ${quote(handler.source)}: unknown source. Known: ${listNames(config.sources.keys())}`,
    ];
  }
  const stateful = isStateful(handler);
  const problems = broken(name, [
    [
      stateful && !source.guarantee,
      `: keeps state, so sources.${source.name}.guarantee must be stated. 'exactly-once' counts ` +
        `each message once; 'at-least-once' can count one twice after a crash`,
    ],
    [
      handler.transaction &&
        !(source.guarantee === 'exactly-once' && config.checkpoint.store?.outbox),
      `.transaction: needs a PostgresStore as checkpoint.store, and sources.${source.name}.guarantee = 'exactly-once'`,
    ],
    [
      handler.transaction && handler.window,
      '.transaction: cannot be combined with "window". Use ctx.onCommit()',
    ],
    [
      handler.retry.delayed && handler.retry.attempts === Infinity,
      '.retry.delayed: is never reached with unlimited attempts',
    ],
    [
      handler.retry.delayed && handler.window,
      ".retry.delayed: would make a key's later messages late for their window. Put the work in a next stage",
    ],
    [
      handler.retry.delayed && source.endOfStream,
      `.retry.delayed: cannot be combined with sources.${source.name}.endOfStream, which would end it while messages wait`,
    ],
    [
      handler.state?.migrate && !handler.state.version,
      '.state.migrate: never runs without "version"',
    ],
    [
      (handler.state ?? handler.onTimer) && !handler.key && !handler.window,
      '.key: is needed for state and timers',
    ],
    [
      source.prefetch && handler.batch && handler.batch.size > source.prefetch,
      `.batch.size = ${handler.batch?.size}: can never fill, since sources.${source.name}.prefetch ` +
        `is ${source.prefetch}. Raise the prefetch, or leave it out`,
    ],
    ...(handler.window ? windowRules(handler, handler.window) : []),
  ]);
  for (const [option, sinkName] of [
    ['sink', handler.sink],
    ['window.late', handler.window?.late],
  ]) {
    if (sinkName === undefined) continue;
    const sink = config.sinks.get(sinkName);
    const problem = sink
      ? feedingProblem(source, sink)
      : `${name}.${option} = ${quote(sinkName)}: unknown sink. Known: ${listNames(config.sinks.keys())}`;
    if (problem) problems.push(problem);
  }
  return problems;
}

function windowRules(handler: HandlerConfig, window: WindowConfig): Rule[] {
  const { size, slide, gap, calendar, time, grace } = window;
  return [
    [
      [size, gap, calendar].filter(Boolean).length !== 1,
      '.window: expected "size" (tumbling or sliding) or "gap" (session) or "calendar"',
    ],
    [window.timeZone && !calendar, '.window.timeZone: is used only with "calendar"'],
    [window.idle && !time, '.window.idle: is used only with "time"'],
    [window.migrate && !window.version, '.window.migrate: never runs without "version"'],
    [slide && !(size && slide <= size), '.window.slide: needs a "size" at least as large'],
    [
      size && slide && size / slide > LIMITS.windowsPerMessage,
      `.window.slide = ${slide}: puts a message in more than ${LIMITS.windowsPerMessage} windows`,
    ],
    [gap && !window.merge, '.window.merge: is needed, since a message can join two sessions'],
    [!gap && window.merge, '.window.merge: is used only with "gap"'],
    [
      time && grace === undefined,
      '.window.grace: must be stated with "time": how many milliseconds a message may trail the newest',
    ],
    [!time && (grace !== undefined || window.late), '.window: "grace" and "late" need "time"'],
    [
      handler.batch ??
        handler.onTimer ??
        (handler.state &&
          (!handler.state.name ||
            handler.state.initial !== undefined ||
            handler.state.ttl ||
            handler.state.version)),
      '.window: cannot be combined with "batch", "state" or "onTimer". Put those in a next stage',
    ],
    [
      handler.concurrency > 1,
      '.concurrency: a window reads messages in order, to tell which are late. Use "partitions"',
    ],
  ];
}

function checkPair(one: NamedHandler, other: NamedHandler): string[] {
  const [a, b] = [one.config, other.config];
  const [left, right] = [patternsOf(a) ?? ['#'], patternsOf(b) ?? ['#']];
  const overlap = left.find((pattern) => right.some((it) => topicsOverlap(pattern, it)));
  return broken(`${one.name} and ${other.name} share source ${quote(a.source)}`, [
    [
      overlap !== undefined,
      `, and a message can match both (${listNames(left)} and ${listNames(right)}). Give each its own "match"`,
    ],
    [
      a.concurrency !== b.concurrency,
      `, so they need the same concurrency, not ${a.concurrency} and ${b.concurrency}`,
    ],
    [
      a.state && b.state && a.state.name !== b.state.name,
      ' and its state, so they need the same state.name',
    ],
    [
      a.state && b.state && a.state.version !== b.state.version,
      ' and its state, so they need the same state.version',
    ],
    [!a.transaction !== !b.transaction, ', so both or neither must have "transaction"'],
    [a.window ?? b.window, ', but a window needs a source of its own'],
    [a.onTimer && b.onTimer, ' and its timers, so only one can have "onTimer"'],
  ]);
}
