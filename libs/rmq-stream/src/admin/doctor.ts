// Finds what in a broker would break one of the library's promises.
import { exemption, names, OWN_QUEUES } from '../core/names.js';
import { quote, shellWord } from '../core/text.js';
import { STAGING_LIMIT } from '../output/staging-queue.js';
import type { BrokerReport, Policy, QueueReport } from './management.js';
import { PcreMatcher } from './pcre.js';
import { type EffectivePolicy, getHigherPriority, resolvePolicies } from './policies.js';

export interface Finding {
  readonly subject: string;
  readonly problem: string;
  /** A command, or else a sentence. */
  readonly fix: string;
}

/** The result of {@link diagnose}. */
export interface Diagnosis {
  readonly findings: Finding[];
  /** What could not be evaluated. */
  readonly unchecked: string[];
}

/** A queue, with a policy that applies to it or that may apply once it is created. */
interface ResolvedQueue extends EffectivePolicy {
  readonly queue: QueueReport;
}

/** A setting of a source queue that breaks a guarantee. */
interface SourceRule {
  readonly key: string;
  /** Whether the effective policy and the queue's arguments make `key` matter. Default: `true`. */
  readonly isRelevant?: boolean;
  readonly isHarmful: (value: unknown) => boolean;
  /** The value that applies if no policy sets `key`. */
  readonly fallback?: unknown;
  /** `undefined` removes `key`. */
  readonly safeValue?: unknown;
  readonly problem: string;
}

const UNCERTAINTY =
  'This depends on which policy the broker selects, since priorities are equal or doctor cannot evaluate a pattern';
/** Stands for any delay in the name of a delay queue that does not exist yet. */
const SAMPLE_DELAY_MS = 5000;

const OWN = new RegExp(OWN_QUEUES);
/** These hold nothing that matters. */
const DISPOSABLE = /\.(probe|discard|rmq-stream\.(expiry|admin\.\w+))$/;

/** What each policy key does to a queue of the library's. */
const HARMS: Readonly<Record<string, (value: unknown) => string | false>> = {
  'message-ttl': () => 'deletes messages that wait',
  expires: () => 'deletes the queue while the app is stopped',
  overflow: (value) =>
    value === 'drop-head' &&
    'drops messages when the queue is full, and lets the broker lose staged outputs',
  'max-length': (value) => Number(value) < 10_000 && 'stalls the source once the queue is full',
  'delivery-limit': (value) => isLowDeliveryLimit(value) && 'deletes messages after a few crashes',
  'delayed-retry-type': (value) => value !== 'disabled' && 'puts redelivered messages out of order',
};

function isLowDeliveryLimit(value: unknown): boolean {
  return Number(value) >= 0 && Number(value) < 6;
}

/** `named` are the app's source queues. Without any, those that have a dead-letter queue are taken. */
export function diagnose(broker: BrokerReport, named: readonly string[]): Diagnosis {
  const found = broker.queues.flatMap(({ name }) => /^(.*)\.dead-letter$/.exec(name)?.[1] ?? []);
  const sources = named.length > 0 ? named : found;
  const isOurs = (name: string): boolean =>
    OWN.test(name) &&
    !DISPOSABLE.test(name) &&
    (name.includes('.rmq-stream.state') || sources.some((it) => name.startsWith(`${it}.`)));
  const existing = broker.queues.filter(({ name }) => isOurs(name));
  // Most are made only when they are needed.
  const future = sources
    .flatMap((it) => [
      names.deadLetter(it),
      names.holding(it),
      names.crashes(it),
      names.lock(it),
      names.marker(it, 0),
      names.retry(it),
      names.delay(it, SAMPLE_DELAY_MS),
      `${it}.rmq-stream.staging.0`,
    ])
    .filter((name) => !existing.some((it) => it.name === name));
  const own = [...existing, ...future.map((name) => planQueue(name, 'quorum'))];
  const existingSources = broker.queues.filter(({ name }) =>
    sources.some((source) => isQueueOfSource(name, source)),
  );
  const futureSources = named
    .filter((source) => !existingSources.some(({ name }) => isQueueOfSource(name, source)))
    .map((name) => planQueue(name, broker.defaultQueueType));

  const matcher = new PcreMatcher();
  const resolve = (queue: QueueReport): ResolvedQueue[] =>
    resolvePolicies(broker, queue, matcher).map((policy) => ({ ...policy, queue }));
  const resolvedOwn = own.flatMap(resolve);
  const permissions = checkPermissions(broker, sources, own, matcher);
  const findings = [
    ...ofBroker(broker, future.length),
    ...broker.policies.flatMap((policy) => checkPolicy(broker, policy, resolvedOwn, false)),
    ...broker.operatorPolicies.flatMap((policy) => checkPolicy(broker, policy, resolvedOwn, true)),
    ...existing.flatMap(resolve).flatMap((resolved) => ofOwnQueue(broker, resolved, resolve)),
    ...existingSources.flatMap(resolve).flatMap((resolved) => checkSource(broker, resolved, true)),
    ...futureSources.flatMap(resolve).flatMap((resolved) => checkSource(broker, resolved, false)),
    ...permissions.findings,
  ];
  const distinct = new Map(
    findings.map((finding) => [`${finding.subject} ${finding.problem}`, finding]),
  );
  return { findings: [...distinct.values()], unchecked: permissions.unchecked };
}

/** Describes a queue that does not exist yet. */
function planQueue(name: string, type: string): QueueReport {
  return { name, type, durable: true, arguments: {} };
}

/** Whether `name` is the queue `source`, or one of its partitions. */
function isQueueOfSource(name: string, source: string): boolean {
  return name === source || (name.startsWith(source) && name.replace(/\.\d+$/, '') === source);
}

function ctl({ vhost }: BrokerReport, command: string, ...args: string[]): string {
  return ['rabbitmqctl', command, ...['-p', vhost, ...args].map(shellWord)].join(' ');
}

function ofBroker(broker: BrokerReport, stillToCome: number): Finding[] {
  const { product, version, limits, userLimits, queues, user } = broker;
  const findings: (Finding | false)[] = [
    (product !== 'RabbitMQ' || /^3\.\d\./.test(version)) && {
      subject: `${product} ${version}`,
      problem:
        'is not known to support at-least-once dead-lettering, which exactly-once sinks need',
      fix: "Use RabbitMQ 3.10 or later, or set each sink's guarantee to 'at-least-once'",
    },
    ...broker.alarms.map((node) => ({
      subject: `node ${node}`,
      problem: 'has a memory or disk alarm, so sources take no input',
      fix: 'Free memory or disk space on it',
    })),
    limits['max-queues']! >= 0 &&
      limits['max-queues']! < queues.length + stillToCome && {
        subject: `vhost ${quote(broker.vhost)}`,
        problem: `may have ${limits['max-queues']} queues, and the library may need ${stillToCome} beyond its ${queues.length}`,
        fix: ctl(
          broker,
          'set_vhost_limits',
          JSON.stringify({ ...limits, 'max-queues': queues.length + stillToCome }),
        ),
      },
    limits['max-connections']! >= 0 &&
      limits['max-connections']! < 4 && {
        subject: `vhost ${quote(broker.vhost)}`,
        problem: `may have ${limits['max-connections']} connections. An instance needs two, and a rolling update four`,
        fix: ctl(broker, 'set_vhost_limits', JSON.stringify({ ...limits, 'max-connections': -1 })),
      },
    ...Object.entries({ 'max-connections': 4, 'max-channels': 32 }).map(
      ([limit, least]) =>
        userLimits[limit]! >= 0 &&
        userLimits[limit]! < least && {
          subject: `user ${quote(user)}`,
          problem: `has ${limit} = ${userLimits[limit]}, and a rolling update of one source can need ${least}`,
          fix: `rabbitmqctl clear_user_limits ${shellWord(user)} ${limit}`,
        },
    ),
  ];
  return findings.filter((it) => !!it);
}

/** Returns the command that sets a policy of a higher priority than all others of its kind. */
function formatPolicyCommand(
  broker: BrokerReport,
  isOperatorPolicy: boolean,
  { name, pattern, definition }: Pick<Policy, 'name' | 'pattern' | 'definition'>,
): string {
  const command = isOperatorPolicy ? 'set_operator_policy' : 'set_policy';
  const priority = getHigherPriority(isOperatorPolicy ? broker.operatorPolicies : broker.policies);
  const flags = ['--priority', String(priority), '--apply-to', 'queues'];
  return ctl(broker, command, ...flags, name, pattern, JSON.stringify(definition));
}

/** Reports each harmful key of `policy`, unless the other kind of policy overrides it with a safe value. */
function checkPolicy(
  broker: BrokerReport,
  policy: Policy,
  own: readonly ResolvedQueue[],
  isOperatorPolicy: boolean,
): Finding[] {
  const subject = `${isOperatorPolicy ? 'operator ' : ''}policy ${quote(policy.name)}`;
  const fix = isOperatorPolicy
    ? formatPolicyCommand(broker, true, {
        name: 'rmq-stream',
        pattern: OWN_QUEUES,
        definition: { 'max-length': 2 ** 31 - 1 },
      })
    : exemption(getHigherPriority(broker.policies), broker.vhost);
  const governed = own.filter(
    (resolved) => resolved.userPolicy === policy || resolved.operatorPolicy === policy,
  );
  return Object.entries(policy.definition).flatMap(([key, value]) => {
    const describeHarm = (setting: unknown): string | false =>
      setting !== undefined && Object.hasOwn(HARMS, key) && HARMS[key]!(setting);
    const harm = describeHarm(value);
    const affected = governed.filter(({ definition }) => describeHarm(definition[key]));
    const [example, ...others] = new Set(affected.map(({ queue }) => queue.name));
    if (!harm || example === undefined) {
      return [];
    }
    const problem = `sets ${key} to ${JSON.stringify(value)} on ${others.length + 1} of the library's queues, such as ${quote(example)}. That ${harm}`;
    const isCertain = affected.some((resolved) => resolved.isCertain);
    return { subject, problem: isCertain ? problem : `${problem}. ${UNCERTAINTY}`, fix };
  });
}

function ofOwnQueue(
  broker: BrokerReport,
  { queue, definition: settings }: ResolvedQueue,
  resolve: (queue: QueueReport) => ResolvedQueue[],
): Finding[] {
  const { name, messages_dlx: held = 0 } = queue;
  const subject = `queue ${quote(name)}`;
  const findings: Finding[] = [];
  const isBounded = (settings['max-length'] ?? settings['max-length-bytes']) !== undefined;
  if (isBounded && (settings.overflow ?? queue.arguments['x-overflow']) === undefined)
    findings.push({
      subject,
      problem: 'has a length limit from a policy, and drops its oldest messages past it',
      fix: exemption(getHigherPriority(broker.policies), broker.vhost),
    });
  if (!name.includes('.rmq-stream.staging.')) return findings;

  const sinkName = /\.staging\.\d+\.[qp]\.(.*)$/.exec(name)?.[1];
  const sink = broker.queues.find(
    (it) => it.name === sinkName || it.name === names.partition(sinkName ?? '', 0),
  );
  const ofSink = sink && resolve(sink)[0]!.definition;
  if (
    ofSink?.['max-length'] !== undefined &&
    String(ofSink.overflow ?? sink!.arguments['x-overflow']).startsWith('reject-publish')
  ) {
    const bound = Number(ofSink['max-length']);
    findings.push({
      subject: `queue ${quote(sink!.name)}`,
      problem:
        'is an exactly-once sink that a policy bounds. The app cannot see that, and an output that is refused waits three minutes',
      fix: `Set maxLength: ${bound} on the sink, unless you have`,
    });
  }
  if (held > STAGING_LIMIT - 100 || (held > 0 && !sink))
    findings.push({
      subject,
      problem: `has ${held} outputs that the broker has not delivered`,
      fix: 'If that lasts, make room in the sink, or add the missing binding',
    });
  return findings;
}

function findViolatedRules({ queue, definition }: ResolvedQueue): SourceRule[] {
  const isDefined = (value: unknown): boolean => value !== undefined;
  const discards = !isDefined(
    definition['dead-letter-exchange'] ?? queue.arguments['x-dead-letter-exchange'],
  );
  // A stream's length limit is its retention, and it has no other overflow behaviour.
  const isBounded =
    queue.type !== 'stream' &&
    isDefined(definition['max-length'] ?? definition['max-length-bytes']);
  const rules: SourceRule[] = [
    {
      key: 'delivery-limit',
      isHarmful: isLowDeliveryLimit,
      safeValue: 20,
      problem: `has a delivery limit of ${String(definition['delivery-limit'])} from a policy, which the app cannot see`,
    },
    {
      key: 'message-ttl',
      isRelevant: discards,
      isHarmful: isDefined,
      problem: 'deletes messages that wait past its message-ttl',
    },
    {
      key: 'expires',
      isHarmful: isDefined,
      problem: 'is deleted with its messages when the app has been stopped for a while',
    },
    {
      key: 'overflow',
      isRelevant: discards && isBounded,
      isHarmful: (value) => value === 'drop-head',
      fallback: queue.arguments['x-overflow'] ?? 'drop-head',
      safeValue: 'reject-publish',
      problem: 'drops its oldest messages when it is full',
    },
    {
      key: 'delayed-retry-type',
      isHarmful: (value) => isDefined(value) && value !== 'disabled',
      fallback: queue.arguments['x-delayed-retry-type'],
      safeValue: 'disabled',
      problem: 'delays redelivered messages while later ones pass, which breaks the order',
    },
  ];
  return rules.filter(
    ({ key, isRelevant = true, isHarmful, fallback }) =>
      isRelevant && isHarmful(definition[key] ?? fallback),
  );
}

/** Only one policy of each kind applies to a queue, so one command for each kind fixes all `violated` rules. */
function formatSourceFix(
  broker: BrokerReport,
  { queue, userPolicy, operatorPolicy }: ResolvedQueue,
  violated: readonly SourceRule[],
): string {
  const isCause = (policy: Policy | undefined, { key, isHarmful }: SourceRule): boolean =>
    isHarmful(policy?.definition[key]);
  const formatOverride = (isOperatorPolicy: boolean, rules: readonly SourceRule[]): string[] => {
    const definition = {
      overflow: 'reject-publish',
      ...(isOperatorPolicy ? operatorPolicy : userPolicy)?.definition,
      ...Object.fromEntries(rules.map(({ key, safeValue }) => [key, safeValue])),
    };
    const override = { name: queue.name, pattern: exactly(queue.name), definition };
    return rules.length > 0 ? [formatPolicyCommand(broker, isOperatorPolicy, override)] : [];
  };
  const operatorRules = violated.filter((rule) => isCause(operatorPolicy, rule));
  const userRules = violated.filter(
    (rule) => isCause(userPolicy, rule) || !operatorRules.includes(rule),
  );
  return [...formatOverride(false, userRules), ...formatOverride(true, operatorRules)].join(' && ');
}

function checkSource(broker: BrokerReport, resolved: ResolvedQueue, exists: boolean): Finding[] {
  const { queue, isCertain } = resolved;
  const condition = exists ? '' : `, once it is created as a ${queue.type} queue,`;
  const subject = `source queue ${quote(queue.name)}${condition}`;
  const violated = findViolatedRules(resolved);
  const fix = formatSourceFix(broker, resolved, violated);
  const findings = violated.map(({ problem }) => ({
    subject,
    problem: isCertain ? problem : `${problem}. ${UNCERTAINTY}`,
    fix,
  }));
  if (!queue.durable)
    findings.push({
      subject,
      problem: 'is not durable, so a restart of the broker empties it',
      fix: 'Declare it durable',
    });
  return findings;
}

function exactly(name: string): string {
  return `^${name.replace(/[^\w-]/g, '\\$&')}$`;
}

function checkPermissions(
  broker: BrokerReport,
  sources: readonly string[],
  own: readonly QueueReport[],
  matcher: PcreMatcher,
): Diagnosis {
  const { permissions, user } = broker;
  if (permissions === undefined) {
    return { findings: [], unchecked: [] };
  }
  const ours = own.map(({ name }) => name);
  const needs = { configure: ours, write: [...ours, 'amq.default'], read: [...ours, ...sources] };
  const kinds = ['configure', 'write', 'read'] as const;
  // The broker takes an empty pattern to allow nothing.
  const isAllowed = (kind: (typeof kinds)[number], name: string): boolean | undefined =>
    permissions?.[kind] ? matcher.matchName(permissions[kind], name) : false;
  const lacking = kinds.map((kind) =>
    needs[kind].filter((name) => isAllowed(kind, name) === false),
  );
  const unchecked = kinds
    .filter((kind) => needs[kind].some((name) => isAllowed(kind, name) === undefined))
    .map((kind) => `the ${kind} permission ${quote(permissions![kind])}`);
  const widened = kinds.map((kind, index) => {
    const others = lacking[index]!.filter((name) => !OWN.test(name)).map(exactly);
    return lacking[index]!.length > 0
      ? [permissions?.[kind] || [], OWN_QUEUES, others].flat().join('|')
      : (permissions?.[kind] ?? '');
  });
  const problem = kinds
    .flatMap((kind, index) =>
      lacking[index]![0] ? `may not ${kind} ${quote(lacking[index]![0])}` : [],
    )
    .join(', and ');
  const fix = ctl(broker, 'set_permissions', user, ...widened);
  return { findings: problem ? [{ subject: `user ${quote(user)}`, problem, fix }] : [], unchecked };
}
