// Builds a session's stages from what the store holds, and gives each the few things that it needs.
import { Mailbox } from '../core/mailbox.js';
import { digest } from '../core/text.js';
import { Admission } from '../processing/admission.js';
import { Deferrals } from '../processing/deferrals.js';
import { Executor } from '../processing/executor.js';
import { Invoker } from '../processing/invoker.js';
import type { ItemOutcome } from '../processing/item-outcome.js';
import { Loader } from '../processing/loader.js';
import type { OutageDetector } from '../processing/outage.js';
import { Outcomes } from '../processing/outcomes.js';
import type { Arrival } from '../processing/record.js';
import { Retries } from '../processing/retries.js';
import { type Downstream, Scheduler } from '../processing/scheduler.js';
import { TransactionRunner } from '../processing/transaction-runner.js';
import { Transactor } from '../processing/transactor.js';
import { FormerIds } from '../state/former-ids.js';
import { openFeed } from './feed.js';
import { openKeyedStages } from './keyed-state.js';
import type { SessionControl } from './session-control.js';
import type { Stages } from './session.js';
import type { TaskLease } from './task-lease.js';
import type { Members, TaskSetup } from './task-setup.js';

const LARGEST_CHECKPOINT = 2000;

export async function assemble(
  members: Members,
  lease: TaskLease,
  outages: OutageDetector,
  control: SessionControl,
): Promise<Stages> {
  const [{ plan, clock, health, isolation, checkpoints, store, transactionScope }] = members;
  const journal = lease.storage?.journal;
  const appetite = (): Promise<void> => scheduler.appetite();
  const feeds = await Promise.all(
    members.map((it, member) => openFeed(it, member, lease, control, appetite)),
  );
  const keyed = plan.stateful
    ? await openKeyedStages(members, feeds, journal!, control)
    : undefined;

  const checkpointer = checkpoints.open<ItemOutcome>({
    members: members.map(({ plan: { source }, queue, part }) => ({ source, queue, part })),
    storage: lease.storage,
    positions: [...feeds.flatMap(({ positions }) => positions), ...(keyed?.positions ?? [])],
    isFull: (count) =>
      count >= LARGEST_CHECKPOINT ||
      feeds.every(({ prefetches }) => 4 * count >= prefetches[0].records),
    closed: control.closed,
  });
  const { collector, dedup } = checkpointer;
  const inbox = new Mailbox<Arrival>(control.draining);
  // After a seek, a stream's messages are new inputs.
  const idScopes = members.map(({ scope }, at) => scope + (feeds[at]!.offsets?.salt ?? ''));
  const admissions = members.map(
    (it, at) =>
      new Admission(
        it.plan,
        idScopes[at]!,
        it.part,
        dedup,
        keyed?.firings[at],
        dedup && lease.hasFormerIds
          ? new FormerIds(it.plan.source.queue, it.queue, it.part, (keys) => journal!.readIds(keys))
          : undefined,
      ),
  );
  const failures = members.map(({ plan, scope, counts }) => ({
    retries: new Retries(
      outages,
      (wait): Promise<void> => scheduler.aside(wait),
      clock,
      health,
      counts,
      control,
    ),
    deferrals: new Deferrals(plan, scope, clock),
  }));
  const loader = new Loader(
    admissions,
    dedup,
    keyed?.states,
    isolation,
    appetite,
    control.draining,
  );
  const transactions = new TransactionRunner({
    journal,
    checkpointer,
    concurrency: plan.concurrency,
    scope: plan.transactional ? transactionScope : undefined,
    health,
    halts: control,
  });
  const reload = ({ item, records }: ItemOutcome): void => {
    // Later items of a key may have built on this one's state, and must not pass it.
    if (item.state) throw new Error('Another instance has changed the IDs of this source');
    loader.release(item);
    for (const record of records) inbox.push(record);
  };

  const executorOf = (
    { plan, queue, limiters, lookups, telemetry }: TaskSetup,
    at: number,
  ): Executor => {
    const firings = keyed?.firings[at];
    const surroundings = {
      plan,
      scope: idScopes[at]!,
      scopeDigest: digest(idScopes[at]!, 12),
      clock,
      lookups,
      transactional: !!dedup && !!store?.transactional,
    };
    const invoker = new Invoker(
      surroundings,
      firings,
      telemetry?.startHandler.bind(telemetry, queue),
      isolation,
      limiters,
      control,
    );
    const { retries, deferrals } = failures[at]!;
    const outcomes = new Outcomes(
      plan,
      queue,
      firings,
      deferrals,
      keyed?.time.watermarks[at],
      clock,
      health,
    );
    return new Executor({
      plan,
      invoker,
      transactor: new Transactor(transactions, invoker, outcomes, control),
      retries,
      outcomes,
      deferrals,
      stateful: keyed && { ...keyed, firings: firings! },
      halts: control,
      emit: (outcome) => collector.add(outcome),
      reload,
    });
  };
  const executors = members.map(executorOf);

  const downstream: Downstream = {
    hasRoom: () => collector.hasRoom,
    rest: () => void (loader.isLoading || inbox.length > 0 || collector.rest()),
    worked(ms, items) {
      for (const prefetch of feeds[items[0]!.record.member]!.prefetches)
        prefetch.worked(ms, items.length);
    },
    failed: control.fail,
  };
  const widest = members.map((it) => it.plan).sort((a, b) => b.batchSize - a.batchSize)[0]!;
  const scheduler = new Scheduler(
    widest,
    (items) => executors[items[0]!.record.member]!.run(items),
    downstream,
    clock,
    control.draining,
  );
  const inputs = [...feeds.flatMap(({ queues }) => queues), ...(keyed?.inputs ?? [])];
  return {
    feeds,
    inputs,
    inbox,
    loader,
    scheduler,
    failures,
    transactions,
    checkpointer,
    reload,
    relay: lease.relay,
    windows: keyed?.windows,
  };
}
