import { KEYS } from '../checkpoint/keys.js';
import type { Position } from '../checkpoint/outcome.js';
import { names } from '../core/names.js';
import { abortable, ignore } from '../core/waiting.js';
import type { Consuming } from '../input/broker-input.js';
import { ChunkInput } from '../input/chunk-input.js';
import { HoldingQueue } from '../input/holding-queue.js';
import type { MessageInput } from '../input/input.js';
import { recordInCrashLog, recordInStore } from '../input/prefetch-record.js';
import { Prefetch } from '../input/prefetch.js';
import { Probation } from '../input/probation.js';
import { ProgressRecord } from '../input/progress-record.js';
import { type Holding, QueueInput } from '../input/queue-input.js';
import { SourceQueue } from '../input/source-queue.js';
import { StreamInput } from '../input/stream-input.js';
import { StreamOffsets } from '../input/stream-offsets.js';
import type { ItemOutcome } from '../processing/item-outcome.js';
import type { Halts } from '../processing/work-item.js';
import { ensureDelayQueue } from '../topology/ensure.js';
import type { SessionControl } from './session-control.js';
import type { TaskLease } from './task-lease.js';
import type { TaskSetup } from './task-setup.js';

/** The stream protocol has no consumer timeout, so what it holds need not adapt to the handler's time. */
const STREAM_RECORDS = 16_000;

/** What reads one source for a session. */
export interface Feed {
  readonly messages: MessageInput;
  /** That one, and the queue through which delayed retries return. */
  readonly queues: readonly MessageInput[];
  readonly prefetches: readonly [Prefetch, ...Prefetch[]];
  readonly offsets: StreamOffsets | undefined;
  /** What the inputs add to each checkpoint. */
  readonly positions: readonly Position<ItemOutcome>[];
}

export function probationOf(
  { crashLog, isolation, clock, health }: TaskSetup,
  name: string,
  { draining }: Halts,
  progress?: ProgressRecord,
): Probation {
  return new Probation(name, crashLog, isolation, clock, health, draining, progress);
}

export async function openFeed(
  setup: TaskSetup,
  member: number,
  lease: TaskLease,
  control: SessionControl,
  appetite: () => Promise<void>,
): Promise<Feed> {
  const { plan, scope, part, crashLog, clock, health } = setup;
  const { source } = plan;
  const journal = lease.storage?.journal;
  const queue = lease.queues[member]!;
  const { broker } = queue;
  // A stream does not mark redeliveries, so a crash loop isolates all that it may have delivered.
  const progress = source.stream && new ProgressRecord(journal!, scope);
  const consuming: Consuming = {
    member,
    queue,
    hook: source.setupChannel,
    prefetch: new Prefetch(source.prefetch, plan.concurrency, plan.leastHeld, plan.mostHeld),
    record: journal
      ? recordInStore(journal, KEYS.prefetch(part))
      : recordInCrashLog(crashLog, scope),
    probation: probationOf(setup, scope, control, progress),
    halts: control,
    onLoss: control.lose,
  };
  const holding: Holding = {
    queue: setup.holding,
    isShared: !lease.isAlone,
    publish: (entry) => lease.relay.publish([entry]),
  };
  const stream = source.stream && {
    ...source.stream,
    member,
    broker,
    queue: queue.name,
    draining: control.draining,
    key: KEYS.offset(part),
    reset: setup.command('reset --yes'),
  };
  const offsets = stream && (await StreamOffsets.load(stream, journal!, clock.now(), health));
  const messages = !offsets
    ? new QueueInput(consuming, holding)
    : broker.streams
      ? new ChunkInput(
          { ...consuming, record: recordInStore(journal!, KEYS.heldRecords(part)) },
          broker.streams,
          offsets,
          source.prefetch ?? Math.max(STREAM_RECORDS, plan.leastHeld),
          appetite,
        )
      : new StreamInput(consuming, offsets);

  // Before any message is taken, since a new queue cannot be used for a moment.
  const then = names.retry(scope);
  await abortable(
    Promise.all(
      plan.delays.map((ms) => ensureDelayQueue(broker, names.delay(scope, ms), { ms, then })),
    ),
    control.draining,
  );
  const feed = {
    messages,
    queues: [messages],
    prefetches: [consuming.prefetch] as [Prefetch],
    offsets,
    positions: [offsets, progress].filter((position) => position !== undefined),
  };
  // An earlier release of the app may have left messages waiting, even if this one has no delays.
  for (const name of [scope, ...(lease.formerly?.scopes[source.queue] ?? [])].map(names.retry)) {
    if (!(await broker.inspectQueue(name).catch(plan.delays.length > 0 ? undefined : ignore)))
      continue;
    const returning: Consuming = {
      ...consuming,
      queue: new SourceQueue(name, broker, undefined, queue.monitor),
      hook: undefined,
      prefetch: new Prefetch(undefined, plan.concurrency, plan.leastHeld, plan.mostHeld),
      record: recordInCrashLog(crashLog, name),
      probation: probationOf(setup, name, control),
    };
    feed.queues.push(
      new QueueInput(returning, { ...holding, queue: new HoldingQueue(name, source.connection) }),
    );
    feed.prefetches.push(returning.prefetch);
  }
  return feed;
}
