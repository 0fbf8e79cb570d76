import { randomBytes } from 'node:crypto';
import type { Journal } from '../checkpoint/journal.js';
import { KEYS } from '../checkpoint/keys.js';
import type { Destination } from '../core/message.js';
import type { Stamp } from './staging-queue.js';

export interface StagingRecord {
  readonly destination: Destination;
  /** The epoch. The store has it under this name. */
  readonly attempt: string;
  /** Outbox entries up to this one are staged, under this epoch or an earlier one. */
  readonly through: number;
}

/** The entries in `(after, upTo]` that were published under `epoch` went out again later. */
type Abandoned = [epoch: string, after: number, upTo: number];

/** Forgetting an epoch can only cause a repeat, and its messages are discarded within moments. */
const REMEMBERED = 200;

/** The store's record of which staged messages count. It is the decision of the two-phase commit. */
export class Epochs {
  private constructor(
    private readonly journal: Journal,
    private readonly writer: string,
    private record: StagingRecord,
    private abandoned: Abandoned[],
  ) {}

  static async load(journal: Journal, writer: string, destination: Destination): Promise<Epochs> {
    const record = await journal.get<StagingRecord>(KEYS.staging(writer));
    const abandoned = await journal.get<Abandoned[]>(KEYS.abandoned(writer));
    return new Epochs(
      journal,
      writer,
      record ?? { destination, attempt: '', through: 0 },
      abandoned ?? [],
    );
  }

  get current(): string {
    return this.record.attempt;
  }

  /** Higher for each later epoch, whoever makes it. */
  get rank(): number {
    return this.journal.meta.commits;
  }

  get through(): number {
    return this.record.through;
  }

  /**
   * Abandons whatever the current epoch left undecided, and opens a new one. Entries after
   * `through` are to be sent again. A replica that has been fenced fails here.
   */
  begin(through = this.through): Promise<void> {
    const closed: Abandoned = [this.current, this.through, this.journal.meta.sequence];
    if (closed[0] && closed[1] < closed[2])
      this.abandoned = [...this.abandoned, closed].slice(-REMEMBERED);
    this.record = { ...this.record, attempt: randomBytes(6).toString('base64url'), through };
    return this.journal.put({
      [KEYS.staging(this.writer)]: this.record,
      [KEYS.abandoned(this.writer)]: this.abandoned,
    });
  }

  /** Decides that the current epoch's copy of every entry up to `sequence` is the one to release. */
  decide(sequence: number): Promise<void> {
    this.record = { ...this.record, through: sequence };
    return this.journal.put({ [KEYS.staging(this.writer)]: this.record });
  }

  /** Anything that the store does not know to be abandoned is released: repeat, never skip. */
  isAbandoned({ epoch, sequence }: Stamp): boolean {
    return this.abandoned.some(
      ([id, after, upTo]) => id === epoch && sequence > after && sequence <= upTo,
    );
  }
}
