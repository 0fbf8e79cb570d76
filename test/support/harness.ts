import 'reflect-metadata';
import { Test } from '@nestjs/testing';
import { RmqStreamModule } from 'nestjs-rmq-stream';
import { StreamHarness } from 'nestjs-rmq-stream/testing';

export const START = Date.UTC(2030, 0, 1);
const silent = { log() {}, warn() {}, error() {} };

/** Runs providers on the in-memory harness, with an exactly-once source `in` and the sinks `out` and `side`. */
export function startHarness(
  providers,
  { source = {}, sink = {}, ...rest } = {},
  harnessOptions = {},
) {
  const options = {
    connection: 'amqp://127.0.0.1:1',
    sources: { in: { guarantee: 'exactly-once', ...source } },
    sinks: { out: sink, side: {} },
    ...rest,
  };
  const build = () =>
    Test.createTestingModule({
      imports: [RmqStreamModule.forRoot(options)],
      providers: [providers].flat(),
    }).setLogger(silent);
  return StreamHarness.start(build, { now: START, ...harnessOptions });
}

/** Lets the app run for some turns of the event loop, so that a crash can fall at any step. */
export async function turns(count) {
  for (let turn = 0; turn < count; turn++) await new Promise(setImmediate);
}
