import { DateTime } from 'luxon';

export type Bounds = readonly [start: number, end: number];

/** Days, ISO weeks or months in a time zone. */
export class Calendar {
  /** Most events fall into the same period as the one before. */
  private last: Bounds = [0, 0];

  constructor(
    private readonly unit: 'day' | 'week' | 'month',
    private readonly zone: string,
  ) {}

  periodOf(time: number): Bounds {
    if (time >= this.last[0] && time < this.last[1]) return this.last;
    const local = DateTime.fromMillis(time, { zone: this.zone });
    const [start, next, afterNext] = [0, 1, 2].map((count) => this.startOf(local, count)) as [
      number,
      number,
      number,
    ];
    // A clock that is set back across midnight shows the old date again, in the new day.
    return (this.last = time < next ? [start, next] : [next, afterNext]);
  }

  /** Where daylight saving makes midnight come twice, the first counts. */
  private startOf(local: DateTime, periodsLater: number): number {
    const date = local
      .setZone('utc', { keepLocalTime: true })
      .startOf(this.unit)
      .plus({ [this.unit]: periodsLater });
    const midnight = date.setZone(this.zone, { keepLocalTime: true });
    return Math.min(...midnight.getPossibleOffsets().map((it) => it.toMillis()));
  }
}
