// Which policies a broker applies to a queue, and with what result.
import type { BrokerReport, Policy, PolicyDefinition, QueueReport } from './management.js';
import type { PcreMatcher } from './pcre.js';

/** The keys that each queue type lacks, as RabbitMQ 4.2 lists them. The broker skips a policy that has one. */
const UNSUPPORTED_KEYS: Readonly<Record<string, RegExp>> = {
  classic:
    /^(delivery-limit|dead-letter-strategy|target-group-size|max-in-memory-.*|max-age|stream-max-segment-size-bytes|initial-cluster-size)$/,
  quorum:
    /^(queue-mode|queue-master-locator|max-priority|ha-.*|max-age|stream-max-segment-size-bytes|initial-cluster-size)$/,
  stream:
    /^(queue-mode|queue-master-locator|max-priority|ha-.*|expires|message-ttl|max-length|overflow|delivery-limit|dead-letter-.*|target-group-size|max-in-memory-.*)$/,
};

/** The policies that apply to one queue together. */
export interface EffectivePolicy {
  readonly userPolicy: Policy | undefined;
  readonly operatorPolicy: Policy | undefined;
  /** The result of merging both. */
  readonly definition: PolicyDefinition;
  /** `false` if the broker may choose other policies when it creates the queue. */
  readonly isCertain: boolean;
}

/**
 * Returns the effective policy that the broker reports for `queue`, or else a prediction.
 * A prediction has several alternatives if priorities are equal, or if `matcher` cannot evaluate a pattern.
 */
export function resolvePolicies(
  broker: BrokerReport,
  queue: QueueReport,
  matcher: PcreMatcher,
): EffectivePolicy[] {
  if (queue.effective_policy_definition) {
    const userPolicy = broker.policies.find(({ name }) => name === queue.policy);
    const operatorPolicy = broker.operatorPolicies.find(
      ({ name }) => name === queue.operator_policy,
    );
    // The spread turns the API's empty definition, which is `[]`, into an object.
    const definition = { ...queue.effective_policy_definition };
    return [{ userPolicy, operatorPolicy, definition, isCertain: true }];
  }
  const userCandidates = findCandidates(broker.policies, queue, matcher);
  const operatorCandidates = findCandidates(broker.operatorPolicies, queue, matcher);
  const isCertain = userCandidates.length === 1 && operatorCandidates.length === 1;
  return userCandidates.flatMap((userPolicy) =>
    operatorCandidates.map((operatorPolicy) => {
      const definition = mergeDefinitions(userPolicy?.definition, operatorPolicy?.definition);
      return { userPolicy, operatorPolicy, definition, isCertain };
    }),
  );
}

/** Returns a priority that is higher than that of all `policies`. */
export function getHigherPriority(policies: readonly Policy[]): number {
  return Math.max(99, ...policies.map(({ priority }) => priority)) + 1;
}

/** Returns each of `policies` that may be the one that applies, and `undefined` if none may apply. */
function findCandidates(
  policies: readonly Policy[],
  queue: QueueReport,
  matcher: PcreMatcher,
): (Policy | undefined)[] {
  const applicable = policies.filter((policy) => isApplicable(policy, queue.type));
  const candidates: Policy[] = [];
  let matchedPriority = -Infinity;
  for (const policy of applicable.sort((a, b) => b.priority - a.priority)) {
    if (policy.priority < matchedPriority) {
      break;
    }
    const isMatch = matcher.matchName(policy.pattern, queue.name);
    if (isMatch !== false) {
      candidates.push(policy);
    }
    if (isMatch) {
      matchedPriority = policy.priority;
    }
  }
  return matchedPriority === -Infinity ? [...candidates, undefined] : candidates;
}

function isApplicable(policy: Policy, queueType: string): boolean {
  const targets = ['all', 'queues', queueType === 'stream' ? 'streams' : `${queueType}_queues`];
  const hasUnsupportedKey = Object.keys(policy.definition).some((key) =>
    UNSUPPORTED_KEYS[queueType]?.test(key),
  );
  return targets.includes(policy['apply-to']) && !hasUnsupportedKey;
}

/** Of two limits the smaller wins, and a negative one means no limit. For other values the operator's wins. */
function mergeDefinitions(
  user: PolicyDefinition = {},
  operator: PolicyDefinition = {},
): PolicyDefinition {
  const merged = { ...user, ...operator };
  for (const [key, operatorValue] of Object.entries(operator)) {
    const userValue = user[key];
    if (typeof userValue === 'number' && typeof operatorValue === 'number') {
      const smaller = Math.min(userValue, operatorValue);
      merged[key] = smaller < 0 ? Math.max(userValue, operatorValue) : smaller;
    }
  }
  return merged;
}
