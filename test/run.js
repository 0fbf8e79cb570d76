// The entry point of the npm scripts that run tests, demos and the benchmark. It needs nothing installed but Node.
import { join } from 'node:path';
import { buildLibrary, buildSampleApps, installDependencies, runCommand } from './support/build.js';
import { ROOT } from './support/programs.js';

/** Path patterns of the specs that `npm test` runs by default. `npm run test:extended` runs all others. */
const CORE_PATTERNS = [
  'test/(unit|harness)/',
  'test/properties/(?!pipeline|time)',
  'test/simulator/(options|simulation)\\.',
  'test/conformance/(brokers|stores)\\.',
  'test/e2e/(dedup|failures|outbox|partitions|postgres|recovery|state)\\.',
  'test/faults/app-kills\\.',
];
/** The specs that run a second time, on a broker whose default queue type is quorum. */
const QUORUM_SAMPLE_PATTERN = 'test/e2e/(topology|dedup|partitions|sinks)\\.';

const [task, ...args] = process.argv.slice(2);

function runNode(nodeArgs, env) {
  runCommand(process.execPath, nodeArgs, { env });
}

function runJest(jestArgs, env) {
  runNode(
    ['--experimental-vm-modules', '--no-warnings', 'node_modules/jest/bin/jest.js', ...jestArgs],
    env,
  );
}

/** Returns `args`, preceded by `defaultPatterns` if it has only flags and no path pattern. */
async function addDefaultPatterns(defaultPatterns) {
  if (args.length === 0) {
    return defaultPatterns;
  }
  const { buildArgv } = await import('jest');
  const { _: patterns, testPathPatterns } = await buildArgv(args);
  return patterns.length > 0 || testPathPatterns ? args : [...defaultPatterns, ...args];
}

function runSampleScript(path, scriptArgs = []) {
  buildSampleApps();
  runNode([path, ...scriptArgs]);
}

const tasks = {
  test: async () => runJest(await addDefaultPatterns(CORE_PATTERNS)),
  extended() {
    runJest([`^(?!.*(${CORE_PATTERNS.join('|')}))`, ...args]);
    runJest([QUORUM_SAMPLE_PATTERN, ...args], { RABBITMQ_DEFAULT_QUEUE_TYPE: 'quorum' });
    runSampleScript('test/demo/demo.js');
    runSampleScript('test/demo/fulfilment.js');
    // An install from git would build the library again, for minutes.
    runNode(['test/package/check.js', '--tarball-only']);
  },
  clients: () => runJest(['test/clients/', ...args]),
  browser: () => runJest(['test/browser/', ...args]),
  chaos: async () =>
    runJest([...(await addDefaultPatterns(['test/faults/'])), '--verbose'], { CHAOS: 'long' }),
  demo: () => runSampleScript('test/demo/demo.js', args),
  dashboard: () => runSampleScript('test/demo/dashboard.js'),
  fulfilment: () => runSampleScript('test/demo/fulfilment.js'),
  package() {
    buildLibrary();
    runNode(['test/package/check.js']);
  },
  simulate() {
    buildLibrary();
    runNode(['test/simulator/main.js', ...args]);
  },
  bench() {
    buildLibrary();
    installDependencies(join(ROOT, 'test/bench'));
    runNode(['test/bench/bench.js', ...args]);
  },
};

installDependencies();
await tasks[task]();
