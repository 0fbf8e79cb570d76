import { queuesOf } from '../core/names.js';
import { type Config, deadLetterQueueOf } from '../options/config.js';
import { MemoryQueue } from './memory-queue.js';
import type { Exchange, MemoryServer } from './memory-server.js';

/** Creates the queues and exchanges that an app expects an operator or another service to have made. */
export function provideSurroundings(
  config: Config,
  serverOf: (connection: string) => MemoryServer,
): void {
  const queue = (connection: string, name: string, type = 'classic'): void => {
    const { queues } = serverOf(connection);
    if (!queues.has(name))
      queues.set(name, new MemoryQueue({ arguments: { 'x-queue-type': type } }));
  };
  const exchange = (connection: string, name: string, type = 'topic'): Exchange => {
    const { exchanges } = serverOf(connection);
    if (!exchanges.has(name)) exchanges.set(name, { type, bindings: new Map() });
    return exchanges.get(name)!;
  };
  const declared = [...config.sources.values(), ...config.sinks.values()]
    .filter((it) => it.declare !== false)
    .map((it) => it.queue);

  for (const sink of config.sinks.values()) {
    if (sink.exchange)
      exchange(
        sink.connection,
        sink.exchange,
        sink.declare ? sink.declare.type : undefined,
      ).catchesAll = true;
  }
  for (const source of config.sources.values()) {
    const { connection } = source;
    for (const binding of source.bindings) exchange(connection, binding.exchange, binding.type);
    if (source.deadLetter.declare === false) queue(connection, deadLetterQueueOf(source));
    if (source.declare !== false || declared.includes(source.queue)) continue;
    for (const name of queuesOf(source.queue, source.partitions))
      queue(connection, name, source.stream && 'stream');
  }
  for (const sink of config.sinks.values()) {
    if (sink.declare !== false || sink.queue === undefined || declared.includes(sink.queue))
      continue;
    for (const name of queuesOf(sink.queue, sink.partitions?.count)) queue(sink.connection, name);
  }
}
