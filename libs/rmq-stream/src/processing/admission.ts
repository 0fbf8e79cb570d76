import type { WholePack } from '../codecs/packs.js';
import { LIMITS } from '../core/limits.js';
import { asText, describe, digest, isGarbled, quote } from '../core/text.js';
import { type Dedup, idKey } from '../state/dedup.js';
import { digestOf } from '../state/digest.js';
import type { FormerIds } from '../state/former-ids.js';
import { computeIdentity, NO_OWN_ID } from '../state/identity.js';
import { decodeStored } from '../state/storable.js';
import { refusal } from './failure.js';
import type { Firing, Firings } from './firing.js';
import type { Handler, Plan } from './plan.js';
import type { InputRecord } from './record.js';
import type { Admitted } from './work-item.js';

/** A suspect that was running in this many crashes is a poison message. */
const POISON_AT = 3;
const POISON = refusal(
  'crash-loop',
  `The process died ${POISON_AT} times while this was the only thing that it ran.`,
);

/** Works out what must be known of a record before it is scheduled: its handler, key and identity. */
export class Admission {
  /** The last whole pack, and the digest from which those of its records are made. */
  private named: { pack: WholePack; stem: string } | undefined;

  constructor(
    private readonly plan: Plan,
    private readonly scope: string,
    private readonly part: string,
    private readonly dedup: Dedup | undefined,
    private readonly firings: Firings | undefined,
    readonly formerIds: FormerIds | undefined,
  ) {}

  examine(record: InputRecord): Admitted {
    const { plan } = this;
    const { dueKey, offset, replay, suspect } = record;
    // Every reader of a stream sees a replay, and only the one whose letter it was may run it.
    const isForAnother =
      offset !== undefined && replay && replay.reader !== plan.source.stream?.reader;
    if (isForAnother || dueKey === null) return { verdict: 'skip' };
    const crashes = suspect?.crashes ?? 0;
    const poison = crashes >= POISON_AT ? POISON : undefined;
    if (dueKey !== undefined) return { ...this.firings!.admit(dueKey), verdict: poison };

    const found: Admitted = { verdict: record.failure };
    // A poison message may have its ID in its body. Decoding may be what kills, so it gets one try.
    if (!record.failure && crashes <= POISON_AT) this.route(record, found);
    if (found.verdict === 'end') return found;
    found.verdict = poison ?? found.verdict;
    this.identify(record, found);
    if (plan.windows) found.key ??= '';
    found.key = record.wait?.line?.key ?? found.key;
    return found;
  }

  private route({ message, replay }: InputRecord, found: Admitted): void {
    const { plan } = this;

    try {
      if (replay?.kind === 'firing') {
        if (!plan.stateful)
          throw new Error('This is a timer or a window, and the source has none.');
        found.key = decodeStored<Firing>(message.body).key;
        found.handler = plan.timerHandler;
      } else if (!plan.decodesEarly) found.handler = plan.handlers[0];
      if (found.handler) return;

      const { value, subject } = (found.decoded = plan.decode(message));

      if (plan.source.endOfStream?.(value, message)) return void (found.verdict = 'end');
      const handler = (found.handler = plan.handlers.find(({ matches }) => matches(subject)));
      if (!handler) found.verdict = refusal('unmatched', `No handler matches ${quote(subject)}.`);
      else if (handler.config.key) this.findKey(handler, value, found);
    } catch (error) {
      found.verdict = found.decoded
        ? refusal('invalid', `endOfStream threw: ${describe(error)}`)
        : refusal('undecodable', error);
    }
  }

  private findKey({ name, config }: Handler, value: unknown, found: Admitted): void {
    try {
      const key = asText(config.key!(value));
      if (key === undefined) throw new Error('it gave no string');
      if (Buffer.byteLength(key) > LIMITS.keyBytes)
        throw new Error(`it is over ${LIMITS.keyBytes} bytes`);
      found.key = key;
    } catch (error) {
      found.verdict = refusal('invalid', `The key of ${name} failed: ${describe(error)}.`);
    }
  }

  private identify(record: InputRecord, found: Admitted): void {
    const { message, offset, batch, index = 0, replay, wait } = record;
    const pack = batch?.pack;
    const { source, dedups } = this.plan;
    const { properties } = message;
    // A stream's offsets tell its messages apart, but an interrupted replay appends one twice.
    if (!this.dedup || !(dedups || replay || wait)) {
      if (wait) found.id = wait.id;
      else if (offset !== undefined) found.id = `@${offset}:${index}`;
      else if (!isGarbled(properties.correlationId))
        found.id = properties.correlationId || undefined;
      // Otherwise the context computes the digest, and only if the handler has an output.
      const identity =
        found.id === undefined || source.stream ? NO_OWN_ID : computeIdentity(properties);
      if (identity !== NO_OWN_ID) {
        found.digest = digestOf(this.scope, found.id!, message) + identity;
      }
      return;
    }
    const from = source.dedup?.id ?? 'correlationId';
    if (pack && typeof from === 'string' && pack.namesRecord(from, index)) {
      if (this.named?.pack !== pack)
        this.named = { pack, stem: digest(`${this.scope} ${pack.id}`, 22) };
      found.id = properties[from];
      found.digest = `${this.named.stem}-${index}`;
      found.claim = this.dedup.packs.claim(this.part, pack, index);
      return;
    }
    let problem: string | undefined;
    let id: string | undefined;
    try {
      const { decoded } = found;
      const given =
        typeof from === 'string' ? properties[from] : decoded && from(decoded.value, message);
      id = (dedups && asText(given)) || undefined;
    } catch (error) {
      problem = `dedup.id threw: ${describe(error)}`;
    }
    // Two binary IDs that were read as UTF-8 can be the same text.
    if (isGarbled(id)) {
      problem = `The ID ${quote(id!)} holds U+FFFD, as different bytes do once garbled`;
      id = undefined;
    }
    found.id = wait?.id ?? id ?? (replay?.id || undefined);
    if (found.id !== undefined) {
      const contentDigest = digestOf(this.scope, found.id, message);
      const comparesIdentity = dedups && source.dedup?.id === undefined;
      const identity = comparesIdentity ? computeIdentity(properties) : undefined;
      found.digest = contentDigest + (identity ?? NO_OWN_ID);
      // A stream's offset is committed with the letter, so a stream never repeats a dead message.
      const isRedelivered = message.envelope.redelivered && offset === undefined;
      const claim = this.dedup.claim(
        this.part + idKey(found.id),
        { contentDigest, identity },
        wait?.deaths ?? (isRedelivered ? (replay?.deaths ?? 0) : Infinity),
      );
      claim.round = wait?.round ?? -1;
      found.claim = claim;
      if (!wait)
        this.formerIds?.ask({ id: found.id, message, claim, isReplay: replay !== undefined });
      return;
    }
    problem ??= `The message has no ${typeof from === 'string' ? from : 'ID from dedup.id'}`;
    found.verdict ??= refusal(
      'missing-id',
      `${problem}, and exactly-once needs an ID. Have the producer set a correlation ID; or set ` +
        `sources.${source.name}.dedup.id to 'messageId' or a function; or use 'at-least-once'.`,
    );
  }
}
