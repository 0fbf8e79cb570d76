/** A consumer that has no credit. The broker counts it as use of its queue, and delivers nothing to it. */
export interface IdleConsumer {
  /** Aborts when the queue is deleted or the connection is lost. */
  readonly lost: AbortSignal;
  /** Removes the consumer, which restarts the queue's expiry timer. Never rejects. */
  cancel(): Promise<void>;
}

/** Starts idle consumers on one broker, over a connection that it opens on demand. */
export interface IdleConsumers {
  /**
   * Resolves with `undefined` on a broker that is not RabbitMQ. Rejects with `ACCESS_REFUSED` or
   * `INVALID_OPTIONS` if a retry cannot succeed.
   */
  start(queue: string): Promise<IdleConsumer | undefined>;
  close(): Promise<void>;
}
