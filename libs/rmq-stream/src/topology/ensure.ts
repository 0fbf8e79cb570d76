import type { Broker, ChannelHook, QueueInfo, QueueSpec } from '../core/broker.js';
import { hasCode, RmqStreamError } from '../core/errors.js';
import { LIMITS } from '../core/limits.js';
import type { Destination } from '../core/message.js';
import { names, queuesOf } from '../core/names.js';
import { quote, shellWord } from '../core/text.js';
import { deadLetterQueueOf } from '../options/config.js';
import type { Declaration, SinkConfig, SourceConfig } from '../options/endpoint-schemas.js';

/** For queues whose messages must outlast a power cut, a node's death and any number of reads. */
export const KEEPING: QueueSpec = {
  // A policy may set a length limit, past which the default is to drop the oldest message.
  arguments: { 'x-queue-type': 'quorum', 'x-overflow': 'reject-publish' },
  unlimitedReturns: true,
};

/** Uses a queue as it is, or creates it, or holds it to a declaration, as `declare` says. */
export async function ensureQueue(
  broker: Broker,
  name: string,
  declare: Declaration,
  whenMissing: QueueSpec = {},
): Promise<void> {
  if (declare) {
    const type = declare.type && { 'x-queue-type': declare.type };
    const spec = { durable: declare.durable, arguments: { ...declare.arguments, ...type } };
    return broker.declareQueue(name, spec).catch(explainConflict);
  }
  if (await broker.inspectQueue(name).catch(declare === false ? presumed : undefined)) return;
  if (declare === false) {
    throw new RmqStreamError(
      'NOT_FOUND',
      `The queue ${quote(name)} does not exist, and "declare" is false. Create it, or remove that option`,
    );
  }
  await broker.declareQueue(name, whenMissing).catch((error: unknown) => {
    // Someone else created it in the meantime, with arguments of their own.
    if (!hasCode(error, 'TOPOLOGY_CONFLICT')) throw error;
  });
}

/** From 4.2.6 a user may be allowed to publish to a queue, and not to ask whether it exists. */
export function presumed(error: unknown): QueueInfo {
  if (hasCode(error, 'ACCESS_REFUSED')) return { messages: 0, consumers: 0 };
  throw error;
}

function explainConflict(error: unknown): never {
  if (!hasCode(error, 'TOPOLOGY_CONFLICT')) throw error;
  throw new RmqStreamError(
    'TOPOLOGY_CONFLICT',
    `${error.message}. Make "declare" agree with what exists, or leave it out to use that as it is`,
  );
}

/** Stands for the count while it is being changed. */
export const REPARTITIONING = 0;

export function beingRepartitioned(queue: string): RmqStreamError {
  return new RmqStreamError(
    'TOPOLOGY_CONFLICT',
    `${quote(queue)} is being repartitioned. If "rmq-stream store repartition" was interrupted, run it again`,
  );
}

function createPartitionCountSpec(count: number): QueueSpec {
  return { arguments: { 'x-queue-type': 'quorum', 'x-max-length': count } };
}

/** Returns the recorded partition count of `queue`, or `undefined` if it has none. */
export async function pinnedPartitions(broker: Broker, queue: string): Promise<number | undefined> {
  const record = names.partitionCount(queue);
  if (!(await broker.inspectQueue(record))) {
    return undefined;
  }
  const reportedCount = (await broker.queueArguments(record))['x-max-length'];
  if (typeof reportedCount === 'number') {
    return reportedCount;
  }
  // The broker does not disclose the value for a long name, but it accepts only the right one.
  for (let count = REPARTITIONING; ; count++) {
    try {
      await broker.declareQueue(record, createPartitionCountSpec(count));
      return count;
    } catch (error) {
      if (!hasCode(error, 'TOPOLOGY_CONFLICT') || count === LIMITS.partitions) {
        throw error;
      }
    }
  }
}

/** The count is kept as the argument of an empty queue, so that the broker refuses another. */
export async function pinPartitions(broker: Broker, queue: string, count: number): Promise<void> {
  try {
    await broker.declareQueue(names.partitionCount(queue), createPartitionCountSpec(count));
  } catch (error) {
    if (!hasCode(error, 'TOPOLOGY_CONFLICT')) throw error;
    const current = await pinnedPartitions(broker, queue);
    if (current === REPARTITIONING) throw beingRepartitioned(queue);
    throw new RmqStreamError(
      'TOPOLOGY_CONFLICT',
      `${quote(queue)} has ${current} partitions, not ${count}. A new count moves keys away from their state and order. ` +
        `Stop the app and its producers, and run: rmq-stream store repartition ${shellWord(queue)} --to ${count}`,
    );
  }
}

async function runHook(broker: Broker, hook: ChannelHook | undefined): Promise<void> {
  if (hook) await broker.runHook(hook);
}

/** `queue` is the source's queue or one of its partitions. */
export async function ensureSource(
  broker: Broker,
  source: SourceConfig,
  queue: string,
): Promise<void> {
  await runHook(broker, source.setupTopology);
  if (source.partitions) await pinPartitions(broker, source.queue, source.partitions);
  const whenMissing = source.stream && { arguments: { 'x-queue-type': 'stream' } };
  await ensureQueue(broker, queue, source.declare, whenMissing);
  for (const binding of source.bindings) {
    const { exchange, type } = binding;
    if (type) await broker.declareExchange(exchange, { type }).catch(explainConflict);
    await broker.bind(queue, binding);
  }
  await ensureDeadLetters(broker, source);
}

export function ensureDeadLetters(broker: Broker, source: SourceConfig): Promise<void> {
  // A source that may create no queue of its own still needs somewhere to put its dead letters.
  return ensureQueue(broker, deadLetterQueueOf(source), source.deadLetter.declare, KEEPING);
}

/** `sink` is absent for an output that was committed under options that have changed since. */
export async function ensureDestination(
  broker: Broker,
  { queue, partitions, exchange }: Destination,
  sink: SinkConfig | undefined,
): Promise<void> {
  await runHook(broker, sink?.setupTopology);
  if (queue !== undefined) {
    if (partitions && sink) await pinPartitions(broker, queue, partitions);
    for (const name of queuesOf(queue, partitions)) await ensureQueue(broker, name, sink?.declare);
  } else if (sink?.declare) {
    await broker
      .declareExchange(exchange, { ...sink.declare, type: sink.declare.type! })
      .catch(explainConflict);
  } else if (!(await broker.hasExchange(exchange).catch(presumed))) {
    throw new RmqStreamError(
      'NOT_FOUND',
      `The exchange ${quote(exchange)} does not exist. Create it, or give the sink declare: { type }`,
    );
  }
}

/** A message's own TTL acts only at the head of a queue, so each delay has a queue of its own. */
export async function ensureDelayQueue(
  broker: Broker,
  name: string,
  { ms, then }: NonNullable<Destination['delay']>,
): Promise<void> {
  await ensureQueue(broker, then, undefined, KEEPING);
  const onward = {
    'x-dead-letter-exchange': '',
    'x-dead-letter-routing-key': then,
    'x-dead-letter-strategy': 'at-least-once',
  };
  await ensureQueue(broker, name, undefined, {
    ...KEEPING,
    isNeededNow: true,
    arguments: { ...KEEPING.arguments, ...onward, 'x-message-ttl': ms },
  });
}
