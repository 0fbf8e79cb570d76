// npm run bench -- [table or scenario ...] [--repeats 3] [--only <pattern>] [--write]
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { cpus, tmpdir, totalmem } from 'node:os';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import { format } from 'prettier';
import { Client } from '../support/client.js';
import { sql, startPostgres } from '../support/postgres.js';
import { ROOT } from '../support/programs.js';
import { startRabbitMq } from '../support/rabbitmq.js';
import { measure } from './measure.js';
import { chartOf, tableOf } from './report.js';
import { DEFAULTS, SCENARIOS } from './scenarios.js';
import { TABLES } from './tables.js';

const { values: flags, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    repeats: { type: 'string', default: '3' },
    only: { type: 'string', default: '' },
    write: { type: 'boolean' },
  },
});
const chosen = (positionals.length > 0 ? positionals : Object.keys(TABLES)).flatMap(
  (name) => TABLES[name]?.scenarios ?? name,
);
if (!chosen.every((name) => SCENARIOS[name]))
  throw new Error(
    `The tables are ${Object.keys(TABLES)}, and the scenarios ${Object.keys(SCENARIOS)}`,
  );
if (flags.write && (flags.only || !positionals.every((name) => TABLES[name])))
  throw new Error('--write needs whole tables');

const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];

async function runScenario(bench, { title, contenders, compare, ...shared }) {
  const names = Object.keys(contenders).filter((name) => new RegExp(flags.only).test(name));
  const runs = Object.fromEntries(names.map((name) => [name, []]));
  for (let repeat = 0; repeat < Number(flags.repeats); repeat++) {
    for (const name of repeat % 2 ? names.toReversed() : names)
      runs[name].push(await measure(bench, { ...DEFAULTS, ...shared, ...contenders[name] }));
  }
  const mediansOf = (results) =>
    Object.fromEntries(
      Object.keys(results[0]).map((metric) => [metric, median(results.map((it) => it[metric]))]),
    );
  const medians = Object.fromEntries(names.map((name) => [name, mediansOf(runs[name])]));
  return { title, medians, compare };
}

async function describeMachine({ brokers, postgres }) {
  const { client } = await brokers();
  const rabbit = await client.use((channel) => channel.connection.serverProperties.version);
  const [{ server_version: version }] = await sql(postgres.url, 'SHOW server_version');
  return (
    `${cpus().length} cores of ${cpus()[0].model} and ${Math.round(totalmem() / 2 ** 30)} GiB, shared by the app, the broker and the database. ` +
    `Node ${process.versions.node}, RabbitMQ ${rabbit}, PostgreSQL ${parseFloat(version)}. Medians of ${flags.repeats} alternating repeats.`
  );
}

async function writeDocs(machine, results) {
  const page = join(ROOT, 'docs/performance.md');

  const [prose, tables] = readFileSync(page, 'utf8').split('## Results');
  const written = tables.split(/^(?=### )/m);
  const sections = Object.values(TABLES).map(({ title, scenarios }) =>
    scenarios.every((name) => results[name])
      ? `### ${title}\n\n${machine}\n\n${tableOf(scenarios.map((name) => results[name]))}`
      : written.find((it) => it.startsWith(`### ${title}\n`)),
  );
  const parts = [`${prose}## Results`, ...sections];
  writeFileSync(page, await format(parts.join('\n\n'), { parser: 'markdown' }));
  if (results.quorum) writeFileSync(join(ROOT, 'docs/performance.svg'), chartOf(results.quorum));
}

const started = new Map();

/** Gives the broker that has this window for its dead-letter mover, and starts it if it must. */
function brokers(moverWindow) {
  const advanced = moverWindow
    ? `{rabbit, [{dead_letter_worker_consumer_prefetch, ${moverWindow}}]}`
    : '';
  const start = async () => {
    const broker = await startRabbitMq({ impatient: false, streams: true, advanced });
    return { broker, client: new Client(broker.url) };
  };
  if (!started.has(moverWindow)) started.set(moverWindow, start());
  return started.get(moverWindow);
}

const postgres = await startPostgres();
const bench = {
  brokers,
  postgres,
  folder: mkdtempSync(join(tmpdir(), 'rmq-stream-bench-')),
};
try {
  const machine = await describeMachine(bench);
  console.log(machine);
  const results = {};
  for (const name of chosen) {
    results[name] = await runScenario(bench, SCENARIOS[name]);
    console.log(`\n${await format(tableOf([results[name]]), { parser: 'markdown' })}`);
    if (flags.write) await writeDocs(machine, results);
  }
} finally {
  for (const { broker, client } of await Promise.all(started.values()))
    await client.close().then(broker.stop);
  await postgres.stop();
  rmSync(bench.folder, { recursive: true, force: true });
}
