import { isTable } from '../core/properties.js';
import { quote } from '../core/text.js';
import type { SourceConfig } from '../options/endpoint-schemas.js';
import type { Plan } from './plan.js';

/** The fields of a value and their types, by path. */
type Form = Readonly<Record<string, string>>;

interface Values {
  readonly version: number;
  /** Of each handler's initial value. */
  readonly forms: readonly Form[];
}

/** The options of a source that give its stored data their meaning. */
export interface Description {
  /** Set once its data has moved into the store of this named state. */
  readonly movedTo?: string;
  /** Where IDs come from, by the `part` of each source that dedups. */
  readonly ids: Readonly<Record<string, string>>;
  readonly timers: boolean;
  readonly waits?: boolean;
  readonly state?: Values;
  readonly window?: Values & { readonly bounds: Readonly<Record<string, unknown>> };
}

/** The kinds of data that a store has. */
export interface Holdings extends Readonly<
  Record<'ids' | 'state' | 'timers' | 'windows' | 'waiting', boolean>
> {
  /** The highest version of its values. A release that failed may have stored none of its own. */
  readonly version: number;
}

/** The sources that keep their data in one store. */
export type Tenants = readonly { readonly plan: Plan; readonly part: string }[];

export function descriptionOf(tenants: Tenants): Description {
  const { sharers: handlers, windows, waitsInStore } = tenants[0]!.plan;
  const stateful = handlers.filter(({ config }) => config.state && !windows);
  const idOf = ({ dedup: { id = 'correlationId' } = {} }: SourceConfig): string =>
    typeof id === 'string' ? id : 'a function';
  const {
    size,
    slide = size,
    gap,
    calendar,
    timeZone = calendar && 'UTC',
    time,
  } = windows?.config ?? {};
  return {
    ids: Object.fromEntries(
      tenants.filter(({ plan }) => plan.dedups).map(({ plan, part }) => [part, idOf(plan.source)]),
    ),
    timers: handlers.some(({ onTimer }) => onTimer),
    waits: waitsInStore,
    state: stateful[0] && {
      version: stateful[0].policy.version,
      forms: stateful.map(({ policy }) => formOf(policy.initial())),
    },
    window: windows && {
      version: windows.config.version,
      forms: [formOf(windows.initial())],
      bounds: {
        size,
        slide,
        gap,
        calendar,
        timeZone,
        time: !!time,
        key: !!handlers[0]!.config.key,
      },
    },
  };
}

function formOf(value: unknown, path = '', depth = 0): Form {
  // Such a field may come to hold anything.
  if (value === null || value === undefined) return {};
  const type = Object.prototype.toString.call(value).slice(8, -1);
  const fields = isTable(value) && depth < 8 ? Object.entries(value) : [];
  const inner = fields.map(([name, item]) => ({
    [`${path}.${name}`]: '',
    ...formOf(item, `${path}.${name}`, depth + 1),
  }));
  return Object.assign({ [path]: type }, ...inner) as Form;
}

/** The first path at which a value of the form `old` lacks what code for `now` expects. */
function misfit(old: Form, now: Form): string | undefined {
  const isOpen = (path: string): boolean =>
    old[''] === undefined ||
    Object.keys(old).some((it) => old[it] === '' && `${path}.`.startsWith(`${it}.`));
  return Object.keys(now).find(
    (path) =>
      !isOpen(path) && (old[path] === undefined || (now[path] !== '' && old[path] !== now[path])),
  );
}

function valuesConflict(
  option: string,
  old: Values,
  now: Values,
  migrates: boolean,
  holds: Holdings,
): string | undefined {
  if (now.version < old.version && holds.version === now.version) return undefined;
  if (now.version < old.version)
    return `${option}.version is ${now.version}, and the store has values of version ${old.version}. To go back, deploy version ${old.version + 1} with a ${option}.migrate that restores the old form`;
  if (now.version > old.version && migrates) return undefined;
  const stranded = old.forms.find((form) =>
    now.forms.every((it) => misfit(form, it) !== undefined),
  );
  return (
    stranded &&
    `${option}.initial${misfit(stranded, now.forms[0]!)} is new or has another type, and stored values do not have it. ` +
      `${now.version > old.version ? 'Give' : `Set ${option}.version to ${old.version + 1}, and give`} ${option}.migrate`
  );
}

export function movedAway(name: string, accept: string): string {
  return `its IDs and state have moved to the state ${quote(name)}. Put state.name back; or, to go on without them, stop the app and run: ${accept}`;
}

/** Why stored data cannot bear today's options, and the way on. `accept` is the command that overrides the check. */
export function conflictOf(
  old: Description,
  tenants: Tenants,
  holds: Holdings,
  accept: string,
): string | undefined {
  const now = descriptionOf(tenants);
  const { plan } = tenants[0]!;
  if (old.movedTo !== undefined) return movedAway(old.movedTo, accept);
  const part = Object.keys(now.ids).find(
    (it) => old.ids[it] !== undefined && old.ids[it] !== now.ids[it],
  );
  const orAccept = `Put the option back; or, to leave them in the store unused, stop the app and run: ${accept}`;
  if (holds.ids && part !== undefined)
    return `dedup.id was ${old.ids[part]} and is now ${now.ids[part]}, so the stored IDs would not be recognised. ${orAccept}`;
  if (holds.waiting && old.waits && !now.waits)
    return 'messages of its keys may be waiting for a delayed retry. Keep "key", and set retry.delayed to [] until they have run';
  if (holds.timers && old.timers && !now.timers)
    return `it has timers, and no handler has "onTimer" any more. ${orAccept}`;
  if (holds.state && old.state) {
    if (!now.state) return `it has state, and no handler has "state" any more. ${orAccept}`;
    return valuesConflict('state', old.state, now.state, !!plan.timerHandler.policy.migrate, holds);
  }
  if (!holds.windows || !old.window) return undefined;
  if (!now.window) return `it has open windows, and no handler has "window" any more. ${orAccept}`;
  const [before, after] = [old.window.bounds, now.window.bounds];
  const changed = Object.keys(after).find((name) => before[name] !== after[name]);
  if (!changed || now.window.version !== old.window.version)
    return valuesConflict('window', old.window, now.window, !!plan.windows!.config.migrate, holds);
  const shown = (value: unknown): string =>
    value === true ? 'set' : value ? JSON.stringify(value) : 'not set';
  return (
    `${changed === 'key' ? '' : 'window.'}${changed} was ${shown(before[changed])} and is now ${shown(after[changed])}, and windows are open. ` +
    `Set window.version to ${old.window.version + 1}. Open windows then close with their old bounds and ` +
    'what they have so far, and later messages go into new windows'
  );
}
