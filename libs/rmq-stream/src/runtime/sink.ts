import { hasCode, RmqStreamError } from '../core/errors.js';
import { HealthReporter, type Log } from '../core/health.js';
import type { MessageHeaders, MessageProperties } from '../core/message.js';
import { Retrier } from '../core/retrier.js';
import { describe, quote } from '../core/text.js';
import { ignore } from '../core/waiting.js';
import type { Config } from '../options/config.js';
import type { SinkConfig } from '../options/endpoint-schemas.js';
import { invalidOptions } from '../options/validate.js';
import { Route } from '../output/route.js';
import { Sender } from '../output/sender.js';
import { type Target, targetOf } from '../output/targets.js';
import { type CallScope, getCallScope, runInCallScope } from '../processing/call-scope.js';
import type { Connections } from './connections.js';
import type { Startup } from './startup.js';

/** A sink as its user sees it. Tasks write to it through writers of their own. */
export class Sink {
  private readonly target: Target;
  private readonly health: HealthReporter;
  private readonly sender: Sender;
  private hasLoggedAttemptOutput = false;

  constructor(
    readonly config: SinkConfig,
    private readonly app: Config,
    connections: Connections,
    log: Log,
  ) {
    const route = new Route(config, false);
    this.health = new HealthReporter(`sink ${quote(config.name)}`, log);
    this.target = targetOf(route.destination, app.sinks, (name) => connections.get(name));
    this.sender = new Sender(route, this.target, this.health);
  }

  get reasons(): string[] {
    return this.health.reasons;
  }

  /** Adds an output to the running handler call of this app, if there is one, and otherwise publishes. */
  send(
    value: unknown,
    headers: MessageHeaders | undefined,
    properties: MessageProperties | undefined,
  ): Promise<void> {
    const scope = getCallScope();
    if (!scope?.plan.hasSink(this.config) || scope.status === 'succeeded') {
      return this.publish(value, headers, properties);
    }
    if (scope.status === 'failed') {
      return this.rejectSend(scope);
    }
    return new Promise((resolve) => {
      scope.addOutput(this.config.name, value, properties);
      this.logAttemptOutput(scope);
      resolve();
    });
  }

  /** Publishes outside any checkpoint, and resolves when the broker confirms. */
  publish(
    value: unknown,
    headers: MessageHeaders | undefined,
    properties: MessageProperties | undefined,
  ): Promise<void> {
    if (!this.app.idle) {
      // The sender's channels and callbacks outlive the caller, and must not inherit its scope.
      return runInCallScope(undefined, () => this.sender.send(value, headers, properties));
    }
    return Promise.reject(
      new RmqStreamError('SEND_FAILED', 'Nothing can be sent while the option "idle" is set.'),
    );
  }

  /** Creates the destination at start, so that consumers and bindings can find it before the first output. */
  async prepare(startup: Startup, stopping: AbortSignal): Promise<void> {
    const ready = startup.expect();
    const retrier = new Retrier(this.health, 'start');
    while (!stopping.aborted) {
      try {
        await this.target.ensure();
        await this.refuseDelayedExchange();
        break;
      } catch (error) {
        // An exchange often belongs to another service, which may start later. Only its feeders wait.
        if (this.config.exchange && hasCode(error, 'NOT_FOUND')) {
          this.health.notice('start', describe(error));
          break;
        }
        if (ready.failed(error)) return;
        await retrier.failed(describe(error), stopping);
      }
    }
    retrier.succeeded();
    ready.resolve();
  }

  /** A timer that a handler created is indistinguishable from its attempt, so the rule is logged once. */
  private logAttemptOutput({ handlerName }: CallScope): void {
    if (this.hasLoggedAttemptOutput) {
      return;
    }
    this.hasLoggedAttemptOutput = true;
    this.health.info(
      `send() during an attempt of ${handlerName} adds an output, which is discarded if the attempt fails. To publish regardless, call sendNow()`,
    );
  }

  private rejectSend({ handlerName }: CallScope): Promise<never> {
    const text =
      `send() was called by code that a failed attempt of ${handlerName} started, so the message was not published. ` +
      'If that code is meant to outlive the attempt, as a timer or a shared client is, call sendNow()';
    this.health.notice('failed-attempt', text);
    const rejection = Promise.reject(
      new RmqStreamError('SEND_FAILED', `Sink ${quote(this.config.name)}: ${text}.`),
    );
    // It is logged, so a caller that ignores the promise need not cause an unhandled rejection.
    rejection.catch(ignore);
    return rejection;
  }

  /** It stores each message and reports it unroutable, so each would be sent again without end. */
  private async refuseDelayedExchange(): Promise<void> {
    const { name, exchange, declare, onUnroutable, logFailuresOnly } = this.config;
    if (!exchange || onUnroutable === 'drop' || logFailuresOnly) return;
    const type = declare ? declare.type : await this.target.broker().exchangeType(exchange);
    if (type !== 'x-delayed-message') return;
    throw invalidOptions([
      `sinks.${name}: the exchange ${quote(exchange)} is of the type x-delayed-message, which reports every delayed message as unroutable. Set onUnroutable: 'drop'`,
    ]);
  }

  close(ms: number): Promise<void> {
    return this.sender.close(ms);
  }
}
