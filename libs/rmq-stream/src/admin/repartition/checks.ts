// What must hold before a repartition changes anything.
import { setTimeout } from 'node:timers/promises';
import { keyIn, KEYS } from '../../checkpoint/keys.js';
import type { Broker } from '../../core/broker.js';
import { misuse, RmqStreamError } from '../../core/errors.js';
import { names } from '../../core/names.js';
import { deserialize } from '../../core/serial.js';
import type { CheckpointStore } from '../../core/store.js';
import { listNames, quote, shellWord } from '../../core/text.js';
import type { KeyPlaces } from '../../input/key-places.js';
import type { StagingRecord } from '../../output/epochs.js';
import { readStamp } from '../../output/staging-queue.js';
import type { Description } from '../../processing/description.js';
import { browse } from '../../topology/browse.js';
import { pinnedPartitions, REPARTITIONING } from '../../topology/ensure.js';
import { depthOf } from '../depths.js';
import { entriesIn, hasOutputs, withLease } from '../store-access.js';
import { Layout } from './layout.js';
import type { KeyRule } from './messages.js';
import { type OldStores, readValue } from './stored-data.js';

const STOP_GRACEFULLY = 'Start the app, let it deliver them, and stop it gracefully.';
const WATCH = 1000;

/** The count of partitions that the sources' data has now. */
export async function presentCount(
  store: CheckpointStore,
  broker: Broker,
  sources: readonly string[],
  stateName: string | undefined,
): Promise<number | undefined> {
  const [pinned, ...others] = await Promise.all(sources.map((it) => pinnedPartitions(broker, it)));
  if (pinned === REPARTITIONING)
    throw misuse(
      'An interrupted repartition has its progress in another store. Give the same flags as before.',
    );
  if (others.some((it) => it !== pinned))
    throw misuse(`${listNames(sources)} do not have the same count of partitions.`);

  const traces = async (
    count: number | undefined,
  ): Promise<{ marker: boolean; store: boolean }> => {
    const home = new Layout(sources, stateName, count).homes[0]!;
    return {
      marker: !!(await broker.inspectQueue(names.marker(home, 0))),
      store: (await store.lanes(home)).length > 0,
    };
  };
  const [parts, whole] = [await traces(pinned), await traces(undefined)];
  // A start with partitions records their count even if it is then refused.
  if (!parts.marker) return (await broker.inspectQueue(sources[0]!)) ? undefined : pinned;
  const isRestored = !parts.store && whole.store && whole.marker;
  return isRestored ? undefined : pinned;
}

/** Gives the number of queued messages, once it is seen that nothing reads or feeds the queues. */
export async function checkQuiet(broker: Broker, { queues }: Layout): Promise<number> {
  for (const queue of queues) {
    const found = await broker.inspectQueue(queue);
    if (!found) throw new RmqStreamError('NOT_FOUND', `There is no queue ${quote(queue)}.`);
    if (await broker.hasExchange(names.admin(queue.replace(/\.\d+$/, ''))))
      throw new RmqStreamError('BUSY', `An app is reading ${quote(queue)}. Stop it first.`);
  }
  await setTimeout(WATCH);
  const depth = await depthOf(broker, queues);
  await setTimeout(WATCH);
  const found = await Promise.all(queues.map((it) => broker.inspectQueue(it)));
  if (found.some((it) => it?.consumers))
    throw new RmqStreamError('BUSY', 'Something is reading the queues. Stop it first.');
  if (depth !== (await depthOf(broker, queues)))
    throw new RmqStreamError('BUSY', 'Messages are still arriving. Stop the producers first.');
  return depth + (await depthOf(broker, queues.map(names.holding)));
}

export async function checkQueues(broker: Broker, from: Layout, backlog: number): Promise<void> {
  for (const source of from.sources) {
    const { 'x-queue-type': type, 'x-max-length': most = Infinity } = await broker.queueArguments(
      from.queue(source, from.indexes[0]),
    );
    if (type === 'stream')
      throw misuse(
        `${quote(source)} is a stream, whose messages cannot be moved. Feed new partitions under another name.`,
      );
    if (2 * backlog > Number(most))
      throw misuse(
        `The backlog may not fit into one partition of ${quote(source)}, which holds ${Number(most)}. Let the app work it off first.`,
      );
  }
}

/** A staging queue may also have canaries left in it. */
async function holdsOutputs(broker: Broker, staging: string): Promise<boolean> {
  const channel = await broker.openConsumer();
  try {
    for await (const round of browse(channel, staging, await depthOf(broker, [staging])))
      if (round.some(({ properties }) => readStamp(properties.headers).epoch !== '')) return true;
    return false;
  } finally {
    await channel.close();
  }
}

/** Throws if a store that the broker knows of is not there. */
export async function checkPresent(
  store: CheckpointStore,
  broker: Broker,
  { homes }: Layout,
): Promise<void> {
  for (const home of homes)
    if (
      (await store.lanes(home)).length === 0 &&
      (await broker.inspectQueue(names.marker(home, 0)))
    )
      throw new RmqStreamError(
        'NOT_FOUND',
        `${quote(home)} has been read with a store, and ${store.location} does not have it. Check --directory or --postgres. After a restore, run "store accept" first.`,
      );
}

/** Throws if there is no rule, or if it looks where the handler's key has not been. */
export async function checkKeyRule(
  rule: KeyRule | undefined,
  source: string,
  from: Layout,
  old: OldStores,
): Promise<void> {
  let places: KeyPlaces | undefined;
  for (const [index, lease] of old)
    places ??= await readValue<KeyPlaces>(lease, KEYS.keyPlaces(from.part(source, index)));
  const isAmong = (name: string | undefined, known: readonly string[] | undefined): boolean =>
    name === undefined || !known || known.includes(name);
  if (rule && isAmong(rule.field, places?.fields) && isAmong(rule.header, places?.headers)) return;

  const flag =
    (name: string) =>
    (place: string): string =>
      `${name} ${shellWord(from.sources.length > 1 ? `${source}=${place}` : place)}`;
  const flags = places
    ? [...places.fields.map(flag('--key-field')), ...places.headers.map(flag('--key-header'))]
    : ['--key-field', '--key-header'];
  const problem = rule
    ? `${quote(rule.field ?? rule.header!)} is not where the handler of ${quote(source)} has its key`
    : `${quote(source)} has messages or dead letters, so their key is needed`;
  throw misuse(`${problem}. Pass ${[...flags, '--key-module'].join(' or ')}.`);
}

/** Gives the number of keys with state. */
export async function checkStores(
  store: CheckpointStore,
  broker: Broker,
  from: Layout,
  old: OldStores,
  backlog: number,
): Promise<number> {
  if (from.stateName && old.size === 0)
    throw new RmqStreamError(
      'NOT_FOUND',
      `There is no state ${quote(from.stateName)} in ${store.location}. Check --state.`,
    );
  await checkPresent(store, broker, from);
  let keys = 0;
  for (const index of from.indexes) {
    const [home, first] = [from.home(index), old.get(index)];
    if (!first) continue;

    for (const lane of await store.lanes(home)) {
      const isDelivered = async (lease = first): Promise<boolean> => {
        const staging: string[] = [];
        for await (const page of entriesIn(lease, 'staging'))
          staging.push(
            ...page.map(([, bytes]) =>
              names.staging(home, lane, deserialize<StagingRecord>(bytes).destination),
            ),
          );
        for (const queue of staging) if (await holdsOutputs(broker, queue)) return false;
        return !(await hasOutputs(lease));
      };
      if (!(await (lane === 0 ? isDelivered() : withLease(store, home, lane, isDelivered))))
        throw misuse(
          `The store of ${quote(home)} holds outputs that may not have been delivered. ${STOP_GRACEFULLY}`,
        );
    }

    const description = await readValue<Description>(first, KEYS.description);
    if (description?.movedTo !== undefined)
      throw misuse(
        `${quote(home)} keeps its state under a name. Pass --state ${quote(description.movedTo)}, and name all the queues that share it.`,
      );
    const sharers =
      from.stateName &&
      (await first.scan(KEYS.movedIn(''), `${KEYS.movedIn('')}0`, 1000)).map(([key]) => key);
    const named = from.sources.map((it) => KEYS.movedIn(from.part(it, index)));
    if (sharers && (sharers.length !== named.length || !named.every((it) => sharers.includes(it))))
      throw misuse(
        `${sharers.length} queues share the state ${quote(from.stateName)}. Name just those.`,
      );
    if (description?.window?.bounds.time && backlog > 0 && from.indexes.length > 1)
      throw misuse(
        'Merging backlogs would make messages late for their windows. Stop the producers, and let the app empty its queues first.',
      );

    for await (const page of entriesIn(first, 'state')) {
      const stray = page.map(([entry]) => keyIn(entry)).find((key) => from.indexOf(key) !== index);
      if (stray !== undefined)
        throw misuse(
          `${quote(home)} has state for the key ${quote(stray)}, which is not one of its own. State can move only if the handler's key 
is the one that picks the partition. Run a new source beside this one instead, under another queue name.`,
        );
      keys += page.length;
    }
  }
  return keys;
}
