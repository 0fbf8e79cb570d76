/** At most `max` calls of a handler start within `duration`: in each process, or in all if they share a store. */
export function checkRateLimit(simulation) {
  const { history, scenario } = simulation;
  const isShared = scenario.options['store.kind'] === 'postgres';
  const startsByLimiter = new Map();
  for (const { replica, handlerName, startMs, number } of history.calls) {
    const { 'handler.rateLimit.max': max, 'handler.rateLimit.duration': duration } =
      replica.options;
    if (max === undefined || handlerName === undefined) {
      continue;
    }
    const limiter = `${handlerName} ${max} ${duration} ${isShared || replica.name}`;
    const startsMs = startsByLimiter.get(limiter) ?? [];
    startsByLimiter.set(limiter, startsMs);
    startsMs.push(startMs);
    const spanMs = startMs - startsMs.at(-1 - max);
    if (spanMs < duration) {
      const text = `Call ${number} makes ${max + 1} calls of ${handlerName} in ${spanMs.toFixed(1)} ms`;
      simulation.reportViolation('rate-limit', text);
      return;
    }
  }
}
