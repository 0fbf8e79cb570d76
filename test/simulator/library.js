// Everything that the simulator uses of the built library.
export { repartition } from '../../dist/esm/admin/repartition/repartition.js';
export { seek } from '../../dist/esm/admin/seek.js';
export { pack, unpack } from '../../dist/esm/codecs/packs.js';
export { blockedError } from '../../dist/esm/core/broker.js';
export { systemClock } from '../../dist/esm/core/clock.js';
export {
  hasCode,
  NonRetryableError,
  RetryLaterError,
  RmqStreamError,
  unavailable,
} from '../../dist/esm/core/errors.js';
export { Fifo } from '../../dist/esm/core/fifo.js';
export { asDelivered } from '../../dist/esm/core/header-values.js';
export { queuesOf } from '../../dist/esm/core/names.js';
export { TOPIC_PREFIX } from '../../dist/esm/core/store.js';
export { topicMatcher } from '../../dist/esm/core/topic.js';
export { readLetter } from '../../dist/esm/dead-letters/letter.js';
export { resolveConfig } from '../../dist/esm/options/config.js';
export { connectionSchema } from '../../dist/esm/options/connection-schema.js';
export { sinkSchema, sourceSchema } from '../../dist/esm/options/endpoint-schemas.js';
export { checkHandlers } from '../../dist/esm/options/handler-rules.js';
export { handlerSchema } from '../../dist/esm/options/handler-schema.js';
export { moduleSchema } from '../../dist/esm/options/module-schema.js';
export { validate } from '../../dist/esm/options/validate.js';
export { partitionOf } from '../../dist/esm/output/route.js';
export { enableCallTracking } from '../../dist/esm/processing/call-scope.js';
export { takeLock } from '../../dist/esm/rabbitmq/lock.js';
export { probeQueueArguments } from '../../dist/esm/rabbitmq/queue-arguments.js';
export { CheckpointCoordinator } from '../../dist/esm/runtime/checkpoint-coordinator.js';
export { Runtime } from '../../dist/esm/runtime/runtime.js';
export { decodeStored } from '../../dist/esm/state/storable.js';
export { optionsSchema as postgresSchema } from '../../dist/esm/stores/postgres/store-options.js';
export { RmqStreamHealthIndicator } from '../../dist/esm/nest/health.indicator.js';
