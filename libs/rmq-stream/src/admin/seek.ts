// Moves a stream's reader, while the app is stopped.
import { randomBytes } from 'node:crypto';
import { KEYED_SECTIONS, KEYS, type Meta } from '../checkpoint/keys.js';
import type { Broker } from '../core/broker.js';
import { misuse, RmqStreamError } from '../core/errors.js';
import { LIMITS } from '../core/limits.js';
import { names, partOf } from '../core/names.js';
import { deserialize, serialize } from '../core/serial.js';
import type { CheckpointStore, Lease } from '../core/store.js';
import { quote } from '../core/text.js';
import { peek, type Saved } from '../input/stream-offsets.js';
import { FORGOTTEN } from '../state/id-record.js';
import {
  entriesIn,
  existingLanes,
  hasAny,
  idsIn,
  type OnProgress,
  withLease,
  write,
} from './store-access.js';

export interface SeekRequest {
  /** The stream, or one partition of it. */
  readonly queue: string;
  readonly reader?: string | undefined;
  /** The source's `state.name`. */
  readonly stateName?: string | undefined;
  readonly to: 'first' | 'next' | number | Date;
  /** Needed if the store has state. */
  readonly state?: 'keep' | 'clear' | undefined;
  readonly sameIds: boolean;
}

async function resolve(broker: Broker, { queue, to }: SeekRequest): Promise<number> {
  if (!(await broker.inspectQueue(queue)))
    throw new RmqStreamError('NOT_FOUND', `There is no stream ${quote(queue)}.`);
  const stream = { broker, queue };
  const [first = 0] = await peek(stream, 'first', 1);
  const end = ((await peek(stream, 'last', LIMITS.prefetch)).at(-1) ?? -1) + 1;
  if (typeof to === 'string') return to === 'first' ? first : end;
  if (typeof to === 'object')
    return (await peek(stream, new Date(Math.floor(Number(to) / 1000) * 1000), 1))[0] ?? end;
  if (to >= first && to <= end) return to;
  throw misuse(
    `The stream ${quote(queue)} has the offsets ${first} to ${end - 1}. Give one of those, or "next".`,
  );
}

function effectsOf(
  request: SeekRequest,
  saved: Saved,
  offset: number,
  hasState: boolean,
): string[] {
  const at = saved.through ? saved.through.offset + 1 : saved.start;
  const whose = request.stateName
    ? `all state, timers and windows of ${quote(request.stateName)}, those from its other sources too`
    : 'its state, timers, windows and delayed retries';
  return [
    `move the reader of ${quote(request.queue)} from ${at === undefined ? 'its start' : `offset ${at}`} to offset ${offset}`,
    ...(typeof at === 'number' && offset > at
      ? [`never handle the offsets ${at} to ${offset - 1}`]
      : []),
    !hasState
      ? 'change no state, since it has none'
      : request.state === 'clear'
        ? `delete ${whose}`
        : 'keep its state, timers and windows. A message that is read again counts again, or is late if its window has closed',
    'forget the message IDs that it has seen, so that they run again',
    request.sameIds
      ? 'give outputs the IDs that they had before. A next exactly-once stage drops those that are unchanged, and dead-letters the others. Packed outputs get new IDs all the same'
      : 'give outputs new IDs, so that a next stage handles them as new messages',
  ];
}

async function forgetIds(
  lease: Lease,
  part: string,
  onPage: (count: number) => void,
): Promise<void> {
  for await (const page of idsIn(lease)) {
    const own = page.filter(([key]) => key.startsWith(part));
    await write(
      lease,
      [],
      own.map(([key, previous]) => ({
        key,
        previous,
        value: key[part.length] === '*' ? '0' : FORGOTTEN,
      })),
    );
    onPage(page.length);
  }
}

/** `agree` is told what will happen, and may throw. Gives the offset that is read next. */
export async function seek(
  store: CheckpointStore,
  broker: Broker,
  request: SeekRequest,
  agree: (effects: string[]) => Promise<void>,
  onProgress: OnProgress,
): Promise<number> {
  const { queue, reader, stateName, state, sameIds } = request;
  const scope = names.scope(queue, reader);
  const whole = stateName && names.state(stateName, undefined);
  const isPartition = whole && (await store.lanes(whole)).length === 0;
  const home = isPartition
    ? names.state(stateName, Number(/\d+$/.exec(queue)?.[0] ?? 0))
    : whole || scope;
  const part = partOf(scope, stateName);
  await existingLanes(store, home);
  return withLease(store, home, 0, async (lease) => {
    const [position, storedMeta] = await lease.read([KEYS.offset(part), KEYS.meta]);
    if (!position)
      throw new RmqStreamError(
        'NOT_FOUND',
        `The store of ${quote(home)} has no offset for ${quote(scope)}. Check --reader and --state.`,
      );
    if (await hasAny(lease, 'commit')) {
      throw misuse(
        `The store of ${quote(home)} has transactions whose offsets are not saved yet. Run the app and stop it gracefully first.`,
      );
    }
    const saved = deserialize<Saved>(position);
    const hasState = await hasAny(lease, 'state');
    if (hasState && !state)
      throw misuse(`${quote(home)} has state. Pass --keep-state or --clear-state.`);
    const offset = await resolve(broker, request);
    await agree(effectsOf(request, saved, offset, hasState));

    await write(lease, [[KEYS.unfinished, serialize('rmq-stream store seek')]]);
    let done = 0;
    const onPage = (count: number): void => onProgress((done += count), Infinity, 'entries');
    await forgetIds(lease, part, onPage);
    if (state === 'clear') {
      for (const section of KEYED_SECTIONS)
        for await (const page of entriesIn(lease, section))
          await write(
            lease,
            page.map(([key]) => [key, undefined]),
          ).then(() => onPage(page.length));
      const watermarks = await lease.scan(KEYS.watermark, `${KEYS.watermark}0`, LIMITS.prefetch);
      await write(
        lease,
        [KEYS.windows, KEYS.watermark, ...watermarks.map(([key]) => key)].map((key) => [
          key,
          undefined,
        ]),
      );
    }
    const salt = sameIds ? saved.salt : ` ${randomBytes(6).toString('base64url')}`;
    const meta = deserialize<Meta>(storedMeta!);
    meta.commits++;
    await write(lease, [
      [
        KEYS.offset(part),
        serialize({ since: saved.since, start: offset, beyond: new Map(), salt } satisfies Saved),
      ],
      [KEYS.meta, serialize(meta)],
      [KEYS.unfinished, undefined],
    ]);
    onProgress(done, done, 'entries');
    return offset;
  });
}
