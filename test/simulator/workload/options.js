import { checkHandlers, hasCode } from '../library.js';
import { createApp } from './app.js';
import { OPTION_DRAWS } from './option-draws.js';

/** The library has no rule that connects these options with others, so drawing them needs no validation. */
const UNCONSTRAINED_PATH = /^(broker|store|deployment|postgres|connection|module)\./;

/** Whether the reference model can judge `options`, and the environment can exist. The library's own rules come on top. */
function isSupported(options) {
  const has = (path) => options[path] !== undefined;
  const hasAny = (prefix) => Object.keys(options).some((path) => path.startsWith(prefix));
  const isShared = options['store.kind'] === 'postgres';
  const isStream = options['source.declare.type'] === 'stream';
  const isWindowed = has('handler.window.add');
  const isExternal = !has('producer.kind');
  const sinkType = options['sink.declare.type'];
  const requirements = [
    [hasAny('postgres.') || options['producer.kind'] === 'outbox', isShared],
    [
      has('job.onCommit'),
      isShared && options['source.guarantee'] === 'exactly-once' && !isWindowed,
    ],
    [has('job.lookup'), !isWindowed && (isShared || !has('deployment.replicaCount'))],
    [has('job.tableVersion'), has('job.lookup')],
    [has('job.join'), has('handler.state.name') && !has('source.endOfStream')],
    [hasAny('source.stream.'), isStream],
    [has('source.declare.arguments'), !isStream],
    [
      options['source.declare.arguments']?.['x-delivery-limit'],
      options['source.declare.type'] === 'quorum',
    ],
    [options['broker.policy']?.['delivery-limit'] < 6, has('source.deliveryLimit')],
    [
      hasAny('source.bindings.'),
      isExternal && !has('producer.pack') && has('source.bindings.type'),
    ],
    [has('handler.match'), has('source.bindings.routingKey') && !has('handler.onTimer')],
    [hasAny('handler.window.'), isWindowed && has('handler.window.initial')],
    [hasAny('handler.state.'), isWindowed || has('handler.state.initial')],
    [has('handler.state.version'), has('handler.state.migrate')],
    [has('handler.window.version'), has('handler.window.migrate')],
    [has('handler.window.calendar') || has('handler.window.maxAhead'), has('handler.window.time')],
    [has('sink.declare.arguments') || has('sink.maxLength'), sinkType !== 'stream'],
    [has('job.unreadSink'), !has('sink.declare.arguments') && !has('sink.maxLength')],
    [has('sink.exchange'), has('sink.routingKey') && sinkType !== undefined],
    [options['job.outputStyle'] === 'send', !has('handler.batch.size')],
  ];
  return requirements.every(([isRequired, isMet]) => !isRequired || isMet);
}

/** Whether an app with `options` can be simulated. The library's validation decides which options go together. */
export function areOptionsValid(options) {
  if (!isSupported(options)) {
    return false;
  }
  try {
    const store = { acquire() {}, outbox: options['store.kind'] === 'postgres' };
    const { config, handlers } = createApp(options, store, undefined);
    checkHandlers(handlers, config);
    return true;
  } catch (error) {
    if (hasCode(error, 'INVALID_OPTIONS')) {
      return false;
    }
    throw error;
  }
}

export function drawOptions(random) {
  let options = {};
  for (const { probability, choices } of OPTION_DRAWS) {
    const isAlwaysValid = Object.keys(choices[0]).every((path) => UNCONSTRAINED_PATH.test(path));
    const candidate = random.nextBoolean(probability) && {
      ...options,
      ...random.pickElement(choices),
    };
    if (candidate && (isAlwaysValid ? isSupported(candidate) : areOptionsValid(candidate))) {
      options = candidate;
    }
  }
  return options;
}

/** Returns up to `count` changes to `options` that a deploy may make, as one object. */
export function drawOptionChanges(random, options, count) {
  const draws = OPTION_DRAWS.flatMap((draw) => Array(draw.deployWeight ?? 0).fill(draw));
  let changes = {};
  for (let tries = 0; tries < 20 && Object.keys(changes).length < count; tries++) {
    const choice = random.pickElement(random.pickElement(draws).choices);
    if (areOptionsValid({ ...options, ...changes, ...choice })) {
      changes = { ...changes, ...choice };
    }
  }
  return changes;
}
