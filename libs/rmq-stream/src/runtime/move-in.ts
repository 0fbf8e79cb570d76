// Moves what a source has stored by itself into the store of the named state that it has joined.
import { Journal } from '../checkpoint/journal.js';
import { type Formerly, KEYED_SECTIONS, KEYS, rangeOf } from '../checkpoint/keys.js';
import { pagesOf } from '../core/pages.js';
import type { Lease } from '../core/store.js';
import { quote } from '../core/text.js';
import { childOf, stopped } from '../core/waiting.js';
import type { SourceQueue } from '../input/source-queue.js';
import { type Description, movedAway } from '../processing/description.js';
import { finishLane } from './adoption.js';
import type { TaskSetup } from './task-setup.js';
import { refuseOptions } from './upgrade-check.js';

const PAGE = 1000;
const SHARED_KEYS = [KEYS.watermark, KEYS.windows];

/** False while an earlier release of the app still has the source. An interrupted move starts again. */
export async function moveIn(
  member: TaskSetup,
  queue: SourceQueue,
  target: Journal,
  signal: AbortSignal,
): Promise<boolean> {
  const { appStore: store, scope, part, health } = member;
  const name = member.plan.stateName!;
  if (await target.get(KEYS.movedIn(part))) return true;
  const alone = {
    ...member,
    home: scope,
    part: '',
    command: (action: string) => member.command(action, scope),
  };
  for (const lane of await store.lanes(scope)) {
    // The named state has another lock, so only this one waits for the messages of a fenced owner.
    if (!(await finishLane([alone], [queue], lane, signal, lane === 0 ? 'always' : 'never'))) {
      return false;
    }
  }

  const lease = await store.acquire(scope, 0);
  if (!lease) return false;
  const end = childOf(signal, lease.lost);
  try {
    const source = await Journal.open(lease, health, end);
    const old = await source.get<Description>(KEYS.description);
    if (old?.movedTo !== undefined && old.movedTo !== name)
      refuseOptions(alone, movedAway(old.movedTo, alone.command('accept --options --yes')));
    await takeOverState(alone, old, source, target, part);
    // From here on, no release may use the old store.
    await source.put({ [KEYS.description]: { ...old, ids: old?.ids ?? {}, movedTo: name } });
    await copy(lease, source, target, part);
    await target.put({ [KEYS.movedIn(part)]: true });
    if (source.meta.commits > 1)
      health.info(`moved what ${quote(scope)} had stored into the state ${quote(name)}`);
    await clear(source);
    return true;
  } finally {
    end.abort(stopped());
    await lease.release(true);
  }
}

/** State cannot be merged, so only one of the sources may bring any. Its description comes with it. */
async function takeOverState(
  member: TaskSetup,
  old: Description | undefined,
  source: Journal,
  target: Journal,
  part: string,
): Promise<void> {
  const hasState = async (journal: Journal): Promise<boolean> =>
    (await journal.scan(...rangeOf('state'), 1)).length > 0;
  const brings = await hasState(source);
  if (brings && old?.movedTo === undefined && (await hasState(target)))
    refuseOptions(
      member,
      `it has state, and so has ${quote(member.plan.stateName!)}. The two cannot be merged. Give one up with: ${member.command('reset --yes')}`,
    );
  const known = await target.get<Description>(KEYS.description);
  const described = brings ? old : known;
  const ids = { ...known?.ids, ...(old?.ids[''] && { [part]: old.ids[''] }) };
  if (described)
    await target.put({ [KEYS.description]: { ...described, movedTo: undefined, ids } });
}

async function copy(lease: Lease, source: Journal, target: Journal, part: string): Promise<void> {
  for await (const page of pagesOf('', (after) => lease.scanIds(after, PAGE))) {
    // The other kinds of key are digests, which differ between sources already.
    const keys = page.map(([key]) => (/^~?[=#*]/.test(key) ? part + key : key));
    const known = await target.readIds(keys);
    await target.commit({
      ids: page.map(([, value], at) => ({ key: keys[at]!, value, previous: known[at] })),
      writes: new Map(),
    });
  }
  const [formerly, known] = await Promise.all(
    [source, target].map((it) => it.get<Formerly>(KEYS.formerly)),
  );
  if (formerly)
    await target.put({
      [KEYS.formerly]: {
        clock: target.clock,
        scopes: { ...known?.scopes, ...formerly.scopes },
      } satisfies Formerly,
    });
  for (const section of KEYED_SECTIONS)
    for await (const page of source.pages(section, 100))
      await target.commit({ ids: [], writes: new Map(page) });

  const from = [KEYS.offset(''), KEYS.prefetch(''), ...SHARED_KEYS];
  const to = [KEYS.offset(part), KEYS.prefetch(part), ...SHARED_KEYS];
  const values = await source.read(from);
  await target.commit({
    ids: [],
    writes: new Map(values.flatMap((value, at) => (value ? [[to[at]!, value] as const] : []))),
  });
}

async function clear(journal: Journal): Promise<void> {
  for (const section of KEYED_SECTIONS)
    for await (const page of journal.pages(section, 100))
      await journal.commit({
        ids: [],
        writes: new Map(page.map(([key]) => [key, undefined])),
      });
}
