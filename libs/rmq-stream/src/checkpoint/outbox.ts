import { randomBytes } from 'node:crypto';
import { pack } from '../codecs/packs.js';
import { areUsual, causeOf, usualProperties } from '../codecs/usual-properties.js';
import { MIB } from '../core/limits.js';
import type { AddressedOutput, Destination, MessageProperties, Output } from '../core/message.js';
import { serialize } from '../core/serial.js';
import type { Journal } from './journal.js';
import { KEYS } from './keys.js';

/** Outputs of one checkpoint for one destination. */
export interface OutboxEntry {
  readonly destination: Destination;
  readonly outputs: readonly Output[];
  /** Its place in the outbox, or 0 where there is no store. */
  sequence: number;
}

export type SerializedEntry = [
  destination: Destination,
  outputs: (Whole | Usual)[],
  author?: string,
];
type Whole = [routingKey: string, properties: MessageProperties, body: Buffer];
/** One with the usual properties, and the routing key and content type of the entry's first. */
type Usual = [body: Buffer, id: string | undefined, cause: string | undefined];

export const ENTRY_OUTPUTS = 2000;
const ENTRY_BYTES = 4 * MIB;

/** Groups outputs by destination, in order, packed where the sink says so. */
export function entriesOf(
  outcomes: readonly { readonly outputs: readonly AddressedOutput[] }[],
): OutboxEntry[] {
  const groups = new Map<Destination, Output[]>();
  for (const { outputs } of outcomes) {
    for (const output of outputs) {
      if (!groups.get(output.destination)?.push(output)) groups.set(output.destination, [output]);
    }
  }
  const entries: OutboxEntry[] = [];
  for (const [destination, all] of groups) {
    let outputs: Output[] = [];
    let bytes = Infinity;
    for (const output of destination.packed ? pack(all).keys() : all) {
      if (bytes >= ENTRY_BYTES || outputs.length === ENTRY_OUTPUTS) {
        entries.push({ destination, outputs: (outputs = []), sequence: 0 });
        bytes = 0;
      }
      outputs.push(output);
      bytes += output.body.length;
    }
  }
  return entries;
}

function isWhole(stored: Whole | Usual): stored is Whole {
  return typeof stored[0] === 'string';
}

function abridge(outputs: readonly Output[]): (Whole | Usual)[] {
  const first = outputs[0]!;
  return outputs.map(({ routingKey, properties, body }, index) =>
    index > 0 &&
    routingKey === first.routingKey &&
    areUsual(properties, first.properties.contentType)
      ? [body, properties.correlationId, causeOf(properties)]
      : [routingKey, properties, body],
  );
}

export function encodeEntry(
  { destination, outputs }: OutboxEntry,
  author?: string,
): SerializedEntry {
  return [destination, abridge(outputs), author];
}

export function decodeEntry([destination, stored]: SerializedEntry, sequence: number): OutboxEntry {
  const [routingKey, { contentType }] = stored[0] as Whole;
  const outputs = stored.map((it): Output =>
    isWhole(it)
      ? { routingKey: it[0], properties: it[1], body: it[2] }
      : { routingKey, properties: usualProperties(contentType, it[1], it[2]), body: it[0] },
  );
  return { destination, outputs, sequence };
}

/** The committed outputs that may not have reached their destination yet. */
export class Outbox {
  /** Names this lease. A restored store uses sequence numbers again, but never under the same author. */
  private readonly author = randomBytes(12).toString('base64url');
  private readonly earlierAuthors = new Map<number, string | undefined>();

  constructor(private readonly journal: Journal) {}

  /** With its sequence number, this names an entry for good. Call `all` first, for those of earlier leases. */
  authorOf(sequence: number): string {
    return this.earlierAuthors.get(sequence) ?? this.author;
  }

  /** Numbers the entries, and adds them to a commit's writes. */
  add(entries: readonly OutboxEntry[], writes: Map<string, Buffer | undefined>): void {
    for (const entry of entries) {
      entry.sequence = ++this.journal.meta.sequence;
      writes.set(KEYS.outbox(entry.sequence), serialize(encodeEntry(entry, this.author)));
    }
  }

  async read(sequence: number): Promise<readonly Output[]> {
    return decodeEntry((await this.journal.get<SerializedEntry>(KEYS.outbox(sequence)))!, sequence)
      .outputs;
  }

  async *all(): AsyncGenerator<OutboxEntry> {
    for await (const [key, stored] of this.journal.entries<SerializedEntry>('outbox')) {
      const sequence = Number(key.slice(-16));
      this.earlierAuthors.set(sequence, stored[2]);
      yield decodeEntry(stored, sequence);
    }
  }

  forget(sequence: number): void {
    this.journal.forget(KEYS.outbox(sequence));
  }
}
