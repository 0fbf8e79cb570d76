import { inspect } from 'node:util';
import { clip, quote } from '../core/text.js';
import { broken, type Config, type Rule } from './config.js';
import type { SourceConfig } from './endpoint-schemas.js';
import type { NamedHandler } from './handler-rules.js';
import type { HandlerConfig } from './handler-schema.js';

interface Sharer {
  readonly name: string;
  readonly config: HandlerConfig;
  readonly source: SourceConfig;
}

function shown(value: unknown): string {
  return inspect(typeof value === 'function' ? (value as () => unknown)() : value, {
    depth: 8,
    sorted: true,
    breakLength: Infinity,
  });
}

/** What the sources and handlers that share a state must agree on. */
const SHARED: Readonly<Record<string, (it: Sharer) => unknown>> = {
  connection: ({ source }) => source.connection,
  guarantee: ({ source }) => source.guarantee,
  partitions: ({ source }) => source.partitions,
  concurrency: ({ config }) => config.concurrency,
  transaction: ({ config }) => config.transaction !== false,
  'state.initial': ({ config }) => config.state!.initial,
  'state.version': ({ config }) => config.state!.version,
  window: ({ config: { window: it, key } }) =>
    it && {
      ...it,
      time: !!it.time,
      key: !!key,
      initial: shown(it.initial),
      add: 0,
      merge: 0,
      migrate: 0,
      grace: 0,
      late: 0,
      maxAhead: 0,
      idle: 0,
    },
};

/** The handler whose method gets the closed windows: the one with a sink, or else the first. */
export function windowOwnerOf<T extends { readonly config: HandlerConfig }>(
  handlers: readonly T[],
): T {
  return handlers.find(({ config }) => config.sink !== undefined) ?? handlers[0]!;
}

export function checkNamedStates(handlers: readonly NamedHandler[], { sources }: Config): string[] {
  const all = handlers.map((it) => ({ ...it, source: sources.get(it.config.source)! }));
  return [...new Set(all.flatMap(({ config }) => config.state?.name ?? []))].flatMap((state) => {
    const sharers = all.filter(({ config }) => config.state?.name === state);
    const together = all.filter(({ source }) => sharers.some((it) => it.source === source));
    const [first] = sharers as [Sharer];
    const owner = windowOwnerOf(sharers);
    const hasOwnSink = sharers.filter(({ config }) => config.sink !== undefined).length === 1;
    const isAnother = (it: Sharer): boolean =>
      (it.name !== owner.name || it.config.sink !== owner.config.sink) && !hasOwnSink;
    const disagreements = Object.entries(SHARED).map(([option, of]): Rule => {
      const other = sharers.find((it) => shown(of(it)) !== shown(of(first)));
      const values =
        other && option !== 'window'
          ? `, not ${clip(shown(of(first)), 80)} and ${clip(shown(of(other)), 80)}`
          : ' kind, size, initial and version';
      return [other, `: ${first.name} and ${other?.name} need the same ${option}${values}`];
    });
    return broken(`The state ${quote(state)}`, [
      ...disagreements,
      [
        new Set(
          together.flatMap(({ name, config }) =>
            config.onTimer ? `${name.split('.')[0]}.${config.onTimer} ${config.sink}` : [],
          ),
        ).size > 1,
        ': has one set of timers, so only one of its handlers can have "onTimer"',
      ],
      [
        first.config.window && sharers.some(isAnother),
        ': has one set of windows. Give a sink to only the handler that is to get them, or put the decorators on one method',
      ],
      [
        together.some(({ source }) => source.endOfStream) &&
          new Set(together.map(({ source }) => source)).size > 1,
        ': "endOfStream" cannot end one of several sources',
      ],
    ]);
  });
}
