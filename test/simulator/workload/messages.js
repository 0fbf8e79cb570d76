import { EPOCH_MS } from '../engine/virtual-globals.js';

const DAY_MS = 86_400_000;
const CALENDAR_LENGTHS_MS = { day: DAY_MS, week: 7 * DAY_MS, month: 31 * DAY_MS };
const TICKS_PER_WINDOW = 4;
/** Event times start this many ticks before the run, so that even the last window ends before it. */
const PAST_TICKS = 600;
const FUTURE_MS = 900_000;

function drawFailure(random) {
  const kind = random.pickElement([
    ...['throw', 'throw', 'throw', 'throw', 'throw', 'throw'],
    ...['hang', 'retryLater', 'nonRetryable', 'undecodable'],
  ]);
  const isPermanent = kind === 'nonRetryable' || kind === 'undecodable';
  const counts = kind === 'throw' ? [1, 1, 2, 3, 3, 4, 5, Infinity] : [1, 1, 2];
  return { kind, count: isPermanent ? Infinity : random.pickElement(counts) };
}

function drawSource(random, options) {
  if (options['job.lookup'] && random.nextBoolean(0.25)) {
    return 'table';
  }
  return options['job.join'] && random.nextBoolean(0.4) ? 'joined' : 'main';
}

/** Adds the rare properties, each to at most one message. */
function addRareProperties(random, options, messages) {
  const inputs = messages.filter(({ source }) => source === 'main');
  if (inputs.length < 2) {
    return;
  }
  if (random.nextBoolean(0.04)) {
    random.pickElement(inputs).failure = { kind: 'crash', count: Infinity };
  }
  if (options['handler.window.time'] && random.nextBoolean(0.15)) {
    random.pickElement(inputs).isFuture = true;
  }
  if (random.nextBoolean(options['source.dedup.onConflict'] ? 0.8 : 0.05)) {
    const [first, second] = inputs.slice(random.nextInteger(0, inputs.length - 2));
    Object.assign(second, { correlationId: first.id, key: first.key });
    delete first.duplicateDelayMs;
    delete second.duplicateDelayMs;
  }
}

/** Returns messages in the order of `atMs`. They come in bursts, and the first may be there before the app starts. */
export function drawMessages(random, options) {
  const count = random.pickElement([5, 10, 20, 20, 40]);
  const keyCount = random.pickElement([1, 3, 8]);
  const burstProbability = random.pickElement([0, 0.1, 0.3]);
  const failureProbability = random.pickElement(
    options['handler.retry.delayed'] ? [0.1, 0.2, 0.5] : [0, 0.05, 0.2, 0.3],
  );
  const duplicateProbability = random.pickElement([0, 0.1, 0.3]);
  const maxDurationMs = random.pickElement([0, 0, 10, 200]);
  const messages = [];
  let atMs = random.pickElement([0, 500]);
  let eventTick = 0;
  for (let index = 0; index < count; index++) {
    atMs += random.nextBoolean(burstProbability) ? random.nextInteger(1, 1500) : 0;
    eventTick += random.pickElement([0, 1, 1, 2, 6]);
    const source = drawSource(random, options);
    const message = { id: `m${index}`, key: `k${random.nextInteger(1, keyCount)}`, source, atMs };
    const failure = random.nextBoolean(failureProbability) ? drawFailure(random) : undefined;
    const optionalProperties = {
      eventTick: options['handler.window.time'] && eventTick - random.pickElement([0, 0, 0, 1, 5]),
      durationMs: random.nextInteger(0, maxDurationMs) || undefined,
      failure,
      // A producer is more likely to send again what has had no result.
      duplicateDelayMs: random.nextBoolean(failure ? 0.5 : duplicateProbability)
        ? random.pickElement([0, 20, 1000, 3000, 7000])
        : undefined,
    };
    const present = Object.entries(optionalProperties).filter(([, value]) => value !== undefined);
    messages.push(source === 'table' ? message : { ...message, ...Object.fromEntries(present) });
  }
  addRareProperties(random, options, messages);
  return messages;
}

export function getEventTimeMs({ eventTick = 0, isFuture }, options) {
  const windowMs =
    options['handler.window.size'] ??
    options['handler.window.gap'] ??
    CALENDAR_LENGTHS_MS[options['handler.window.calendar']];
  const tickMs = windowMs / TICKS_PER_WINDOW;
  return isFuture ? EPOCH_MS + FUTURE_MS : EPOCH_MS + (eventTick - PAST_TICKS) * tickMs;
}

/** Returns the value that a producer sends for `message`. */
export function toValue(message, options) {
  const { id, key, correlationId = id, source } = message;
  return {
    id,
    key,
    correlationId,
    revision: source === 'table' ? Number(id.slice(1)) + 1 : undefined,
    eventTimeMs: options['handler.window.time'] && getEventTimeMs(message, options),
  };
}
