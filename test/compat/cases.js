// The cases in the recording of release 0.1.0. Later releases record the scenario in `scenario` instead.
import { restoreFiles, restoreSchema } from './snapshot.js';

const direct = { guarantee: 'at-least-once' };

/** `tripwire` is the step of a checkpoint after which the release is killed. */
const EMBEDDED = {
  'state, staged but undecided': { job: 'totals', tripwire: 'prepare' },
  'state, decided but not released': { job: 'totals', tripwire: 'decide' },
  'an outbox for a direct sink': { job: 'totals', sink: direct, tripwire: 'commit' },
  packs: { job: 'totals', packed: true, tripwire: 'decide' },
  timers: { job: 'timers', tripwire: 'commit' },
  windows: { job: 'windows', tripwire: 'seal' },
  'a stream offset': { type: 'stream', sinkType: 'quorum', job: 'totals', tripwire: 'decide' },
  partitions: { job: 'totals', source: { partitions: 2 }, tripwire: 'prepare' },
  'a crash loop': { job: 'totals', poison: 40, crashes: 12, count: 200 },
  'dead letters and a clean stop': { job: 'totals', count: 1100 },
};

export const CASES = Object.fromEntries(
  Object.entries(EMBEDDED).flatMap(([name, settings]) => [
    [`${name}, embedded`, settings],
    [`${name}, PostgreSQL`, { ...settings, onPostgres: true }],
  ]),
);

/** The options of the case's trial. Its queues and its schema go by its place in the list. */
export function optionsOf(name, postgresUrl) {
  const { job, type, sinkType, source, sink, packed, poison, onPostgres } = CASES[name];
  const prefix = `release${Object.keys(CASES).indexOf(name)}`;
  return {
    ...{ prefix, job, type, sinkType, sink, packed, poison },
    source: { ...source, ...(type === 'stream' && { stream: {} }) },
    postgres: onPostgres && { connectionString: postgresUrl, schema: prefix, lease: 1000 },
  };
}

/** Restores a case. Streams are not recorded, because publishing the same messages produces the same offsets. */
export async function restoreTrial(trial, { sent, files, queues, schema }) {
  restoreFiles(trial.cwd, files);
  for (const { name, args, messages } of queues) {
    await trial.client.declare(name, args['x-queue-type'], args);
    await trial.client.publish(name, messages);
  }
  if (trial.type === 'stream') {
    await trial.send(sent);
  }
  trial.sent = sent;
  if (schema) {
    await restoreSchema(trial.settings.postgres, schema);
  }
}
