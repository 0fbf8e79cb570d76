import { type Decoder, decoderOf } from '../codecs/codecs.js';
import type { StreamContext } from '../core/context.js';
import { RmqStreamError } from '../core/errors.js';
import { DEAD_LETTER_SINK, type Destination, ownQueue } from '../core/message.js';
import { listNames, quote } from '../core/text.js';
import { topicMatcher } from '../core/topic.js';
import { type Config, deadLetterQueueOf } from '../options/config.js';
import type { SinkConfig, SourceConfig } from '../options/endpoint-schemas.js';
import { feedingProblem, isStaged } from '../options/handler-rules.js';
import { type HandlerConfig, isStateful, patternsOf } from '../options/handler-schema.js';
import { windowOwnerOf } from '../options/named-state-rules.js';
import { Route } from '../output/route.js';
import { initialFactory } from '../state/storable.js';
import type { StatePolicy } from '../state/transaction.js';
import { Windows } from '../state/windows.js';
import type { InputRecord } from './record.js';

export type Method = (value: unknown, context: StreamContext | StreamContext[]) => unknown;

/** A `@StreamHandler` method, bound and with its enhancers. */
export interface HandlerDefinition {
  readonly name: string;
  readonly config: HandlerConfig;
  readonly call: Method;
  readonly onTimer?: Method;
}

export interface Handler extends HandlerDefinition {
  readonly policy: StatePolicy;
  readonly matches: (subject: string) => boolean;
}

/** The routes of `RmqSink.send()` in a handler. They are one route unless `route` is staged. */
export interface SendRoutes {
  /** The route of `ctx.emit`, or `unstagedRoute` if `ctx.emit` refuses the sink. */
  readonly route: Route;
  readonly unstagedRoute: Route;
}

/** A rate-limited source holds about this many milliseconds of calls. */
const RATE_HELD = 5000;

/** What a source's options and handlers come to, worked out once. */
export class Plan {
  readonly handlers: readonly Handler[];
  readonly decode: Decoder;
  readonly concurrency: number;
  readonly batchSize: number;
  readonly transactional: boolean;
  /** How many records the source should hold, however slow its handlers are. */
  readonly leastHeld: number;
  readonly stateful: boolean;
  /** Whether keyed messages wait in the store for a delayed retry. */
  readonly waitsInStore: boolean;
  /** The delays that other messages wait out in the broker. */
  readonly delays: readonly number[];
  /** The most records to hold, so that rate limits do not keep them for long. */
  readonly mostHeld: number;
  readonly windows: Windows | undefined;
  /** The name under which it shares its state with other sources, and with `ctx.lookup`. */
  readonly stateName: string | undefined;
  /** Its own handlers, and those of the sources that share its state. */
  readonly sharers: readonly Handler[];
  /** The handler that fired timers or closed windows go to. */
  readonly timerHandler: Handler;
  readonly dedups: boolean;
  readonly needsStore: boolean;
  /** Whether replicas on a shared store can consume the queue side by side. */
  readonly competes: boolean;
  /** Whether a message must be decoded before it can be scheduled. */
  readonly decodesEarly: boolean;
  readonly deadLetters: Destination;
  /** The staged destinations that are set up at start. Others are, when they get an output. */
  readonly expected: readonly Destination[];
  private readonly routes = new Map<string, Route | string>();
  private readonly sendRoutes = new Map<string, SendRoutes>();

  constructor(
    readonly source: SourceConfig,
    sharers: readonly Handler[],
    config: Config,
  ) {
    this.sharers = sharers;
    this.handlers = sharers.filter((it) => it.config.source === source.name);
    const configs = this.handlers.map((it) => it.config);
    this.stateName = configs.find(({ state }) => state)?.state!.name;
    const exact = source.guarantee === 'exactly-once';
    this.decode = decoderOf(source);
    this.concurrency = configs[0]!.concurrency;
    this.batchSize = Math.max(...configs.map(({ batch }) => batch?.size ?? 1));
    this.transactional = configs[0]!.transaction !== false;
    const parallel = this.concurrency * this.batchSize;
    // A slow key's messages wait in the prefetch, and must leave room for those of other keys.
    const keyed = parallel > 1 && configs.some(({ key }) => key);
    this.leastHeld = Math.max(2 * parallel, keyed ? Math.min(32 * parallel, 256) : 0);
    this.waitsInStore = sharers.some(({ config: { key, retry } }) => retry.delayed && key);
    this.delays = [
      ...new Set(configs.flatMap(({ key, retry }) => (key ? [] : (retry.delayed ?? [])))),
    ];
    this.stateful = this.waitsInStore || configs.some(isStateful);
    const rates = configs.map(({ rateLimit: it, batch }) =>
      it ? Math.ceil((RATE_HELD * it.max) / it.duration) * (batch?.size ?? 1) : Infinity,
    );
    this.mostHeld = Math.min(...rates);
    this.windows = configs[0]!.window && new Windows(configs[0]!.window);
    this.timerHandler =
      sharers.find((it) => it.onTimer) ?? (this.windows ? windowOwnerOf(sharers) : sharers[0]!);
    this.dedups = exact && (!source.stream || source.dedup !== undefined);
    this.competes = !this.stateful && !source.stream && !source.partitions;
    this.needsStore = exact || !this.competes;
    this.decodesEarly =
      configs.some(({ key, match }) => key ?? match) ||
      typeof source.dedup?.id === 'function' ||
      source.endOfStream !== undefined;

    for (const sink of config.sinks.values()) {
      const isStagedSink = isStaged(source, sink);
      const problem = feedingProblem(source, sink);
      const unstagedRoute = new Route(sink, false, exact);
      const route = isStagedSink && !problem ? new Route(sink, true, exact) : unstagedRoute;
      this.routes.set(sink.name, problem ?? route);
      this.sendRoutes.set(sink.name, { route, unstagedRoute });
    }
    const named = configs.flatMap(({ sink }) =>
      sink === undefined ? [] : this.route(sink).destination,
    );
    const followsSinks = exact && (named.length === 0 || named.some(({ staged }) => staged));
    const { guarantee } = source.deadLetter;
    const staged = guarantee ? guarantee === 'exactly-once' : followsSinks;
    this.deadLetters = ownQueue(
      DEAD_LETTER_SINK,
      source.connection,
      deadLetterQueueOf(source),
      staged,
    );
    this.expected = [...new Set(named)].filter(({ staged }) => staged);
  }

  get stagedDestinations(): Destination[] {
    const all = [...this.routes.values()].flatMap((it) =>
      typeof it === 'string' ? [] : it.destination,
    );
    return [...all, this.deadLetters].filter(({ staged }) => staged);
  }

  /** By sink: how many outputs its handlers have emitted. */
  get emitted(): Record<string, number> {
    const counts: [sink: string, count: number][] = [];
    for (const [sink, { route, unstagedRoute }] of this.sendRoutes) {
      const count = route.encoded + (route === unstagedRoute ? 0 : unstagedRoute.encoded);
      if (count > 0) {
        counts.push([sink, count]);
      }
    }
    return Object.fromEntries(counts);
  }

  /**
   * Whether `record` is settled as its handler starts. A suspect is not, nor a record that would
   * come again from the store or a stream after a crash, since settling clears the crash count.
   */
  acknowledgesEarly({ suspect, dueKey, wait, offset }: InputRecord): boolean {
    if (this.source.guarantee !== 'none' || suspect) {
      return false;
    }
    return dueKey === undefined && !wait?.line && offset === undefined;
  }

  /** Whether `sink` belongs to this source's app. Another app in the process may have a sink of the same name. */
  hasSink(sink: SinkConfig): boolean {
    return this.sendRoutes.get(sink.name)?.route.sink === sink;
  }

  getSendRoutes(sink: string): SendRoutes {
    return this.sendRoutes.get(sink)!;
  }

  route(sink: string): Route {
    const route = this.routes.get(sink);
    if (route instanceof Route) return route;
    throw new RmqStreamError(
      'INVALID_OUTPUT',
      route ?? `There is no sink ${quote(String(sink))}. Known: ${listNames(this.routes.keys())}.`,
    );
  }
}

/** The plans of an app's sources, with those that share a state together. */
export function plansOf(definitions: readonly HandlerDefinition[], config: Config): Plan[][] {
  const groups = new Map<unknown, SourceConfig[]>();
  for (const source of config.sources.values()) {
    const name = definitions.find(({ config }) => config.source === source.name && config.state)
      ?.config.state!.name;
    groups.set(name ?? source, [...(groups.get(name ?? source) ?? []), source]);
  }
  return [...groups.values()].map((sources) => {
    const own = definitions.filter(({ config }) =>
      sources.some(({ name }) => name === config.source),
    );
    const sharers = own.map((it) => compile(it, own));
    return sources.map((source) => new Plan(source, sharers, config));
  });
}

function compile(definition: HandlerDefinition, all: readonly HandlerDefinition[]): Handler {
  const shared = all.flatMap(({ config }) => config.state ?? []);
  const { state } = definition.config;
  const matchers = patternsOf(definition.config)?.map(topicMatcher);
  return {
    ...definition,
    policy: {
      initial: initialFactory(state?.initial, `${definition.name}.state.initial`),
      ttl: state?.ttl,
      ttls: shared.map(({ ttl = Infinity }) => ttl),
      version: shared[0]?.version ?? 0,
      migrate: state?.migrate ?? shared.find(({ migrate }) => migrate)?.migrate,
    },
    matches: (subject) => matchers?.some((matches) => matches(subject)) ?? true,
  };
}
