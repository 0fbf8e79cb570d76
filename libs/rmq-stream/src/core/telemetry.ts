import type { IncomingMessage, MessageHeaders } from './message.js';

/** The span of one handler call. */
export interface HandlerSpan {
  /** Trace context for the outputs of this call. */
  readonly headers: MessageHeaders | undefined;
  run<T>(work: () => T): T;
  end(failure: { reason: string; error: unknown } | undefined): void;
}

/** Exists only when an OpenTelemetry SDK is registered, so that it costs nothing otherwise. */
export interface Telemetry {
  startHandler(queue: string, message: IncomingMessage): HandlerSpan;
  checkpointTook(queue: string, ms: number): void;
  /** Trace context for a message sent from the code that is running now. */
  activeHeaders(): MessageHeaders | undefined;
}

/** Totals since the process started. */
export class Counts {
  received = 0;
  processed = 0;
  published = 0;
  duplicates = 0;
  retries = 0;
  deferred = 0;
  deadLetters = 0;
  checkpoints = 0;
}
