// Refuses options that would misread or abandon what earlier versions of the app have stored.
import type { Journal } from '../checkpoint/journal.js';
import { KEYS, rangeOf } from '../checkpoint/keys.js';
import { RmqStreamError } from '../core/errors.js';
import { names, queuesOf } from '../core/names.js';
import { deserialize, serialize } from '../core/serial.js';
import type { Lease } from '../core/store.js';
import { quote } from '../core/text.js';
import {
  conflictOf,
  type Description,
  descriptionOf,
  type Holdings,
} from '../processing/description.js';
import { StateTransaction } from '../state/transaction.js';
import { beingRepartitioned, pinnedPartitions, REPARTITIONING } from '../topology/ensure.js';
import type { Members, TaskSetup } from './task-setup.js';

const EVERYTHING: Holdings = {
  ids: true,
  state: true,
  timers: true,
  windows: true,
  waiting: true,
  version: Infinity,
};

export function refuseOptions({ plan, home: scope, appStore }: TaskSetup, conflict: string): never {
  throw new RmqStreamError(
    'STORE_MISMATCH',
    `The options of source ${quote(plan.source.name)} do not fit the store of ${quote(scope)} (${appStore.location}): ${conflict}`,
  );
}

function compare(members: Members, old: Description, holds: Holdings): string | undefined {
  return conflictOf(old, members, holds, members[0].command('accept --options --yes'));
}

/** Compares the options with those that wrote the store, and records them. A store without a record adopts them. */
export async function checkDescription(
  members: Members,
  { journal, lease }: { journal: Journal; lease: Lease },
): Promise<void> {
  const [stored, unfinished] = await journal.read([KEYS.description, KEYS.unfinished]);
  if (unfinished)
    throw new RmqStreamError(
      'STORE_MISMATCH',
      `The command "${deserialize<string>(unfinished)}" was interrupted while it changed the store of ${quote(members[0].home)}. Run it again`,
    );
  const current = descriptionOf(members);
  if (stored?.equals(serialize(current))) return;
  const old = stored && deserialize<Description>(stored);
  if (old && compare(members, old, EVERYTHING)) {
    const conflict = compare(members, old, await holdingsOf(members[0], journal, lease));
    if (conflict) refuseOptions(members[0], conflict);
  }
  // IDs outlast a spell without dedup.
  journal.note(KEYS.description, { ...current, ids: { ...old?.ids, ...current.ids } });
}

/** For a replica that does not own the store's first lane, so that a rolling update fails before the old release stops. */
export async function checkDescriptionFromOutside(members: Members): Promise<void> {
  const [{ store, home }] = members;
  const stored = store?.sharing && (await store.peek(home, KEYS.description));
  const conflict = stored && compare(members, deserialize<Description>(stored), EVERYTHING);
  if (conflict) refuseOptions(members[0], conflict);
}

async function holdingsOf({ plan }: TaskSetup, journal: Journal, lease: Lease): Promise<Holdings> {
  const waiting = (await journal.scan(...rangeOf('waiting'), 1)).length > 0;
  const holds = {
    waiting,
    ids: (await lease.scanIds('', 1)).length > 0,
    state: false,
    timers: false,
    windows: false,
    version: 0,
  };
  let looked = 0;
  for await (const [, bytes] of journal.section('state', 64)) {
    // A large store is taken to have all of them.
    if (++looked > 10_000) return { ...EVERYTHING, waiting, ids: holds.ids };
    const key = new StateTransaction(bytes, plan.timerHandler.policy, 0);
    holds.state ||= key.hasValue;
    holds.timers ||= key.pendingTimers.length > 0;
    holds.windows ||= key.windows.length > 0;
    holds.version = Math.max(holds.version, key.version);
  }
  return holds;
}

/** At a source's first start with partitions, or without: the other form of it must have left nothing behind. */
export async function checkPartitioning(setup: TaskSetup): Promise<void> {
  const { config, plan, appStore: store } = setup;
  const { queue, partitions, stream } = plan.source;
  const other = partitions ? queue : names.partition(queue, 0);
  const scopes = [names.scope(other, stream?.reader)];
  if (plan.stateName) scopes.unshift(names.state(plan.stateName, partitions ? undefined : 0));
  const broker = setup.broker();
  const isInUse = [...config.sources.values()].some((it) =>
    queuesOf(it.queue, it.partitions).includes(other),
  );
  const isFed = [...config.sinks.values()].some((it) => it.queue === queue && it.partitions);
  if (
    isInUse ||
    (!partitions && (isFed || !(await broker.inspectQueue(names.partitionCount(queue)))))
  )
    return;
  if (!partitions && (await pinnedPartitions(broker, queue)) === REPARTITIONING)
    throw beingRepartitioned(queue);
  if (await broker.inspectQueue(names.marker(setup.home, 0))) return;

  const found = stream ? undefined : await broker.inspectQueue(other);
  let scope: string | undefined;
  for (const it of scopes)
    if ((await broker.inspectQueue(names.marker(it, 0))) && (await store.lanes(it)).length > 0)
      scope ??= it;
  const hasStore = scope !== undefined;
  if (!hasStore && !(found?.messages && found.consumers === 0)) return;
  throw new RmqStreamError(
    'STORE_MISMATCH',
    `Source ${quote(plan.source.name)} now has ${partitions ?? 'no'} partitions, which would abandon the ` +
      `${hasStore ? 'stored IDs, state and timers' : 'waiting messages'} of ${quote(other)}. ` +
      (partitions
        ? `Move them with: ${setup.command(`repartition --to ${partitions}`, queue)}. Or keep`
        : 'Keep') +
      ' the old source beside the new one, under another name and with its handler, until its messages and timers are done' +
      (hasStore ? `. Then give its store up with: ${setup.command('reset --yes', scope)}` : ''),
  );
}
