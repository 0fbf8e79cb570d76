import type { Broker, Refusal } from '../core/broker.js';
import type { HealthReporter } from '../core/health.js';
import { type Destination, isOwnQueue } from '../core/message.js';
import { type Config, deadLetterQueueOf } from '../options/config.js';
import type { SinkConfig, SourceConfig } from '../options/endpoint-schemas.js';
import {
  ensureDeadLetters,
  ensureDelayQueue,
  ensureDestination,
  ensureQueue,
  KEEPING,
} from '../topology/ensure.js';
import { cannotDeliver } from './writer.js';

/** A destination, with what it takes to reach it. */
export interface Target {
  readonly destination: Destination;
  /** Absent for the library's own queues, and for a sink that has left the options. */
  readonly sink: SinkConfig | undefined;
  /** Looked up late: a stored output may name a connection that is gone, which health then reports. */
  broker(): Broker;
  /** Checks or creates the destination. */
  ensure(): Promise<void>;
}

/** `source` is the one whose dead letters may go there. */
export function targetOf(
  destination: Destination,
  sinks: Config['sinks'],
  brokerOf: (connection: string) => Broker,
  source?: SourceConfig,
): Target {
  const { queue, exchange, connection, partitions } = destination;
  const writesThere = (candidate: SinkConfig | undefined): boolean =>
    candidate !== undefined &&
    candidate.queue === queue &&
    (candidate.exchange ?? '') === exchange &&
    candidate.connection === connection &&
    candidate.partitions?.count === partitions;
  // An output of an earlier release, or of another app, may name its sink differently.
  const candidates = isOwnQueue(destination)
    ? []
    : [sinks.get(destination.sink), ...sinks.values()];
  const sink = candidates.find(writesThere);
  const broker = (): Broker => brokerOf(connection);
  const ensure = async (): Promise<void> => {
    if (!isOwnQueue(destination)) await ensureDestination(broker(), destination, sink);
    else if (destination.delay) await ensureDelayQueue(broker(), queue!, destination.delay);
    else if (source && queue === deadLetterQueueOf(source))
      await ensureDeadLetters(broker(), source);
    else await ensureQueue(broker(), queue!, undefined, { ...KEEPING, isNeededNow: true });
  };
  return { destination, sink, broker, ensure };
}

/** A stored output may be for the stream protocol on a connection that no longer has it. It then goes over AMQP. */
export function isStreamed(target: Target): boolean {
  try {
    return !!target.destination.streamed && !!target.broker().streams;
  } catch {
    return false;
  }
}

/** Whether the sink's options give this output up. Says so in the log when they do. */
export function dropsRefusal(
  { sink, destination }: Target,
  { kind, reason }: Refusal,
  health: HealthReporter,
): boolean {
  const drops = sink?.logFailuresOnly
    ? kind !== 'interrupted' && kind !== 'denied'
    : kind === 'unroutable' && sink?.onUnroutable === 'drop';
  if (drops)
    health.notice(
      `drop ${destination.sink}`,
      `dropped an output: ${cannotDeliver(destination, reason)}`,
    );
  return drops;
}
