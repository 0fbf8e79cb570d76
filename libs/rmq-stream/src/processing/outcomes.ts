import { randomUUID } from 'node:crypto';
import { KEYS } from '../checkpoint/keys.js';
import type { Outcome, Write } from '../checkpoint/outcome.js';
import type { Clock } from '../core/clock.js';
import type { HealthReporter } from '../core/health.js';
import type { AddressedOutput, IncomingMessage } from '../core/message.js';
import { clip, describe, quote } from '../core/text.js';
import { type DeadLetter, firingMark } from '../dead-letters/letter.js';
import { messagesOf } from '../dead-letters/parts.js';
import type { IdChange } from '../state/dedup.js';
import { encodeExactly } from '../state/storable.js';
import type { Sealed } from '../state/transaction.js';
import type { Watermark } from '../state/watermark.js';
import type { Deferrals } from './deferrals.js';
import { type Failure, framesOf } from './failure.js';
import type { Firing, Firings } from './firing.js';
import { ItemOutcome } from './item-outcome.js';
import type { Plan } from './plan.js';
import { getDueTime } from './waiting-message.js';
import { type Attempt, NOTHING, type WorkItem } from './work-item.js';

const PRESENT = Buffer.from([1]);

/** Makes the outcome that ends an item: its last attempt's changes, a dead letter, or nothing. */
export class Outcomes {
  private hasDropped = false;

  constructor(
    private readonly plan: Plan,
    private readonly queue: string,
    private readonly firings: Firings | undefined,
    private readonly deferrals: Deferrals,
    private readonly watermark: Watermark | undefined,
    private readonly clock: Clock,
    private readonly health: HealthReporter,
  ) {}

  dropped(item: WorkItem, kind: 'duplicate' | 'skipped'): ItemOutcome {
    if (kind === 'duplicate' && !this.hasDropped) {
      this.hasDropped = true;
      this.health.info(
        `dropped a repeat of the message with the ID ${quote(item.id!)}. Later repeats are only counted. ` +
          'To run it again, give it a new ID or call CheckpointService.forget()',
      );
    }
    const deaths = kind === 'duplicate' ? item.claim?.deaths : 0;
    return this.make(item, kind, undefined, NOTHING, undefined, NOTHING, deaths);
  }

  /** It changes nothing, and tells the timers when its key is next due. */
  stale(item: WorkItem): ItemOutcome {
    return this.make(item, 'skipped', undefined, NOTHING, this.deferrals.open(item).seal());
  }

  /** Without `delay`, the item has not run, and waits on as it did or behind its key's line. */
  deferred(
    item: WorkItem,
    delay?: { attempts: number; error: unknown; ms: number; listed: boolean },
  ): ItemOutcome {
    const { claim, record, id } = item;
    const { firing, state } = item.isDue ? this.firings!.without(item) : {};
    if (item.isDue && !firing) return this.make(item, 'skipped', undefined, NOTHING, state!.seal());
    const { round = 0, attempts = 0, deaths = claim?.deaths ?? 0 } = record.wait ?? {};
    const dueAt = record.wait ? getDueTime(record.wait, this.clock.now()) : 0;
    const since = record.wait?.since ?? this.clock.now();
    const wait = delay
      ? {
          id,
          deaths,
          since,
          round: round + 1,
          attempts: delay.attempts,
          dueAt: this.clock.now() + delay.ms,
          error: clip(describe(delay.error), 200),
        }
      : { id, deaths, since, round, attempts, dueAt, error: record.wait?.error };
    const waiting = firing
      ? { wait, message: { ...record.message, ...firingMessage(firing) }, replay: firingMark(id!) }
      : { wait, message: record.message, replay: record.replay };
    const { outputs, writes, sealed } = this.deferrals.defer(
      item,
      waiting,
      delay?.listed ?? false,
      state,
    );
    const idChange = claim?.waits(wait.round);
    return this.make(item, 'deferred', idChange, outputs, sealed, writes, deaths + 1);
  }

  done(item: WorkItem, { outputs, sealed }: Attempt): ItemOutcome {
    return this.make(item, 'done', item.claim?.handled(), outputs, sealed);
  }

  dead(item: WorkItem, attempts: number, failure: Failure): ItemOutcome {
    const { claim, record } = item;
    const { firing, state } = item.isDue ? this.firings!.without(item) : {};
    const sealed = state?.seal();
    if (item.isDue && !firing) return this.make(item, 'skipped', undefined, NOTHING, sealed);
    const { body, properties } = firing ? firingMessage(firing) : record.message;
    const deaths =
      Math.max(claim?.deaths ?? 0, record.wait?.deaths ?? 0, record.replay?.deaths ?? 0) + 1;
    const destination = this.plan.deadLetters;
    const letter: DeadLetter = {
      // The count comes first, since a digest may start with a dash, which a command line takes for an option.
      id: claim ? `${deaths}.${item.digest}` : randomUUID(),
      kind: firing ? 'firing' : (record.replay?.kind ?? 'message'),
      reason: failure.reason,
      error: describe(failure.error),
      stack: framesOf(failure),
      attempts,
      deaths,
      failedAt: new Date(this.clock.now()).toISOString(),
      queue: this.queue,
      reader: this.plan.source.stream?.reader,
      exchange: record.message.envelope.exchange,
      routingKey: record.message.envelope.routingKey,
      body,
      properties,
    };
    this.health.notice(
      failure.reason,
      `moving a message to ${quote(destination.queue!)} as ${letter.id} (${failure.reason}): ${letter.error}`,
    );
    const outputs = messagesOf(letter, destination.queue!).map((it) => ({ ...it, destination }));
    return this.make(item, 'dead', claim?.died(deaths), outputs, sealed, NOTHING, deaths);
  }

  /**
   * `deaths` is the count of the dead letter that this delivery produces, duplicates, or may produce
   * after a delay. Only the acknowledgement of the original delivery is recorded, not that of a delayed copy.
   */
  private make(
    item: WorkItem,
    kind: Outcome['kind'],
    idChange: IdChange | undefined,
    outputs: readonly AddressedOutput[],

    sealed: Sealed | undefined,
    writes: readonly Write[] = NOTHING,
    deaths = 0,
  ): ItemOutcome {
    if (item.record.wait?.line && kind !== 'deferred' && kind !== 'skipped')
      ({ sealed, writes } = this.deferrals.advance(item, sealed));
    const recordsAcknowledgement = deaths > 0 && deaths < Infinity && !item.record.wait;
    return new ItemOutcome(
      item,
      kind,
      idChange,
      recordsAcknowledgement ? item.claim?.acknowledgementKey(deaths) : undefined,
      outputs,
      sealed,
      sealed ? [...stateWrites(item, sealed), ...writes] : NOTHING,
      this.watermark?.value ?? -Infinity,
      this.plan.acknowledgesEarly(item.record) ? undefined : item.record.receipt,
    );
  }
}

function firingMessage(firing: Firing): Pick<IncomingMessage, 'body' | 'properties'> {
  return { body: encodeExactly(firing), properties: { contentType: 'application/vnd.msgpack' } };
}

/** The key's new state, and its place in the index of what is due. */
function stateWrites({ state, key }: WorkItem, { bytes, wasDue, due }: Sealed): Write[] {
  const writes: Write[] = [];
  const before = state!.value;
  if (!(bytes && before ? bytes.equals(before) : bytes === before))
    writes.push([state!.key, bytes]);
  if (due !== wasDue && wasDue < Infinity) writes.push([KEYS.due(wasDue, key), undefined]);
  if (due !== wasDue && due < Infinity) writes.push([KEYS.due(due, key), PRESENT]);
  return writes;
}
