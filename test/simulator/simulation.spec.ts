import { execFile, execFileSync } from 'node:child_process';
import { promisify } from 'node:util';
import { formatFailure } from './format.js';
import { REGRESSIONS } from './regressions.js';
import { WorkerClient } from './worker-client.js';

const FIXED_SEED_COUNT = 100;
const COMMIT_SEED_COUNT = 40;

/** Each commit tries other seeds. A source tree without git has only the fixed ones. */
function findCommitSeed() {
  try {
    const hash = execFileSync('git', ['rev-parse', 'HEAD'], { encoding: 'utf8', stdio: 'pipe' });
    return parseInt(hash.slice(0, 8), 16);
  } catch {
    return undefined;
  }
}

function runCommand(...args) {
  return promisify(execFile)(process.execPath, ['test/simulator/main.js', ...args], {
    maxBuffer: Infinity,
  });
}

let worker;
beforeAll(() => {
  worker = new WorkerClient();
});
afterAll(() => worker.close());

async function expectToPass(request) {
  if ((await worker.run(request)).violation) {
    throw new Error(formatFailure(await worker.run({ ...request, shrinks: true })));
  }
}

async function expectSeedsToPass(firstSeed, count) {
  for (let seed = firstSeed; seed < firstSeed + count; seed++) {
    await expectToPass({ seed });
  }
}

test('the fixed seeds keep every invariant', () => expectSeedsToPass(1, FIXED_SEED_COUNT));

const commitSeed = findCommitSeed();
(commitSeed === undefined ? test.skip : test)(
  "the seeds from the commit's hash keep every invariant",
  () => expectSeedsToPass(commitSeed, COMMIT_SEED_COUNT),
);

test.each(Object.entries(REGRESSIONS))('%s', (_title, scenario) => expectToPass({ scenario }));

test('a seed gives the same trace alone as after other seeds', async () => {
  const [{ stdout }, { traceLines }] = await Promise.all([
    runCommand('--seed', '14', '--trace'),
    worker.run({ seed: 14, isTraced: true }),
  ]);
  expect(traceLines.length).toBeGreaterThan(20);
  expect(stdout.endsWith(`\n${traceLines.join('\n')}\n`)).toBe(true);
});

test('a failure prints its seed, its invariant and a shrunk scenario, and exits with 1', async () => {
  const { code, stdout } = await runCommand(
    '--mutation',
    'key-lock',
    '--count',
    '100',
    '--jobs',
    '1',
  ).catch((error) => error);
  expect(code).toBe(1);
  expect(stdout).toMatch(/^Seed \d+ breaks the invariant "[a-z-]+": /);
  expect(stdout).toContain("'handler.key': 'getKey()'");
  expect(stdout.match(/id: 'm\d+'/g).length).toBeLessThanOrEqual(4);
});
