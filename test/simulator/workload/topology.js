import { queuesOf } from '../library.js';
import { getTablePartitionCount } from './app.js';

/** Matches the queues that carry the workload, and captures their role. */
const WORKLOAD_QUEUE = /^(upstream|input|joined|table|output|final|late)(\.\d+)?$/;
const PENDING_WORK_QUEUE = /\.rmq-stream\.(holding|retry|delay\.\d+)$/;
const STAGING_QUEUE = /\.rmq-stream\.staging\.(?!.*\.(canaries|discard|probe)$)/;

/** Returns the name of a workload queue without its partition, or `undefined` for another queue. */
export function getQueueRole({ name }) {
  return WORKLOAD_QUEUE.exec(name)?.[1];
}

export function isDeadLetterQueue({ name }) {
  return name.endsWith('.dead-letter') && !name.includes('.staging.');
}

/** The role of the queue in which results end. Another program reads it, and the queue 'late'. */
export function getLastRole(options) {
  return options['job.downstream'] ? 'final' : 'output';
}

/** Returns the queues that have messages which the app has yet to handle or deliver. */
export function findBusyQueues(server, options) {
  const terminalRoles = [getLastRole(options), 'late', undefined];
  return [...server.queues.values()].filter(
    (queue) =>
      queue.totalCount > 0 &&
      (PENDING_WORK_QUEUE.test(queue.name) ||
        STAGING_QUEUE.test(queue.name) ||
        !terminalRoles.includes(getQueueRole(queue))) &&
      // The padding of a pending-count check is empty, and is no work.
      (queue.worker.size > 0 || queue.listMessages().some(({ body }) => body.length > 0)),
  );
}

/** Binds the queue 'output' to the sink's exchange, as its consumer would. */
export function bindOutputQueue(server, options) {
  const exchange = options['sink.exchange'];
  if (exchange) {
    server.declareExchange(exchange, options['sink.declare.type']);
    server.declareQueue('output', {});
    server.bind('queue', 'output', { exchange, routingKey: options['sink.routingKey'] });
  }
}

/** Creates what an operator or a producer has created before the app first starts. */
export function declareTopology(server, options) {
  const declareQueues = (name, partitionCount, args) =>
    queuesOf(name, partitionCount).forEach((queue) =>
      server.declareQueue(queue, { arguments: args }),
    );
  const type = options['source.declare.type'];
  const args = { ...options['source.declare.arguments'], ...(type && { 'x-queue-type': type }) };
  declareQueues('input', options['source.partitions'], args);
  if (options['job.join']) {
    declareQueues('joined', options['source.partitions'], args);
  }
  if (options['job.lookup']) {
    declareQueues('table', getTablePartitionCount(options), {});
  }
  if (options['producer.kind'] === 'upstream') {
    declareQueues('upstream', undefined, {});
  }
  const exchange = options['source.bindings.exchange'];
  if (exchange) {
    server.declareExchange(exchange, options['source.bindings.type']);
    server.bind('queue', 'input', { exchange, routingKey: options['source.bindings.routingKey'] });
  }
  bindOutputQueue(server, options);
  if (options['broker.policy']) {
    const pattern = '^(?!(output|final|late)(\\.\\d+)?$)';
    server.setPolicy({ name: 'all', pattern, priority: 0, definition: options['broker.policy'] });
  }
  if (options['sink.maxLength']) {
    limitSinkLength(server, 'output', options['sink.maxLength']);
  }
}

export function limitSinkLength(server, role, maxLength) {
  const definition = { 'max-length': maxLength, overflow: 'reject-publish' };
  server.setPolicy({ name: role, pattern: `^${role}(\\.\\d+)?$`, priority: 1, definition });
}
