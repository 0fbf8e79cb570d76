import { DEAD_LETTER_SINK, type Destination } from './message.js';
import { digest, quote, shellWord } from './text.js';

/** Appends to a broker name, keeping the result within the protocol's 255 bytes. */
function derive(base: string, suffix: string): string {
  const name = `${base}.${suffix}`;
  if (Buffer.byteLength(name) <= 255) return name;
  return `${name.slice(0, 64).toWellFormed()}.${digest(name, 16)}`;
}

/** The queues and exchanges that the library keeps beside a user's queue. */
export const names = {
  /** What the store and the names below go by: the queue, or one named reader of a stream. */
  scope: (queue: string, reader: string | undefined): string =>
    reader ? derive(queue, reader) : queue,
  deadLetter: (queue: string): string => derive(queue, 'dead-letter'),
  lock: (queue: string): string => derive(queue, 'rmq-stream.lock'),
  holding: (queue: string): string => derive(queue, 'rmq-stream.holding'),
  crashes: (queue: string): string => derive(queue, 'rmq-stream.crashes'),
  marker: (queue: string, lane: number): string => derive(queue, `rmq-stream.marker.${lane}`),
  partition: (queue: string, index: number): string => derive(queue, String(index)),
  partitionCount: (queue: string): string => derive(queue, 'rmq-stream.partitions'),
  outbox: (destination: string): string => derive(destination, 'rmq-stream.outbox'),
  retry: (queue: string): string => derive(queue, 'rmq-stream.retry'),
  delay: (queue: string, ms: number): string => derive(queue, `rmq-stream.delay.${ms}`),
  reader: (letters: string): string => derive(letters, 'rmq-stream.reader'),
  /** What a named state goes by, in place of the queues that feed it. */
  state: (name: string, partition: number | undefined): string =>
    derive(name, partition === undefined ? 'rmq-stream.state' : `rmq-stream.state.${partition}`),
  /** The exchange at which the instances that read a source take questions. With an ID, the queue of one party. */
  admin: (scope: string, id?: string): string =>
    derive(scope, id ? `rmq-stream.admin.${id}` : 'rmq-stream.admin'),
  /** What a store goes by while it is being made for a new count of partitions. */
  repartitioned: (home: string): string => derive(home, 'rmq-stream.new'),
  repartition: (queue: string): string => derive(queue, 'rmq-stream.repartition'),
  router: (staging: string): string => derive(staging, 'rmq-stream.out'),
  canaries: (staging: string): string => derive(staging, 'rmq-stream.canaries'),
  discard: (staging: string): string => derive(staging, 'rmq-stream.discard'),
  probe: (staging: string): string => derive(staging, 'probe'),
  staging(queue: string, lane: number, to: Destination): string {
    const queueKind = to.sink === DEAD_LETTER_SINK ? 'd' : to.partitions ? 'p' : 'q';
    const kind = to.queue === undefined ? (to.drops ? 'xd' : 'x') : queueKind;
    return derive(queue, `rmq-stream.staging.${lane}.${kind}.${to.queue ?? to.exchange}`);
  },
};

/** The queues behind a name: itself, or each of its partitions. */
export function queuesOf(queue: string, partitions: number | undefined): string[] {
  if (partitions === undefined) return [queue];
  return Array.from({ length: partitions }, (_, index) => names.partition(queue, index));
}

/** Sets a source's IDs and positions apart in the store of a named state. */
export function partOf(scope: string, stateName: string | undefined): string {
  return stateName ? `/${digest(scope, 8)}` : '';
}

export function describeDestination({
  queue,
  exchange = '',
}: {
  queue?: string | undefined;
  exchange?: string | undefined;
}): string {
  return queue === undefined ? `exchange ${quote(exchange)}` : `queue ${quote(queue)}`;
}

export const HEADERS = {
  inputCorrelationId: 'rmq-stream-correlation-id',
  stage: 'rmq-stream-stage',
  canary: 'rmq-stream-canary',
  pack: 'rmq-stream-pack',
  packChecksum: 'rmq-stream-pack-crc',
  replay: 'rmq-stream-replay',
  waiting: 'rmq-stream-waiting',
  moved: 'rmq-stream-moved',
} as const;

/** The header that names an output's input. A literal is several times faster than a computed key. */
export function causedBy(correlationId: string): Record<typeof HEADERS.inputCorrelationId, string> {
  return { 'rmq-stream-correlation-id': correlationId };
}

/** Matches the names of the library's own queues. */
export const OWN_QUEUES = '\\.(dead-letter$|rmq-stream\\.)';

/** The command that keeps policies of a lower priority off those queues. */
export function exemption(priority: number, vhost = '/'): string {
  const where = vhost === '/' ? '' : `-p ${shellWord(vhost)} `;
  return `rabbitmqctl set_policy ${where}--priority ${priority} --apply-to queues rmq-stream '${OWN_QUEUES}' '{"overflow":"reject-publish"}'`;
}
