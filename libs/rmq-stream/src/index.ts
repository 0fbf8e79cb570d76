export type {
  ClosedWindow,
  FiredTimer,
  KeyedState,
  SqlTransaction,
  StreamContext,
  Timers,
  TransactionContext,
} from './core/context.js';
export {
  type ErrorCode,
  NonRetryableError,
  RetryLaterError,
  RmqStreamError,
} from './core/errors.js';
export type { Codec, Envelope, IncomingMessage, MessageProperties } from './core/message.js';
export type { InFlightReport, KeyReport, PendingMessage } from './core/reports.js';
export type {
  CheckpointStore,
  Commit,
  Entry,
  IdWrite,
  IsolationLevel,
  Lease,
  OutboxRow,
  OutboxRowSelection,
  OutboxTable,
  OutboxTopic,
  Permits,
  Rejection,
  Sharing,
  StoreChange,
  StoreTransaction,
  TransactionCommit,
  TransactionFailure,
  TransactionHost,
  TransactionOptions,
} from './core/store.js';
export type {
  DeadLetterFilter,
  ReplayOptions,
  ReplayReport,
} from './dead-letters/dead-letter-queue.js';
export type { DeadLetter, DeadLetterReason } from './dead-letters/letter.js';
export { CheckpointService } from './nest/checkpoint.service.js';
export type {
  BatchOptions,
  HandlerOptions,
  KeyedOptions,
  WindowOptions,
} from './nest/handler-options.js';
export { RmqStreamHealthIndicator, type StreamHealth } from './nest/health.indicator.js';
export { InjectSink, InjectSource } from './nest/inject.js';
export { RmqSink } from './nest/rmq-sink.js';
export { RmqSource } from './nest/rmq-source.js';
export { type RmqStreamAsyncOptions, RmqStreamModule } from './nest/rmq-stream.module.js';
export { StreamHandler } from './nest/stream-handler.decorator.js';
export { getSinkToken, getSourceToken } from './nest/tokens.js';
export type { ConnectionOptions } from './options/connection-schema.js';
export type { SinkOptions, SourceOptions } from './options/endpoint-schemas.js';
export type { RmqStreamFeatureOptions, RmqStreamOptions } from './options/module-schema.js';
export type { CompletedCheckpoint } from './runtime/checkpoint-coordinator.js';
export type { SourceStatus } from './runtime/status.js';
export { EmbeddedStore } from './stores/embedded-store.js';
