// `rmq-stream doctor` must agree with the broker about which policy applies to a queue.
import { exec } from 'node:child_process';
import { promisify } from 'node:util';
import fc from 'fast-check';
import { readBroker } from '../../libs/rmq-stream/src/admin/management.js';
import { PcreMatcher } from '../../libs/rmq-stream/src/admin/pcre.js';
import { resolvePolicies } from '../../libs/rmq-stream/src/admin/policies.js';
import { runCli } from '../support/cli.js';
import { api, management, useManagedBroker } from '../support/managed-broker.js';

const broker = useManagedBroker();
const managementUrl = management.replace('//', '//guest:guest@');
const SEED = Number(process.env.PROPERTY_SEED ?? 1);
const TTL = { 'message-ttl': 1000 };
let vhost;

async function createVhost(defaultQueueType = 'classic') {
  vhost = crypto.randomUUID();
  await api('PUT', `vhosts/${vhost}`, { default_queue_type: defaultQueueType });
  await setPermissions('.*');
}

const setPermissions = (pattern) =>
  api('PUT', `permissions/${vhost}/guest`, { configure: pattern, write: pattern, read: pattern });

const declareQueue = (name, type = 'quorum') =>
  api('PUT', `queues/${vhost}/${name}`, { durable: true, arguments: { 'x-queue-type': type } });

const setPolicy = (name, definition, { pattern = '.*', priority = 0, kind = 'policies' } = {}) =>
  api('PUT', `${kind}/${vhost}/${name}`, { pattern, priority, definition, 'apply-to': 'queues' });

const setOperatorPolicy = (name, definition) =>
  setPolicy(name, definition, { kind: 'operator-policies' });

async function runDoctor() {
  const flags = ['--url', `${broker.url}/${vhost}`, '--management', managementUrl, '--json'];
  const { output } = await runCli('doctor', 'orders', ...flags);
  expect(output).toMatch(/^\{/);
  const report = JSON.parse(output);
  return {
    ...report,
    lines: report.findings.map((finding) => `${finding.subject} ${finding.problem}`),
  };
}

const matchEach = (...patterns) => patterns.map((pattern) => expect.stringMatching(pattern));

describe.each([
  ['that exist', ['orders', 'orders.dead-letter']],
  ['that do not exist yet', []],
])('doctor, for queues %s on a vhost whose default type is quorum,', (_, queues) => {
  beforeEach(async () => {
    await createVhost('quorum');
    await Promise.all(queues.map((name) => declareQueue(name)));
  });

  test('reports a TTL policy below a lazy policy, which quorum queues skip', async () => {
    await setPolicy('lazy', { 'queue-mode': 'lazy' }, { priority: 1 });
    await setPolicy('ttl', TTL);
    expect((await runDoctor()).lines).toEqual(
      matchEach(/^policy "ttl" sets message-ttl/, /^source queue "orders".* deletes messages/),
    );
  });

  test("reports a user's delivery-limit of 2 under an operator's 100", async () => {
    await setPolicy('low', { 'delivery-limit': 2 });
    await setOperatorPolicy('high', { 'delivery-limit': 100 });
    expect((await runDoctor()).lines).toEqual(
      matchEach(/^policy "low" sets delivery-limit to 2/, /^source queue "orders".* limit of 2/),
    );
  });

  test('applies PCRE patterns of policies and permissions', async () => {
    await setPolicy('tmp', { expires: 1000 }, { pattern: '(?i)^tmp\\.', priority: 1 });
    await setPolicy('ttl', TTL, { pattern: '(?i)\\AORDERS\\z' });
    await setPermissions('(?i)^(ORDERS|amq\\.default)');
    expect((await runDoctor()).lines).toEqual(matchEach(/^source queue "orders".* message-ttl$/));
  });
});

test('doctor ignores keys of a policy that the default queue type skips, or that an operator overrides', async () => {
  await createVhost('classic');
  await setPolicy('source', { ...TTL, 'delivery-limit': 2 }, { pattern: '^orders$' });
  await setPolicy('own', { overflow: 'drop-head' }, { pattern: '^orders\\.' });
  await setOperatorPolicy('override', { overflow: 'reject-publish' });
  expect((await runDoctor()).lines).toEqual([]);
});

test("doctor's command fixes a source that both a user's and an operator's policy harm", async () => {
  await createVhost();
  await declareQueue('orders');
  await setPolicy('user', TTL, { pattern: '^orders$' });
  const options = { pattern: '^orders$', kind: 'operator-policies' };
  await setPolicy('operator', { 'delivery-limit': 2 }, options);
  const { findings } = await runDoctor();
  expect(findings).toHaveLength(2);
  await promisify(exec)(findings[0].fix, { env: broker.node.env });
  expect((await runDoctor()).lines).toEqual([]);
});

test('doctor says so if it cannot evaluate a pattern, and takes an existing queue from the broker', async () => {
  await createVhost();
  await declareQueue('orders');
  await setPolicy('recursive', TTL, { pattern: '^(\\p{Ll})(?1)+' });
  await setPermissions('\\p{Ll}');
  const { lines, unread } = await runDoctor();
  expect(lines).toEqual(
    matchEach(/^policy "recursive".*cannot evaluate/, /^source queue "orders" .* message-ttl$/),
  );
  expect(unread).toEqual(matchEach(/configure permission/, /write/, /read/));
});

test('doctor reports a harmful policy whose priority equals that of a harmless one', async () => {
  await createVhost();
  await setPolicy('a', { overflow: 'reject-publish' }, { pattern: '^orders\\.' });
  await setPolicy('b', TTL, { pattern: '^orders\\.' });
  await setPolicy('c', { overflow: 'reject-publish' }, { pattern: '^orders\\.' });
  expect((await runDoctor()).lines).toEqual(matchEach(/^policy "b".*priorities are equal/));
});

test('resolvePolicies predicts the effective policy that the broker reports, for each queue type', async () => {
  await createVhost();
  await Promise.all(['classic', 'quorum', 'stream'].map((type) => declareQueue(type, type)));
  const operatorValues = {
    'message-ttl': fc.constantFrom(60_000, 90_000),
    'max-length': fc.constantFrom(5, 50),
    'max-length-bytes': fc.constantFrom(500, 5000),
    'delivery-limit': fc.constantFrom(-1, 2, 100),
    overflow: fc.constantFrom('drop-head', 'reject-publish'),
  };
  const userValues = {
    ...operatorValues,
    'queue-mode': fc.constant('lazy'),
    'max-age': fc.constant('1h'),
    'dead-letter-exchange': fc.constant('dead'),
    'dead-letter-strategy': fc.constant('at-most-once'),
  };
  const generateDefinition = (values) =>
    fc
      .tuple(fc.record(values), fc.subarray(Object.keys(values), { minLength: 1, maxLength: 3 }))
      .map(([record, keys]) => Object.fromEntries(keys.map((key) => [key, record[key]])));
  const arbitrary = fc.tuple(
    ...[userValues, operatorValues, operatorValues].map(generateDefinition),
  );
  for (const [high, low, operator] of fc.sample(arbitrary, { seed: SEED, numRuns: 25 })) {
    await setPolicy('high', high, { priority: 1 });
    await setPolicy('low', low);
    await setOperatorPolicy('operator', operator);
    const report = await readBroker(new URL(managementUrl), vhost, 'guest');
    expect(report.queues).toHaveLength(3);
    for (const { effective_policy_definition: reported, ...queue } of report.queues) {
      const predicted = resolvePolicies(report, queue, new PcreMatcher());
      expect([queue.type, predicted.map((policy) => policy.definition)]).toEqual([
        queue.type,
        [{ ...reported }],
      ]);
    }
  }
});

describe('PcreMatcher', () => {
  test("agrees with the broker's engine on generated patterns", async () => {
    const { sequence } = fc.letrec((tie) => {
      const atom = fc.oneof(
        { maxDepth: 2, depthIdentifier: 'group' },
        fc.constantFrom(
          ...'a B . \\. \\w \\d \\x61 \\Qa.\\E é - [a-c] [^A] []a] [[:upper:]] [\\d-]'.split(' '),
        ),
        fc
          .tuple(fc.constantFrom('', '?:', '?i:', '?-i:', '?>', '?|'), tie('sequence'))
          .map(([prefix, body]) => `(${prefix}${body})`),
      );
      const quantifier = fc.constantFrom('', '', '', '*', '?', '+', '+?', '++', '?+', '{1,2}');
      const term = fc.oneof(
        { weight: 2, arbitrary: fc.tuple(atom, quantifier).map((parts) => parts.join('')) },
        fc.constantFrom(...'^ $ \\A \\z \\b | (?i) (?-i) (?x) (?#c) (?!a) (?<=a)'.split(' '), ' '),
      );
      return {
        sequence: fc.array(term, { minLength: 1, maxLength: 4 }).map((terms) => terms.join('')),
      };
    });
    const patterns = fc.sample(sequence as fc.Arbitrary<string>, { seed: SEED, numRuns: 500 });
    const names = ['a', 'A', 'ab', 'aB.1', 'Ba.a', 'b-]', 'aaa', '1 a', 'é'];
    const toErlangList = (texts) =>
      `[${texts.map((text) => `base64:decode("${Buffer.from(text).toString('base64')}")`).join()}]`;
    const output = await broker.node.ctl(
      'eval',
      `list_to_binary([case catch re:run(N, P, [{capture, none}]) of match -> $1; nomatch -> $0; _ -> $2 end
        || P <- ${toErlangList(patterns)}, N <- ${toErlangList(names)}]).`,
    );
    const results = output.replace(/\D/g, '');
    const matcher = new PcreMatcher();
    const cases = patterns
      .flatMap((pattern) => names.map((name) => ({ pattern, name })))
      .map((input, index) => ({
        ...input,
        expected: results[index],
        actual: matcher.matchName(input.pattern, input.name),
      }))
      .filter(({ expected, actual }) => expected !== '2' && actual !== undefined);
    expect(cases.filter(({ expected, actual }) => actual !== (expected === '1'))).toEqual([]);
    expect(cases.length).toBeGreaterThan(0.8 * patterns.length * names.length);
  });

  test('returns undefined for a pattern that backtracks without end', () => {
    expect(new PcreMatcher().matchName('^(a+)+$', `${'a'.repeat(200)}!`)).toBeUndefined();
  });

  test('never throws for arbitrary text', () => {
    const matcher = new PcreMatcher();
    const text = fc.string({ unit: fc.constantFrom(...'()[]{}?*+\\|^$:<>=!#-,aiQE1é') });
    fc.assert(
      fc.property(text, (pattern) => void matcher.matchName(pattern, 'a')),
      { seed: SEED, numRuns: 2000 },
    );
  });
});
