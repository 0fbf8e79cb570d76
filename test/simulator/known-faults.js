// The library's faults that the simulator finds and that are not fixed yet. A violation that one of them explains
// does not fail a run. To fix one, delete its entry and add its scenario to the regressions.

function hasRelease({ history }, ...paths) {
  return history.releases.some((options) => paths.every((path) => options[path] !== undefined));
}

function hasUnkeyedDelays(simulation) {
  return hasRelease(simulation, 'handler.retry.delayed') && !hasRelease(simulation, 'handler.key');
}

function hasEvents({ history }, ...kinds) {
  return kinds.every((kind) => history.getEventCount(kind) > 0);
}

function isStall({ invariant }) {
  return ['unfinished', 'missing-result', 'unreported-stall'].includes(invariant);
}

/** `explains(violation, simulation)` must be as narrow as the fault. `failingSeed` is a seed that meets it. */
export const KNOWN_FAULTS = {
  'health-up-while-attempts-fail': {
    failingSeed: 2239,
    description: 'Health stays up while every attempt hangs, or fails and is delayed',
    explains: ({ invariant }) => invariant === 'unreported-failures',
  },

  'throttled-work-restarts': {
    failingSeed: 107,
    description:
      'A long wait for a rate limit returns a pack or a failing message, which then starts over without end',
    explains: (violation, simulation) =>
      isStall(violation) &&
      simulation.scenario.options['handler.rateLimit.duration'] > 120_000 &&
      (hasRelease(simulation, 'producer.pack') || simulation.history.lastFailureMs >= 0),
  },

  'withdrawn-release-strands-retries': {
    failingSeed: 252,
    description: 'Replicas that started before the retry queue existed never read it',
    explains: (violation, simulation) =>
      isStall(violation) &&
      hasUnkeyedDelays(simulation) &&
      hasEvents(simulation, 'canaryDeploy') &&
      simulation.scenario.options['handler.retry.delayed'] === undefined,
  },

  'delayed-id-is-pruned': {
    failingSeed: 2631,
    description:
      "The ID of a delayed message is pruned after dedup.retention, so a producer's duplicate runs too",
    explains: ({ invariant }, simulation) =>
      invariant === 'duplicate-result' &&
      hasRelease(simulation, 'handler.retry.delayed', 'source.dedup.retention'),
  },

  'future-event-moves-watermark': {
    failingSeed: 23,
    description: 'One event from the future makes the rest of a backlog late',
    explains: ({ invariant }, { scenario }) =>
      invariant === 'unjustified-late' && scenario.messages.some(({ isFuture }) => isFuture),
  },

  'repartition-ignores-outputs': {
    failingSeed: 45,
    description:
      'A repartition ignores outputs that wait for the source, which go to their old partition, and those that the broker holds',
    explains: (_violation, simulation) =>
      hasEvents(simulation, 'repartitionWithUndeliveredOutputs'),
  },

  'lookup-reads-newer-version': {
    failingSeed: 4387,
    description:
      "During a deploy that raises a table's version, an old replica looks up values of the new one",
    explains: ({ invariant, text }) =>
      invariant === 'value-version' && text.includes('job.tableVersion 0'),
  },

  'seek-ignores-copies': {
    failingSeed: 24,
    description:
      'After a seek, a stream message counts twice if a replay or a delayed retry has copied it',
    explains: ({ invariant }, simulation) =>
      invariant === 'duplicate-result' &&
      hasEvents(simulation, 'seek') &&
      (hasEvents(simulation, 'replay') || hasUnkeyedDelays(simulation)),
  },

  'repartition-forgets-delayed-ids': {
    failingSeed: 3198,
    description:
      "After a repartition, a producer's duplicate of a delayed message without a key runs too, or conflicts with it",
    explains: ({ invariant, text }, simulation) =>
      (invariant === 'duplicate-result' ||
        (invariant === 'unjustified-dead-letter' && text.includes('(id-conflict'))) &&
      hasUnkeyedDelays(simulation) &&
      hasEvents(simulation, 'repartition'),
  },
};
