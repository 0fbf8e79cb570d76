// The command `npm run simulate`.
import { writeFileSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { InvalidArgumentError, Option, program } from 'commander';
import { Coverage } from './coverage.js';
import { formatFailure, formatScenario } from './format.js';
import { KNOWN_FAULTS } from './known-faults.js';
import { MUTATIONS } from './mutations.js';
import { WorkerClient } from './worker-client.js';

function parseCount(text) {
  if (!/^\d{1,15}$/.test(text)) {
    throw new InvalidArgumentError('Expected a whole number of at most 15 digits.');
  }
  return Number(text);
}

const flags = program
  .name('npm run simulate --')
  .description(
    'Runs the library in virtual time, under the workload and faults that each seed decides',
  )
  .option('--seed <number>', 'the first seed', parseCount, 1)
  .option('--count <number>', 'how many consecutive seeds to run', parseCount, 1)
  .option('--trace', "print each run's history")
  .option('--no-shrink', 'print a failing scenario as it was drawn')
  .option('--keep-going', 'do not stop at the first failure')
  .option('--jobs <number>', 'how many processes to use', parseCount, availableParallelism())
  .option('--coverage <file>', 'write the number of runs for each pair of options and faults')
  .addOption(
    new Option('--mutation <name>', 'take a protection out of the library').choices(
      Object.keys(MUTATIONS),
    ),
  )
  .addOption(
    new Option('--known-fault <name>', 'fail on this known fault, and on nothing else').choices(
      Object.keys(KNOWN_FAULTS),
    ),
  )
  .parse()
  .opts();

const coverage = new Coverage();
const totals = { runCount: 0, failureCount: 0, virtualMs: 0, cpuMs: 0 };
const seedsByKnownFault = {};

function reportResult(result) {
  const { scenario, violation, traceLines } = result;
  totals.runCount++;
  totals.virtualMs += result.virtualMs;
  totals.cpuMs += result.cpuMs;
  coverage.add(result.features);
  for (const name of result.knownFaults) {
    (seedsByKnownFault[name] ??= []).push(scenario.seed);
  }
  if (flags.trace) {
    console.log([formatScenario(scenario), ...traceLines].join('\n'));
  }
  if (violation) {
    totals.failureCount++;
    console.log(formatFailure(result));
  }
}

/** Reports results in the order of their seeds, so that the output does not depend on `--jobs`. */
async function runSeeds() {
  const results = new Map();
  const endSeed = flags.seed + flags.count;
  let nextSeed = flags.seed;
  let hasFailed = false;
  const runWorker = async () => {
    const worker = new WorkerClient(flags.mutation);
    try {
      while (nextSeed < endSeed && (flags.keepGoing || !hasFailed)) {
        const seed = nextSeed++;
        const request = { seed, isTraced: flags.trace, exposedFault: flags.knownFault };
        let result = await worker.run(request);
        hasFailed ||= result.violation !== undefined;
        if (result.violation && flags.shrink) {
          result = await worker.run({ ...request, shrinks: true });
        }
        results.set(seed, result);
        while (
          results.has(flags.seed + totals.runCount) &&
          (flags.keepGoing || totals.failureCount === 0)
        ) {
          const reportedSeed = flags.seed + totals.runCount;
          reportResult(results.get(reportedSeed));
          results.delete(reportedSeed);
        }
      }
    } finally {
      worker.close();
    }
  };
  const workerCount = Math.max(1, Math.min(flags.jobs, flags.count));
  await Promise.all(Array.from({ length: workerCount }, runWorker));
}

await runSeeds();
const { runCount, failureCount, virtualMs, cpuMs } = totals;
// The summary has measured times, so it stays out of the standard output, which a seed decides.
console.error(`${runCount - failureCount} of ${runCount} seeds passed, from seed ${flags.seed}`);
console.error(
  `${(virtualMs / 3_600_000).toFixed(2)} hours of virtual time took ${(cpuMs / 1000).toFixed(1)} s of CPU: ` +
    `${Math.round(virtualMs / cpuMs)} times faster than real time`,
);
console.error(coverage.formatSummary());
for (const [name, seeds] of Object.entries(seedsByKnownFault)) {
  console.error(`${seeds.length} seeds met the known fault ${name}, the first being ${seeds[0]}`);
}
if (flags.coverage) {
  writeFileSync(flags.coverage, `${coverage.formatPairs()}\n`);
}
process.exitCode = failureCount > 0 ? 1 : 0;
