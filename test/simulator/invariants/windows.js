// Windows, against a reference that knows every event's time.
import { DateTime } from 'luxon';
import { getEventTimeMs } from '../workload/messages.js';
import { getGuarantees } from './guarantees.js';
import { getWindowsPerMessage, listResults } from './pending.js';

/** Returns the end of the earliest window that has `timeMs`. A session is late as soon as its start is. */
function getFirstWindowEndMs(timeMs, options) {
  const { 'handler.window.calendar': unit, 'handler.window.size': size } = options;
  if (unit) {
    const zone = options['handler.window.timeZone'] ?? 'UTC';
    return DateTime.fromMillis(timeMs, { zone }).endOf(unit).toMillis() + 1;
  }
  const slide = options['handler.window.slide'] ?? size;
  return size ? (Math.floor(timeMs / slide) + 1) * slide : timeMs + 1;
}

/** Returns each closed window once, whether it gave an output or a dead letter. */
function listWindows(simulation) {
  const { history } = simulation;
  const outputs = listResults(simulation, 'output').filter(({ kind }) => kind === 'window');
  const failed = history
    .listDeadLetters()
    .filter(({ kind, generation }) => kind === 'firing' && generation === history.generation)
    .map(({ value, ids, letterId }) => ({ ...value, ids, callNumber: letterId }));
  const mayHaveBeenReplayed = history.getEventCount('replay') > 0;
  const all = mayHaveBeenReplayed ? outputs : [...outputs, ...failed];
  return [...new Map(all.map((window) => [window.callNumber, window])).values()].filter(
    ({ ids }) => ids.length > 0,
  );
}

function hasExpectedBounds({ ids, start, end }, { history, scenario: { options } }) {
  const timesMs = ids
    .map((id) => getEventTimeMs(history.inputs.get(id).message, options))
    .sort((a, b) => a - b);
  const gapMs = options['handler.window.gap'];
  if (gapMs) {
    const isContiguous = timesMs.every(
      (timeMs, index) => index === 0 || timeMs - timesMs[index - 1] < gapMs,
    );
    return isContiguous && start === timesMs[0] && end === timesMs.at(-1) + gapMs;
  }
  const isAligned = getFirstWindowEndMs(end - 1, options) === end;
  const hasLength = options['handler.window.calendar']
    ? getFirstWindowEndMs(start, options) === end &&
      getFirstWindowEndMs(start - 1, options) === start
    : end - start === options['handler.window.size'];
  return isAligned && hasLength && start <= timesMs[0] && timesMs.at(-1) < end;
}

function checkContents(simulation, windows) {
  const { history, scenario } = simulation;
  const { options } = scenario;
  const isSession = options['handler.window.gap'] !== undefined;
  const isEventTime = options['handler.window.time'] !== undefined;
  const isTimeSteady = isEventTime || history.getEventCount('clockJump') === 0;
  const mayRepeat = !getGuarantees(simulation).isExactlyOnce && history.getEventCount('replay') > 0;
  for (const window of windows) {
    const { key, start, end, ids } = window;
    const name = `The window [${start}, ${end}) of '${key}' with [${ids}]`;
    const hasOwnKey = (id) =>
      key === (options['handler.key'] ? history.inputs.get(id).message.key : '');
    if (!ids.every(hasOwnKey) || (isEventTime && !hasExpectedBounds(window, simulation))) {
      simulation.reportViolation('window', `${name} has the wrong messages`);
    }
    const collides = (other) =>
      other !== window &&
      other.key === key &&
      (isSession ? other.start < end && start < other.end : other.start === start);
    // Without a key, each partition has windows of its own.
    const isPerPartition =
      !options['handler.key'] && history.releases.some((release) => release['source.partitions']);
    if (isTimeSteady && !isPerPartition && !mayRepeat && windows.some(collides)) {
      simulation.reportViolation('window', `${name} closed twice`);
    }
  }
}

function checkCounts(simulation, windows) {
  const { history, scenario } = simulation;
  const { isExactlyOnce, dropsDuplicates } = getGuarantees(simulation);
  const keepsIds = dropsDuplicates && !scenario.options['source.dedup.retention'];
  const mayBeRedelivered = scenario.options['source.dedup.retention'] !== undefined;
  const windowIds = windows.flatMap(({ ids }) => ids);
  for (const [id, { arrivals }] of isExactlyOnce && !mayBeRedelivered ? history.inputs : []) {
    const maxCount = getWindowsPerMessage(scenario.options) * (keepsIds ? 1 : arrivals.length);
    const count = windowIds.filter((other) => other === id).length;
    if (count > maxCount) {
      simulation.reportViolation(
        'duplicate-result',
        `${id} is in windows ${count} times, not ${maxCount}`,
        { id },
      );
    }
  }
}

/** Returns the highest watermark that an arrival can have met. An event from the future does not count. */
function getMaxWatermarkMs({ history, scenario: { options } }, arrival) {
  const timesMs = [...history.inputs.values()]
    .filter(
      ({ message, arrivals }) => !message.isFuture && arrivals[0]?.sequence < arrival.sequence,
    )
    .map(({ message }) => getEventTimeMs(message, options));
  const idleMs = options['handler.window.idle'] ? arrival.timeMs : 0;
  return Math.max(...timesMs) - options['handler.window.grace'] + idleMs;
}

function checkLateMessages(simulation) {
  const { history, scenario } = simulation;
  const { options } = scenario;
  const lateIds = [
    ...history.deadLetters.filter(({ reason }) => reason === 'late').flatMap(({ ids }) => ids),
    ...history.outputs.filter(({ role }) => role === 'late').map(({ value }) => value.id),
  ];
  const mayRunTwice = !getGuarantees(simulation).isExactlyOnce || options['source.dedup.retention'];
  for (const id of lateIds.filter((id) => history.inputs.has(id))) {
    const { message, arrivals, calls } = history.inputs.get(id);
    const endMs = getFirstWindowEndMs(getEventTimeMs(message, options), options);
    const isSecondRun =
      mayRunTwice && (calls.length > 0 || lateIds.indexOf(id) < lateIds.lastIndexOf(id));
    if (endMs > getMaxWatermarkMs(simulation, arrivals.at(-1)) && !isSecondRun) {
      simulation.reportViolation(
        'unjustified-late',
        `${id} is late, though no earlier event had closed its window`,
      );
      return;
    }
  }
}

export function checkWindows(simulation) {
  if (simulation.scenario.options['handler.window.add']) {
    const windows = listWindows(simulation);
    checkContents(simulation, windows);
    checkCounts(simulation, windows);
    checkLateMessages(simulation);
  }
}
