import { names } from '../core/names.js';
import { describe } from '../core/text.js';
import { sleep } from '../core/waiting.js';
import type { SourceQueue } from '../input/source-queue.js';
import { type LockMode, TaskLease } from './task-lease.js';
import type { Members, TaskSetup } from './task-setup.js';
import { checkDescriptionFromOutside } from './upgrade-check.js';

const INTERVAL = 1000;
const ARRIVAL_POLL_INTERVAL_MS = 100;
/** A source with one owner has other lanes only from a release in which its replicas competed. */
const SOLE_OWNER_INTERVAL = 10_000;

/** Delivers what dead replicas left in their lanes, until the signal aborts. */
export async function adoptOrphans(
  members: Members,
  own: TaskLease,
  signal: AbortSignal,
): Promise<void> {
  const [{ store, home, plan }] = members;
  const sharing = store?.sharing;
  while (sharing && !signal.aborted) {
    // A store that is down is reported by the replica's own lane.
    const orphans = await sharing.orphanedLanes(home).catch(() => []);
    for (const lane of orphans) {
      // One whose sink is blocked must not delay another. Its lease keeps it out of `orphans` meanwhile.
      if (lane !== own.lane) {
        void adopt(members, own.queues, lane, signal);
      }
    }
    await sleep(plan.competes ? INTERVAL : SOLE_OWNER_INTERVAL, signal);
  }
}

/**
 * A source that needs no store may have had one in an earlier version of the app. Its outbox is still
 * delivered, and the start fails if it has state that would be abandoned.
 */
export async function retireStore(
  setup: TaskSetup,
  queue: SourceQueue,
  signal: AbortSignal,
): Promise<void> {
  const { appStore: store, scope, config } = setup;
  if (!(await queue.broker.inspectQueue(names.marker(scope, 0)))) return;
  // It gives no results any more, so it does not matter how old it is.
  const former: Members = [
    {
      ...setup,
      store,
      config: { ...config, checkpoint: { ...config.checkpoint, acceptFreshStore: true } },
    },
  ];
  let lanes = await store.lanes(scope);
  if (lanes.length === 0) return;
  const lease = await TaskLease.acquire(former, [queue], 0, 'never', signal);
  await (lease
    ? lease.checkOptions().finally(() => lease.release(false, 0))
    : checkDescriptionFromOutside(former));

  void (async () => {
    while (lanes.length > 0 && !signal.aborted) {
      const finished = await Promise.all(lanes.map((lane) => adopt(former, [queue], lane, signal)));
      lanes = lanes.filter((_, index) => !finished[index]);
      if (lanes.length > 0) await sleep(SOLE_OWNER_INTERVAL, signal);
    }
  })();
}

/** Delivers a lane's outputs to their sinks, if the lane has no owner. Returns true if none is left. */
export async function finishLane(
  members: Members,
  queues: readonly SourceQueue[],
  lane: number,
  signal: AbortSignal,
  lockMode: LockMode = 'never',
): Promise<boolean> {
  const lease = await TaskLease.acquire(members, queues, lane, lockMode, signal);
  if (!lease) return false;
  const stopTicking = members[0].clock.every(1000, () => lease.tick(0));
  try {
    await lease.recover();
    // Only a lane's owner can report the outputs that the broker's dead-letter worker still has.
    while (!(await lease.relay.hasArrived())) {
      await sleep(ARRIVAL_POLL_INTERVAL_MS, lease.lost);
      lease.lost.throwIfAborted();
    }
  } catch (error) {
    await lease.release(false, 0);
    throw error;
  } finally {
    stopTicking();
  }
  return lease.release(true, 10_000);
}

async function adopt(
  members: Members,
  queues: readonly SourceQueue[],
  lane: number,
  signal: AbortSignal,
): Promise<boolean> {
  const [{ health }] = members;
  const isFinished = await finishLane(members, queues, lane, signal).catch((error: unknown) => {
    if (!signal.aborted)
      health.notice('adoption', `cannot finish lane ${lane} yet: ${describe(error)}`);
    return false;
  });
  if (isFinished) health.info(`finished the work that an earlier instance left in lane ${lane}`);
  return isFinished;
}
