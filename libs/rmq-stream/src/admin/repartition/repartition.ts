// Changes the count of partitions, while the app and its producers are stopped. Each step can be repeated.
import { randomUUID } from 'node:crypto';
import { KEYS, type Meta } from '../../checkpoint/keys.js';
import { Marker } from '../../checkpoint/marker.js';
import type { Broker } from '../../core/broker.js';
import { misuse } from '../../core/errors.js';
import { names } from '../../core/names.js';
import { serialize } from '../../core/serial.js';
import type { CheckpointStore, Lease } from '../../core/store.js';
import { listNames, quote } from '../../core/text.js';
import { ignore } from '../../core/waiting.js';
import { pinnedPartitions, pinPartitions, REPARTITIONING } from '../../topology/ensure.js';
import { depthOf } from '../depths.js';
import { acquire, type OnProgress, withLease, write } from '../store-access.js';
import { copyStore, deleteMarkers } from '../stores.js';
import {
  checkKeyRule,
  checkPresent,
  checkQueues,
  checkQuiet,
  checkStores,
  presentCount,
} from './checks.js';
import { Layout } from './layout.js';
import { type KeyRule, MessageMover } from './messages.js';
import { buildStores, clear, LEASE_PATIENCE, readValue } from './stored-data.js';

export interface RepartitionRequest {
  /** One source queue, or all that share the state. */
  readonly sources: readonly string[];
  readonly stateName: string | undefined;
  readonly to: number;
  /** All the arguments, as the operator would type them. A run goes on only with the same. */
  readonly command: string;
  readonly keyRuleOf: (source: string) => KeyRule | undefined;
  readonly deadLetterQueueOf: (source: string) => string;
}

const STEPS = ['close', 'build', 'move', 'erase', 'install', 'open'] as const;

/** It is kept in the store, under a name of its own, until the last step is done. */
interface Progress {
  readonly run: string;
  readonly from: number | undefined;
  readonly command: string;
  readonly next: (typeof STEPS)[number];
  /** The old queues whose messages have all been moved. */
  readonly emptied: readonly string[];
}

const PROGRESS = 'progress';

class Repartition {
  readonly from: Layout;
  readonly to: Layout;
  private readonly old = new Map<number | undefined, Lease>();
  private readonly movers: MessageMover[];

  constructor(
    private readonly store: CheckpointStore,
    private readonly broker: Broker,
    private readonly request: RepartitionRequest,
    private progress: Progress,
    private readonly log: Lease,
    private readonly onProgress: OnProgress,
  ) {
    const { run, from } = progress;
    const { sources, stateName, to, keyRuleOf } = request;
    [this.from, this.to] = [
      new Layout(sources, stateName, from),
      new Layout(sources, stateName, to),
    ];
    this.movers = sources.map(
      (it) =>
        new MessageMover(
          broker,
          it,
          keyRuleOf(it)?.find ?? ignore,
          this.from,
          this.to,
          this.old,
          run,
        ),
    );
  }

  get keyless(): number {
    return this.movers.reduce((sum, it) => sum + it.keyless, 0);
  }

  async note(change: Partial<Progress>): Promise<void> {
    this.progress = { ...this.progress, ...change };
    await write(this.log, [[PROGRESS, serialize(this.progress)]]);
  }

  async takeOldStores(patience: number | undefined): Promise<void> {
    for (const index of this.from.indexes) {
      const home = this.from.home(index);
      if ((await this.store.lanes(home)).length > 0)
        this.old.set(index, await acquire(this.store, home, 0, patience));
    }
  }

  async releaseOldStores(): Promise<void> {
    await Promise.all([...this.old.values()].map((lease) => lease.release(false)));
    this.old.clear();
  }

  async checkKeyRules(): Promise<void> {
    const { sources, keyRuleOf, deadLetterQueueOf } = this.request;
    for (const source of sources) {
      const letters = deadLetterQueueOf(source);
      if (this.old.size > 0 && !(await this.broker.inspectQueue(letters)))
        throw misuse(
          `There is no queue ${quote(letters)}. Pass --dead-letter-queue, with the source's deadLetter.queue.`,
        );
      const own = this.from.indexes.map((it) => this.from.queue(source, it));
      const queues = [letters, ...own, ...own.map(names.holding)];
      if ((await depthOf(this.broker, queues)) > 0)
        await checkKeyRule(keyRuleOf(source), source, this.from, this.old);
    }
  }

  /** Throws unless it can be done, and otherwise tells what it will do. */
  async examine(backlog: number): Promise<string[]> {
    const { store, broker, from, to } = this;
    await checkQueues(broker, from, backlog);
    const keys = await checkStores(store, broker, from, this.old, backlog);
    for (const mover of this.movers) await mover.checkKeys();
    const added = to.queues.filter((it) => !from.queues.includes(it));
    if ((await depthOf(broker, added)) > 0)
      throw misuse(
        `Some of ${listNames(added.slice(0, 5))} have messages already. Move those to the old queues first.`,
      );
    const gone = from.queues.filter((it) => !to.queues.includes(it));
    return [
      `take ${listNames(from.sources)} from ${from.count ?? 'no'} partitions to ${to.count}`,
      `move the state, timers and windows of ${keys} keys, and copy the stored IDs, in ${store.location}`,
      `move ${backlog} queued messages, and point each dead letter to its new partition`,
      ...(gone.length > 0
        ? [
            `leave ${listNames(gone.slice(0, 5))}${gone.length > 5 ? ' and more' : ''} empty and unread. Nothing may be published or bound to them any more`,
          ]
        : []),
      `make the app and its sinks refuse to start until this has finished, and then unless they have ${to.count} partitions. Other producers must use that count too`,
    ];
  }

  async close(): Promise<void> {
    const { broker, from, to } = this;
    await this.pin(REPARTITIONING);
    for (const source of from.sources) {
      const args = await broker.queueArguments(from.queue(source, from.indexes[0]));
      const missing: string[] = [];
      for (const index of to.indexes)
        if (!(await broker.inspectQueue(to.queue(source, index))))
          missing.push(to.queue(source, index));
      for (const queue of missing)
        await broker.declareQueue(queue, {
          arguments: args,
          isNeededNow: queue === missing.at(-1),
        });
    }
  }

  build(): Promise<void> {
    return buildStores(this.store, this.old, this.from, this.to, this.onProgress);
  }

  async move(): Promise<void> {
    for (const [at, mover] of this.movers.entries()) {
      const source = this.from.sources[at]!;
      for (const index of this.from.indexes) {
        const queue = this.from.queue(source, index);
        if (this.progress.emptied.includes(queue)) continue;
        await mover.moveQueued(index, this.onProgress);
        await this.note({ emptied: [...this.progress.emptied, queue] });
      }
      const letters = this.request.deadLetterQueueOf(source);
      if (await this.broker.inspectQueue(letters))
        await mover.readdressLetters(letters, this.onProgress);
    }
  }

  async erase(): Promise<void> {
    await this.releaseOldStores();
    for (const home of this.from.homes) {
      await deleteMarkers(this.broker, home, 0, (await this.store.lanes(home)).length);
      await clear(this.store, home);
    }
  }

  async install(): Promise<void> {
    const { store, broker, to } = this;
    for (const [index, home] of to.homes.entries()) {
      await clear(store, home);
      await withLease(store, names.repartitioned(home), 0, () => Promise.resolve(), LEASE_PATIENCE);
      await copyStore(store, store, names.repartitioned(home), home);
      const meta = await withLease(store, home, 0, (lease) => readValue<Meta>(lease, KEYS.meta));
      const marker = new Marker(broker, home, 0, !!store.sharing);
      await marker.write(meta!).finally(() => marker.close());
      this.onProgress(index + 1, to.homes.length, 'stores put in place');
    }
  }

  async open(): Promise<void> {
    for (const home of this.to.homes) await clear(this.store, names.repartitioned(home));
    await this.pin(this.to.count!);
  }

  private async pin(count: number): Promise<void> {
    for (const source of this.from.sources) {
      if ((await pinnedPartitions(this.broker, source)) === count) continue;
      await this.broker.deleteQueue(names.partitionCount(source));
      await pinPartitions(this.broker, source, count);
    }
  }
}

/** `agree` is told what will happen, and may throw. It goes on with a run that was interrupted. */
export async function repartition(
  store: CheckpointStore,
  broker: Broker,
  request: RepartitionRequest,
  agree: (effects: string[]) => Promise<void>,
  onProgress: OnProgress,
): Promise<{ from: number | undefined; to: number; keyless: number }> {
  const { sources, stateName, to } = request;
  const name = names.repartition(stateName ?? sources[0]!);
  const log = await acquire(store, name, 0, LEASE_PATIENCE);
  let job: Repartition | undefined;
  let isOver = false;
  try {
    const earlier = await readValue<Progress>(log, PROGRESS);
    isOver = !earlier;
    if (earlier && earlier.command !== request.command)
      throw misuse(
        `Another repartition was interrupted. Finish it first, with: rmq-stream store repartition ${earlier.command}`,
      );
    const progress = earlier ?? {
      run: randomUUID(),
      from: await presentCount(store, broker, sources, stateName),
      command: request.command,
      next: 'close',
      emptied: [],
    };

    if (progress.from === to) {
      await checkPresent(store, broker, new Layout(sources, stateName, to));
      return { from: to, to, keyless: 0 };
    }
    job = new Repartition(store, broker, request, progress, log, onProgress);
    const steps = STEPS.slice(STEPS.indexOf(progress.next));
    const backlog = await checkQuiet(broker, job.from);
    if (steps.includes('move')) {
      await job.takeOldStores(earlier && LEASE_PATIENCE);
      await job.checkKeyRules();
    }
    await agree(
      earlier
        ? [`finish the interrupted repartition of ${listNames(sources)} to ${to}`]
        : await job.examine(backlog),
    );
    isOver = false;
    for (const next of steps) {
      await job.note({ next });
      await job[next]();
    }
    await write(log, [[PROGRESS, undefined]]);
    isOver = true;
    return { from: progress.from, to, keyless: job.keyless };
  } finally {
    await job?.releaseOldStores();
    await log.release(true);
    if (isOver) await store.erase(name);
  }
}
