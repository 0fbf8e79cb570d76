import type { Binding } from '../core/broker.js';
import { type Clock, systemClock } from '../core/clock.js';
import type { MessageHeaders, Output } from '../core/message.js';
import { HEADERS } from '../core/names.js';
import { topicMatcher } from '../core/topic.js';
import type { MemoryQueue, Stored } from './memory-queue.js';

export interface Exchange {
  readonly type: string;
  /** Each leads to a queue, or to another exchange. */
  readonly bindings: Map<string, Binding & { readonly queue?: string; readonly onward?: string }>;
  /** Takes what no binding matches, as if some other service were listening. */
  catchesAll?: boolean;
}

function routes(type: string, binding: Binding, { routingKey, properties }: Output): boolean {
  if (type === 'fanout') return true;
  if (type === 'topic') return topicMatcher(binding.routingKey)(routingKey);
  if (type !== 'headers') return binding.routingKey === routingKey;
  const { 'x-match': match, ...wanted }: MessageHeaders = binding.arguments ?? {};
  return Object.entries(wanted)[match === 'any' ? 'some' : 'every'](([name, value]) =>
    value === null
      ? properties.headers?.[name] !== undefined
      : properties.headers?.[name] === value,
  );
}

/** What a broker keeps when its clients come and go. */
export class MemoryServer {
  readonly queues = new Map<string, MemoryQueue>();
  readonly exchanges = new Map<string, Exchange>();
  readonly locks = new Set<string>();
  /** Every message that a client or a dead-lettering got routed. */
  readonly routed: (Output & { readonly exchange: string })[] = [];

  constructor(private readonly clock: Clock = systemClock) {}

  publish(exchange: string, output: Output, carried = 0): 'confirmed' | 'unroutable' | 'full' {
    const reached = this.reach(exchange, output);
    const names = reached.flatMap((name) =>
      name === ''
        ? output.routingKey
        : this.matching(name, output).flatMap(({ queue }) => queue ?? []),
    );
    const queues = [...new Set(names)].flatMap((name) => this.queues.get(name) ?? []);
    if (queues.length === 0 && !reached.some((name) => this.exchanges.get(name)?.catchesAll))
      return 'unroutable';
    if (queues.filter((queue) => !queue.enqueue(exchange, output, carried)).length > 0)
      return 'full';
    for (const queue of queues) {
      const ttl = Number(queue.arguments['x-message-ttl'] ?? 0);
      // Only the library's delay queues, which nothing consumes, are known to expire their oldest.
      if (ttl > 0 && output.properties.headers?.[HEADERS.waiting])
        this.clock.after(ttl, () => this.deadLetter(queue, queue.next()!));
    }
    if (output.properties.headers?.[HEADERS.canary] === undefined)
      this.routed.push({ ...output, exchange: reached.at(-1)! });
    return 'confirmed';
  }

  private reach(exchange: string, output: Output): string[] {
    return [
      exchange,
      ...this.matching(exchange, output).flatMap(({ onward }) =>
        onward ? this.reach(onward, output) : [],
      ),
    ];
  }

  private matching(exchange: string, output: Output): Parameters<Exchange['bindings']['set']>[1][] {
    const found = this.exchanges.get(exchange);
    return [...(found?.bindings.values() ?? [])].filter((it) => routes(found!.type, it, output));
  }

  deadLetter(from: MemoryQueue, { routingKey, body, properties, returns }: Stored): void {
    const { 'x-dead-letter-exchange': exchange, 'x-dead-letter-routing-key': key = routingKey } =
      from.arguments;
    if (typeof exchange !== 'string') return;
    const headers = { ...properties.headers, 'x-death': [{ count: 1, reason: 'rejected' }] };
    const output = { routingKey: key as string, body, properties: { ...properties, headers } };
    this.publish(exchange, output, from.type === 'quorum' ? returns + 1 : 0);
  }
}
