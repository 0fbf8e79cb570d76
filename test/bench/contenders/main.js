// Runs one contender in a process of its own, and reports when it began and what it used.
import 'reflect-metadata';
import { setTimeout as sleep } from 'node:timers/promises';

import { peakBytes } from '../../support/peak-memory.js';

const settings = JSON.parse(process.argv[2]);
const now = () => performance.timeOrigin + performance.now();
let began, cpuBefore;
let handled = 0;

function begin() {
  began = now();
  cpuBefore = process.cpuUsage();
}

/** The work of every contender: it is given a parsed message, and changes it. */
function change(value) {
  if (handled++ === 0) begin();
  if (handled === settings.count) process.send({ handledAll: true });

  value.ok = 1;
  return value;
}

const job = {
  begin,
  change,
  handle: settings.handlerMs ? (value) => sleep(settings.handlerMs, change(value)) : change,
  /** One message in a hundred passes, the last one included. */
  passes: (value) => !settings.filter || value.n % 100 === 99,
};

const { start } = await import(`./${settings.library}.js`);
const startedAt = now();
await start(settings, job);
process.on('message', ({ reset, exit }) => {
  // A profile is written only on a normal exit.
  if (exit) process.exit();
  if (reset) return begin();
  const { user, system } = process.cpuUsage(cpuBefore);
  process.send({
    began,
    handled,
    startedAt,
    cpuMicros: user + system,
    peakBytes: peakBytes(),
  });
});
process.send({ ready: true });
