import { misuse } from '../core/errors.js';
import type { WindowConfig } from '../options/handler-schema.js';
import { type Bounds, Calendar } from './calendar.js';
import { initialFactory } from './storable.js';
import type { OpenWindow, StateTransaction } from './transaction.js';
import { upgraded } from './versions.js';

/** No day, week or month is longer than this. */
const LONGEST_PERIOD = { day: 2 * 86_400_000, week: 8 * 86_400_000, month: 32 * 86_400_000 };

/** Puts values into a key's tumbling, sliding, calendar or session windows. */
export class Windows {
  readonly initial: () => unknown;
  /** How far after its last value a window can end. */
  readonly span: number;
  private readonly calendar: Calendar | undefined;

  constructor(readonly config: WindowConfig) {
    const { size, gap, calendar, timeZone = 'UTC' } = config;
    this.initial = initialFactory(config.initial, 'window.initial');
    this.calendar = calendar && new Calendar(calendar, timeZone);
    this.span = size ?? gap ?? LONGEST_PERIOD[calendar!];
  }

  /**
   * Whether any window that this time belongs to may have closed. It depends on the watermark
   * alone, not on which windows have been emitted yet, so a restart cannot change the answer.
   */
  isLate(time: number, watermark: number): boolean {
    return this.config.gap ? time < watermark : this.boundsOf(time)[0]![1] <= watermark;
  }

  /** `value` gives a fresh copy on each call, since an aggregate may keep or change it. */
  add(state: StateTransaction, time: number, value: () => unknown): void {
    const { gap, add, version } = this.config;
    for (const window of gap ? [this.session(state, time, time + gap)] : this.fixed(state, time)) {
      window[2] = add(this.aggregateOf(window), value());
      if (version > 0) window[3] = version;
      if (window[2] === undefined) throw misuse('window.add must return the aggregate.');
      state.check(window[2], 'aggregate');
    }
    state.windows.sort((a, b) => a[1] - b[1]);
  }

  /** The aggregate in the form that today's handler expects. */
  aggregateOf([, , aggregate, version = 0]: OpenWindow): unknown {
    return upgraded(aggregate, version, this.config, 'window');
  }

  private boundsOf(time: number): Bounds[] {
    if (this.calendar) return [this.calendar.periodOf(time)];
    const { size = 0, slide = size } = this.config;
    const bounds: Bounds[] = [];
    for (let start = (Math.floor((time - size) / slide) + 1) * slide; start <= time; start += slide)
      bounds.push([start, start + size]);
    return bounds;
  }

  /** A window from earlier options takes no more values, unless it has the same bounds. */
  private fixed(state: StateTransaction, time: number): OpenWindow[] {
    const bounds = this.boundsOf(time);
    const length = bounds[0]![1] - bounds[0]![0];
    const open = new Map<number, OpenWindow>();
    for (const window of state.windows)
      if (window[1] - window[0] === length) open.set(window[0], window);
    return bounds.map(([start, end]) => {
      let window = open.get(start);
      if (!window) state.windows.push((window = this.opened(start, end, this.initial())));
      return window;
    });
  }

  private session(state: StateTransaction, start: number, end: number): OpenWindow {
    const joins = (window: OpenWindow): boolean => window[0] < end && start < window[1];
    const joined = state.windows.filter(joins);
    const aggregates = joined.map((window) => this.aggregateOf(window));
    const session = this.opened(
      Math.min(start, joined[0]?.[0] ?? start),
      Math.max(end, joined.at(-1)?.[1] ?? end),
      joined.length > 0 ? aggregates.reduce((a, b) => this.config.merge!(a, b)) : this.initial(),
    );
    state.windows = [...state.windows.filter((window) => !joins(window)), session];
    return session;
  }

  private opened(start: number, end: number, aggregate: unknown): OpenWindow {
    const { version } = this.config;
    return version > 0 ? [start, end, aggregate, version] : [start, end, aggregate];
  }
}
