import type { HealthReporter } from '../core/health.js';
import type { Destination, Output } from '../core/message.js';
import { describe } from '../core/text.js';
import { childOf } from '../core/waiting.js';
import type { Target } from './targets.js';
import type { Link, Transport } from './writer.js';

/** Publishes straight to the destination. What is unconfirmed when a link breaks may repeat. */
export class DirectTransport implements Transport {
  readonly destination: Destination;
  readonly staysOpen = false;
  readonly grace = 500;

  constructor(
    private readonly target: Target,
    private readonly health: HealthReporter,
  ) {
    this.destination = target.destination;
  }

  async open(): Promise<Link> {
    const { exchange, queue } = this.destination;
    await this.target.ensure();
    const publisher = await this.target.broker().openPublisher(this.target.sink?.setupChannel);
    const loss = childOf(publisher.lost);
    return {
      lost: loss.signal,
      get blocked() {
        return publisher.blocked;
      },
      send: async (outputs) => {
        const refusals = await publisher.publish(exchange, outputs);
        const returned = refusals.filter(({ kind }) => kind === 'unroutable');
        for (const { output } of returned) this.report(output);
        // A queue that is gone is made again by the next link, even if these outputs are dropped.
        if (returned[0] && queue !== undefined) loss.abort(new Error(returned[0].reason));
        return refusals;
      },
      close: () => publisher.close(),
    };
  }

  private report({ routingKey, body, properties }: Output): void {
    const output = { exchange: this.destination.exchange, routingKey, body, properties };
    Promise.resolve()
      .then(() => this.target.sink?.onReturn?.(output))
      .catch((error: unknown) =>
        this.health.notice('onReturn', `onReturn failed: ${describe(error)}`),
      );
  }
}
