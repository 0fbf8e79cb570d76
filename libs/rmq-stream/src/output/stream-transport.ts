import { ENTRY_OUTPUTS, type Outbox } from '../checkpoint/outbox.js';
import type { Refusal } from '../core/broker.js';
import type { Destination, Output } from '../core/message.js';
import type { StreamPublisher } from '../core/stream-protocol.js';
import { describe, digest } from '../core/text.js';
import { childOf, ignore, onAbort } from '../core/waiting.js';
import type { Target } from './targets.js';
import type { Link, Transport } from './writer.js';

/**
 * Writes to a stream, or to its partitions, over the stream protocol. An output's publisher and
 * number are fixed by its place in the outbox, so the broker drops whatever is sent twice.
 */
export class StreamTransport implements Transport {
  readonly destination: Destination;
  readonly staysOpen = false;
  readonly grace = 500;
  /** Keeps two writers to one stream, whose numbers do not rise together, from sharing a name. */
  private readonly suffix: string;

  constructor(
    private readonly target: Target,
    private readonly outbox?: Outbox,
    writer = '',
  ) {
    this.destination = target.destination;
    this.suffix = digest(writer, 6);
  }

  async open(): Promise<Link> {
    const { queue, partitions } = this.destination;
    await this.target.ensure();
    const loss = childOf();
    const publishers = new Map<string, Promise<StreamPublisher>>();
    const connected: StreamPublisher[] = [];
    const connect = async (stream: string): Promise<StreamPublisher> => {
      const publisher = await this.target.broker().streams!.openPublisher(stream);
      onAbort(publisher.lost, () => loss.abort(publisher.lost.reason));
      connected.push(publisher);
      return publisher;
    };
    // Each has a connection, and a task often writes to only one of many partitions.
    const publisherOf = (stream: string): Promise<StreamPublisher> =>
      publishers.get(stream) ?? publishers.set(stream, connect(stream)).get(stream)!;
    if (!partitions) await publisherOf(queue!);
    return {
      lost: loss.signal,
      get blocked() {
        return connected.find(({ blocked }) => blocked)?.blocked;
      },
      send: (outputs, sequence, entry) => this.send(publisherOf, outputs, sequence, entry),
      close: async () =>
        void (await Promise.all(
          [...publishers.values()].map((it) => it.then((open) => open.close(), ignore)),
        )),
    };
  }

  private async send(
    publisherOf: (stream: string) => Promise<StreamPublisher>,
    outputs: readonly Output[],
    sequence: number,
    entry: readonly Output[],
  ): Promise<Refusal[]> {
    const publisher =
      sequence > 0 && `rmq-stream.${this.outbox!.authorOf(sequence)}.${this.suffix}`;
    const wanted = outputs === entry ? undefined : new Set(outputs);
    const shares = new Map<string, { outputs: Output[]; numbers: number[] }>();
    entry.forEach((output, index) => {
      if (wanted && !wanted.has(output)) return;
      let share = shares.get(output.routingKey);
      if (!share) shares.set(output.routingKey, (share = { outputs: [], numbers: [] }));
      share.outputs.push(output);
      share.numbers.push(sequence * ENTRY_OUTPUTS + index);
    });
    const refusals = [...shares].map(([stream, { outputs, numbers }]) =>
      publisherOf(stream).then(
        (it) => it.publish(outputs, publisher ? { publisher, numbers } : undefined),
        (error: unknown) =>
          outputs.map((output): Refusal => ({
            output,
            kind: 'interrupted',
            reason: describe(error),
          })),
      ),
    );
    return (await Promise.all(refusals)).flat();
  }
}
