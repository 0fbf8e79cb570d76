// Single messages that the library writes to its own queues.
import { blockedError, type PublisherChannel, type Refusal } from './broker.js';
import { RmqStreamError } from './errors.js';
import type { Output } from './message.js';
import { quote } from './text.js';
import { atMost } from './waiting.js';

const CONFIRM_WAIT = 3000;

/** Resolves with nothing once the broker has confirmed. Its silence is a refusal too, and an alarm is an error. */
export async function publishNote(
  publisher: PublisherChannel,
  note: Output,
  exchange = '',
): Promise<Refusal | undefined> {
  const refusals = await atMost(CONFIRM_WAIT, publisher.publish(exchange, [note]));
  if (refusals) return refusals[0];
  if (publisher.blocked) throw blockedError(publisher.blocked);
  return { output: note, kind: 'interrupted', reason: 'the broker has not confirmed' };
}

export function cannotWrite({ output, reason }: Refusal): RmqStreamError {
  return new RmqStreamError(
    'BROKER_UNAVAILABLE',
    `Cannot write to ${quote(output.routingKey)}: ${reason}`,
  );
}
