import type { Journal } from '../checkpoint/journal.js';
import { KEYS } from '../checkpoint/keys.js';
import type { Position, Write } from '../checkpoint/outcome.js';
import type { PositionUpdate } from '../checkpoint/position-update.js';
import { serialize } from '../core/serial.js';
import type { ItemOutcome } from '../processing/item-outcome.js';
import { type StatePolicy, StateTransaction } from '../state/transaction.js';

/** Each source's watermark and the number of open windows, as they are committed. */
export class WindowProgress implements Position<ItemOutcome> {
  private constructor(
    private readonly parts: readonly string[],
    private watermarks: readonly number[],
    public open: number,
  ) {}

  static async load(
    journal: Journal,
    parts: readonly string[],
    policy: StatePolicy,
  ): Promise<WindowProgress> {
    let open = await journal.get<number>(KEYS.windows);
    if (open === undefined) {
      open = 0;
      for await (const [, bytes] of journal.section('state', 256))
        open += new StateTransaction(bytes, policy, 0).windows.length;
      await journal.put({ [KEYS.windows]: open });
    }
    // A source that has joined later starts where the others had closed windows.
    const [closed = -Infinity, ...own] = await Promise.all(
      [KEYS.watermark, ...parts.map(KEYS.watermarkOf)].map((key) => journal.get<number>(key)),
    );
    return new WindowProgress(
      parts,
      own.map((it) => it ?? closed),
      open,
    );
  }

  get watermark(): number {
    return Math.min(...this.watermarks);
  }

  watermarkOf(member: number): number {
    return this.watermarks[member]!;
  }

  writesAfter(outcomes: readonly ItemOutcome[]): Write[] {
    const { open, watermarks } = this.after(outcomes);
    const own = this.parts.map((part, member): Write => [
      KEYS.watermarkOf(part),
      serialize(watermarks[member]),
    ]);
    return [
      [KEYS.windows, serialize(open)],
      [KEYS.watermark, serialize(Math.min(...watermarks))],
      ...own,
    ];
  }

  listUpdates(outcomes: readonly ItemOutcome[]): PositionUpdate[] {
    const { open, watermarks } = this.after(outcomes);
    return [
      { kind: 'add', key: KEYS.windows, value: open - this.open },
      { kind: 'max', key: KEYS.watermark, value: Math.min(...watermarks) },
      ...this.parts.map((part, member): PositionUpdate => ({
        kind: 'max',
        key: KEYS.watermarkOf(part),
        value: watermarks[member]!,
      })),
    ];
  }

  committed(outcomes: readonly ItemOutcome[]): void {
    ({ open: this.open, watermarks: this.watermarks } = this.after(outcomes));
  }

  private after(outcomes: readonly ItemOutcome[]): { open: number; watermarks: number[] } {
    const watermarks = [...this.watermarks];
    let { open } = this;
    for (const { member, watermark, sealed } of outcomes) {
      watermarks[member] = Math.max(watermarks[member]!, watermark);
      open += sealed?.openedWindows ?? 0;
    }
    return { open, watermarks };
  }
}
