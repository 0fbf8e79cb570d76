/** The keys for which the smaller of a policy's value and a queue's argument applies. */
const LIMIT_KEYS = ['max-length', 'message-ttl', 'expires', 'delivery-limit'];
/** A queue ignores a policy that has a key which its type lacks. */
const UNSUPPORTED_KEYS = {
  classic: ['delivery-limit'],
  quorum: [],
  stream: [...LIMIT_KEYS, 'overflow'],
};
const DEFAULT_DELIVERY_LIMIT = 20;

/**
 * Combines the arguments of `queue` with the one policy that applies to it. `policies` have a
 * `pattern`, a `priority` and a `definition`. A limit that is not set is `Infinity`.
 */
export function resolveSettings(queue, policies) {
  const [policy] = policies
    .filter(({ pattern }) => new RegExp(pattern).test(queue.name))
    .filter(({ definition }) => !UNSUPPORTED_KEYS[queue.type].some((key) => key in definition))
    .sort((left, right) => right.priority - left.priority);
  const definition = policy?.definition ?? {};
  const getValues = (key) =>
    [definition[key], queue.arguments[`x-${key}`]].filter((value) => value !== undefined);
  const getLimit = (key) => Math.min(...getValues(key).filter((value) => value >= 0));
  const overflows = getValues('overflow');
  const overflow = queue.type === 'quorum' ? overflows[0] : overflows.at(-1);
  const hasDefaultLimit = queue.type === 'quorum' && getValues('delivery-limit').length === 0;
  return {
    maxLength: getLimit('max-length'),
    messageTtlMs: getLimit('message-ttl'),
    expiresMs: getLimit('expires'),
    deliveryLimit: hasDefaultLimit ? DEFAULT_DELIVERY_LIMIT : getLimit('delivery-limit'),
    rejectsOverflow: overflow === 'reject-publish',
    deadLettersAtLeastOnce:
      overflow === 'reject-publish' &&
      queue.arguments['x-dead-letter-strategy'] === 'at-least-once',
  };
}
