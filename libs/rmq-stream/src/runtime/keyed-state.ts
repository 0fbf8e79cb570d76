import type { Journal } from '../checkpoint/journal.js';
import type { Position } from '../checkpoint/outcome.js';
import { BacklogBarrier } from '../input/backlog-barrier.js';
import { CatchUp } from '../input/catch-up.js';
import { IdleInput } from '../input/idle-input.js';
import type { Input } from '../input/input.js';
import { KeyPlaceRecorder } from '../input/key-places.js';
import { TimerInput } from '../input/timer-input.js';
import { dueRecordsOf } from '../input/waiting-lines.js';
import { WindowProgress } from '../input/window-progress.js';
import { Firings } from '../processing/firing.js';
import type { ItemOutcome } from '../processing/item-outcome.js';
import { StateCache } from '../state/state-cache.js';
import { StreamTime } from '../state/stream-time.js';
import { Watermark } from '../state/watermark.js';
import { type Feed, probationOf } from './feed.js';
import type { SessionControl } from './session-control.js';
import type { Members } from './task-setup.js';

/** What a session has if its sources keep state. */
export interface KeyedStages {
  readonly states: StateCache;
  readonly time: StreamTime;
  readonly windows: WindowProgress | undefined;
  /** By member. */
  readonly firings: readonly Firings[];
  readonly inputs: readonly Input[];
  readonly positions: readonly Position<ItemOutcome>[];
}

export async function openKeyedStages(
  members: Members,
  feeds: readonly Feed[],
  journal: Journal,
  control: SessionControl,
): Promise<KeyedStages> {
  const [first] = members;
  const { plan, clock, store, lookups } = first;
  const { policy, config } = plan.timerHandler;
  const windows =
    plan.windows &&
    (await WindowProgress.load(
      journal,
      members.map(({ part }) => part),
      policy,
    ));
  const watermarks = config.window?.time
    ? members.map(
        (it, at) => new Watermark(it.plan.windows!.config.grace!, windows!.watermarkOf(at)),
      )
    : [];
  const time = new StreamTime(clock, watermarks, plan.windows?.span);
  const { id, commits } = journal.meta;
  const firings = members.map(
    (it, at) => new Firings(it.plan, time, watermarks[at], clock, `${id}.${commits}${it.part}`),
  );

  const sources = feeds.map(({ messages }) => messages);
  const timers = new TimerInput(
    journal,
    time,
    clock,
    members.findIndex((it) => it.plan.source.name === config.source),
    windows ? [] : sources.map((it) => new BacklogBarrier(it, clock)),
    plan.waitsInStore
      ? (due) =>
          dueRecordsOf(
            journal,
            policy,
            members.map(({ scope }) => scope),
            due,
          )
      : undefined,
    probationOf(first, `${first.home} timers`, control),
    control.draining,
  );
  const idle = members.flatMap((it, at) => {
    const after = it.plan.windows?.config.idle;
    return after
      ? new IdleInput(after, at, time, windows!, sources[at]!, clock, control.draining)
      : [];
  });
  const keyPlaces = members.map(({ part }, at) => new KeyPlaceRecorder(at, part));
  const catchUp =
    plan.stateName && !windows
      ? [new CatchUp(sources, journal, lookups.writer, !!store!.sharing, clock, control.draining)]
      : [];
  return {
    states: new StateCache((keys) => journal.read(keys)),
    ...{ time, windows, firings },
    inputs: [timers, ...idle, ...catchUp],
    positions: [timers, ...idle, ...keyPlaces, ...(windows ? [windows] : [])],
  };
}
