import { KEYS } from '../checkpoint/keys.js';
import type { Position, Write } from '../checkpoint/outcome.js';
import { decoderOf } from '../codecs/codecs.js';
import type { IncomingMessage } from '../core/message.js';
import { isTable } from '../core/properties.js';
import { serialize } from '../core/serial.js';
import { asText } from '../core/text.js';
import type { ItemOutcome } from '../processing/item-outcome.js';

/** Where a message had the key that its handler gave it. A repartition checks its flags against that. */
export interface KeyPlaces {
  /** Paths into its JSON body. */
  readonly fields: readonly string[];
  readonly headers: readonly string[];
}

const DEEPEST = 8;
const MOST_PLACES = 20;

/** Records the places for a session's first keyed message. It stores names, and nothing of their values. */
export class KeyPlaceRecorder implements Position<ItemOutcome> {
  private isDone = false;

  constructor(
    private readonly member: number,
    private readonly part: string,
  ) {}

  writesAfter(outcomes: readonly ItemOutcome[]): Write[] {
    if (this.isDone) return [];
    const sample = outcomes.find(
      ({ kind, member, item }) =>
        kind === 'done' && member === this.member && !item.fires && item.handler!.config.key,
    )?.item;
    if (!sample) return [];
    this.isDone = true;
    const { message } = sample.record;
    const places: KeyPlaces = {
      fields: pathsTo(sample.key!, jsonOf(message), DEEPEST),
      headers: pathsTo(sample.key!, message.properties.headers, 1),
    };
    return [[KEYS.keyPlaces(this.part), serialize(places)]];
  }

  committed(): void {}
}

function jsonOf(message: IncomingMessage): unknown {
  try {
    return decoderOf({ codec: 'json' })(message).value;
  } catch {
    return undefined;
  }
}

function pathsTo(key: string, value: unknown, depth: number): string[] {
  if (depth === 0 || !(isTable(value) || Array.isArray(value))) return [];
  return Object.entries(value)
    .flatMap(([name, item]) =>
      asText(item) === key ? name : pathsTo(key, item, depth - 1).map((it) => `${name}.${it}`),
    )
    .slice(0, MOST_PLACES);
}
