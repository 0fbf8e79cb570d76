import { Injectable } from '@nestjs/common';
import type { OutboxStatus } from '../runtime/outbox-service.js';
import { Runtime } from '../runtime/runtime.js';
import type { SourceHealth } from '../runtime/status.js';

const NOT_STARTED =
  'the streams start when the app is initialised. Call app.init() or app.listen()';

export interface StreamHealth {
  status: 'up' | 'down';
  /** Why it is down. */
  reason?: string;
  sources: Record<string, SourceHealth['state']>;
  /** Once `sendOnCommit` has been used. */
  outbox?: OutboxStatus;
}

/** Down while a source is stalled or cut off, or a sink cannot be reached. A standby or a pause is up. */
@Injectable()
export class RmqStreamHealthIndicator {
  readonly #runtime: Runtime;

  constructor(runtime: Runtime) {
    this.#runtime = runtime;
  }

  /** Gives a result in the form that Terminus expects. It asks nothing of the broker. */
  check<Key extends string = 'streams'>(key: Key = 'streams' as Key): Record<Key, StreamHealth> {
    const sources = [...this.#runtime.sources].map(([name, { health }]) => ({ name, ...health }));
    const sinks = [...this.#runtime.sinks].map(([name, { reasons }]) => ({ name, reasons }));
    const { hasStarted, health: app } = this.#runtime;
    const whole = { name: 'app', reasons: hasStarted ? app.reasons : [NOT_STARTED] };
    const { outbox } = this.#runtime;
    const reasons = [
      whole,
      ...sources,
      ...sinks,
      { name: 'outbox', reasons: outbox?.reasons ?? [] },
    ].flatMap((it) => it.reasons.map((reason) => `${it.name}: ${reason}`));
    const health: StreamHealth = {
      ...(reasons.length > 0 ? { status: 'down', reason: reasons.join('; ') } : { status: 'up' }),
      sources: Object.fromEntries(sources.map(({ name, state }) => [name, state])),
      ...(outbox?.status && { outbox: outbox.status }),
    };
    return { [key]: health } as Record<Key, StreamHealth>;
  }
}
