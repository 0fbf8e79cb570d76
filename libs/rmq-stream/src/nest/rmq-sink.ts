import { misuse } from '../core/errors.js';
import type { MessageProperties } from '../core/message.js';
import { runInCallScope } from '../processing/call-scope.js';
import type { Runtime } from '../runtime/runtime.js';

/** A sink, as `@InjectSink(name)` gives it. */
export class RmqSink<Value = unknown> {
  readonly #runtime: Runtime;

  constructor(
    readonly name: string,
    runtime: Runtime,
  ) {
    this.#runtime = runtime;
  }

  /**
   * Outside a handler, publishes with a random ID and resolves when the broker confirms.
   *
   * During a handler's attempt, adds an output to that attempt as `ctx.emit` does, and resolves at
   * once. The output has a derived ID, and is published only if the attempt succeeds.
   *
   * Rejects with `SEND_FAILED` if the broker refuses the message, after `sendTimeout`, or if the
   * calling code was started by an attempt that has failed.
   */
  send(value: Value, properties?: MessageProperties): Promise<void> {
    return this.#runtime
      .sink(this.name)
      .send(value, this.#runtime.telemetry?.activeHeaders(), properties);
  }

  /** Publishes as `send()` does outside a handler, wherever it is called. In a handler, every attempt publishes again. */
  sendNow(value: Value, properties?: MessageProperties): Promise<void> {
    return this.#runtime
      .sink(this.name)
      .publish(value, this.#runtime.telemetry?.activeHeaders(), properties);
  }

  /**
   * Sends if, and only if, the transaction commits. It must be one of the client that the
   * `PostgresStore` runs on. Await this before the transaction ends.
   *
   * Rejects with `INVALID_USE` if `transaction` is a pool, a root client or a transaction that has ended.
   */
  async sendOnCommit(
    transaction: unknown,
    value: Value,
    properties?: MessageProperties,
  ): Promise<void> {
    const { outbox, telemetry } = this.#runtime;
    if (!outbox) throw misuse('sendOnCommit() needs a PostgresStore as checkpoint.store.');
    const { config } = this.#runtime.sink(this.name);
    // The first call starts a relay, which must not inherit the scope of a calling handler.
    await runInCallScope(undefined, () =>
      outbox.send(config, transaction, value, telemetry?.activeHeaders(), properties),
    );
  }
}
