// One run of one contender.

import { existsSync, mkdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Child } from '../support/process.js';
import { startProxy } from '../support/proxy.js';
import { withStreams } from '../support/streams.js';
import { until } from '../support/wait.js';
import { bodyOf, expectationOf, layBacklog, prefill, verify } from './backlog.js';

const now = () => performance.timeOrigin + performance.now();
const IDLE_MS = 4000;
/** Every contender's tail is several times longer until V8 has compiled it. */
const WARM_UP = 4000;
let runs = 0;

function launch(settings, cwd) {
  const flags = process.env.BENCH_PROFILE
    ? ['--cpu-prof', `--cpu-prof-dir=${process.env.BENCH_PROFILE}`]
    : [];
  const child = new Child(
    process.execPath,
    [...flags, join(import.meta.dirname, 'contenders/main.js'), JSON.stringify(settings)],
    { cwd, ipc: true },
  );
  const messageWith = (field) =>
    new Promise((resolve) =>
      child.process.on('message', function take(message) {
        if (!(field in message)) return;
        child.process.off('message', take);
        resolve(message);
      }),
    );
  const next = (field) =>
    Promise.race([
      messageWith(field),
      child.exited.then(() => Promise.reject(new Error(child.output))),
    ]);
  child.ready = next('ready');
  child.handledAll = next('handledAll');
  child.handledAll.catch(() => {});
  child.report = () => child.ready.then(() => (child.process.send({}), next('handled')));
  return child;
}

/** A stream's count lags by seconds, so this waits for its last message. */
async function watchStream(stream, settings, [child]) {
  await child.handledAll;
  return withStreams(settings, async (streams) => {
    let arrivedAt;
    const subscription = await streams.subscribe(stream, 'last', ({ messages }) => {
      const last = [...messages].at(-1);
      if (last.offset === settings.count - 1) arrivedAt = now();
    });
    subscription.credit(10_000);
    return until(() => arrivedAt);
  });
}

/** Gives the moment at which the sink last grew. */
function watchSink(client, queue, settings, children) {
  const { distinct, copies } = expectationOf(settings);
  return client.use(async (channel) => {
    for (let depth = 0, grewAt = now(); ; await sleep(10)) {
      const { messageCount } = await channel.checkQueue(queue);
      if (messageCount > depth) [depth, grewAt] = [messageCount, now()];
      if (settings.pack !== true && depth >= distinct * copies) return grewAt;
      // How many packs there will be is not known, so the end is when all is handled and no more come.
      if (
        settings.pack === true &&
        now() - grewAt > 500 &&
        (await children[0].report()).handled >= settings.count
      )
        return grewAt;
      if (now() - grewAt > 60_000)
        throw new Error(`The sink stopped at ${depth}:\n${children[0].output}`);
    }
  });
}

/** Sends one message a millisecond, and times each from its publish to its arrival from the sink. */
function measureLatency(client, { hops: [[from, to]], count, bytes, mode }) {
  // Lone messages are sent by the contender itself.
  const isLone = mode === 'lone';
  return client.use(async (channel) => {
    const delays = new Map();
    await channel.consume(
      to,
      ({ content }) => {
        const { n, sentAt, ok } = JSON.parse(content);
        if (ok === 1) delays.set(n, now() - sentAt);
      },
      { noAck: true },
    );
    for (let n = 0, start = now(); n < count && !isLone; await sleep(1)) {
      for (; n < Math.min(count, now() - start); n++) {
        channel.sendToQueue(from, bodyOf(n, bytes, `,"sentAt":${now()}`), {
          persistent: true,
          correlationId: crypto.randomUUID(),
        });
      }
    }
    await until(() => delays.size === count);
    const sorted = [...delays]
      .filter(([n]) => n >= (isLone ? 5 : WARM_UP))
      .map(([, ms]) => ms)
      .sort((a, b) => a - b);
    return { p50: sorted[sorted.length >> 1], p99: sorted[Math.floor(sorted.length * 0.99)] };
  });
}

async function measureIdle(child) {
  await sleep(2000);
  child.process.send({ reset: true });
  await sleep(IDLE_MS);
  return { cpu: (await child.report()).cpuMicros / (IDLE_MS / 1000) };
}

async function measureDrain(client, sink, settings, children) {
  const endedAt = await (settings.type === 'stream'
    ? watchStream(sink, settings, children)
    : watchSink(client, sink, settings, children));
  const reports = await Promise.all(children.map((child) => child.report()));
  const began = Math.min(...reports.map((it) => it.began));
  return {
    rate: (settings.count / (endedAt - began)) * 1000,
    cpu: reports.reduce((sum, it) => sum + it.cpuMicros, 0) / settings.count,
    megabytes: reports[0].peakBytes / 1e6,
    readyMs: began - reports[0].startedAt,
  };
}

export async function measure({ brokers, postgres, folder }, scenario) {
  const { broker, client } = await brokers(scenario.moverWindow);
  // A filled store is kept for the repeats, and so is the queue's name that it goes by.
  const name = scenario.prefill ?? `run${runs++}`;
  const cwd = join(folder, name);
  const sink = `${name}.out`;
  const hops = Array.from({ length: scenario.pipelines * scenario.stages }, (_, index) => [
    `${name}.${index}`,
    index < scenario.stages - 1 ? `${name}.${index + 1}` : sink,
  ]);
  if (scenario.prefill && !existsSync(cwd))
    await prefill(join(cwd, '.rmq-stream'), hops[0][0], scenario.prefill);
  mkdirSync(cwd, { recursive: true });
  const proxy = scenario.delay && (await startProxy(broker.url, { delay: scenario.delay }));
  const toDatabase =
    scenario.databaseDelay &&
    (await startProxy(postgres.url, { delay: scenario.databaseDelay, oneWay: true }));
  const settings = {
    ...scenario,
    hops,
    url: proxy ? proxy.url : broker.url,
    streamPort: broker.streamPort,
    postgres: (toDatabase || postgres).url,
  };
  const queues = [...new Set(hops.flat())];
  for (const queue of queues) await client.declare(queue, settings.type);
  if (settings.mode === 'replay') await client.declare(`${hops[0][0]}.dead-letter`, 'quorum');

  // Replicas are up before the backlog is laid, so that their start is not part of the time.
  const early = settings.replicas > 1;
  if (!early && (!settings.mode || settings.mode === 'replay')) await layBacklog(client, settings);
  const children = Array.from({ length: settings.replicas }, () => launch(settings, cwd));
  try {
    if (early || settings.mode === 'latency' || settings.mode === 'idle') {
      await until(
        async () => (await client.inspect(hops[0][0])).consumerCount === settings.replicas,
      );
    }
    if (settings.mode === 'latency' || settings.mode === 'lone')
      return await measureLatency(client, settings);
    if (settings.mode === 'idle') return await measureIdle(children[0]);
    const [result] = await Promise.all([
      measureDrain(client, sink, settings, children),
      early && layBacklog(client, settings),
    ]);
    await verify(client, sink, settings);
    return result;
  } finally {
    if (process.env.BENCH_PROFILE)
      await Promise.all(
        children.map((child) => (child.process.send({ exit: true }), child.exited)),
      );
    await Promise.all([
      ...children.map((child) => child.kill()),
      proxy?.stop(),
      toDatabase?.stop(),
    ]);
    const derived = hops.flatMap(([from, to]) => [
      `${from}.dead-letter`,
      ...['lock', 'crashes', 'expiry', 'holding', 'retry', 'delay.3600000'].map(
        (it) => `${from}.rmq-stream.${it}`,
      ),
      ...children.flatMap((_, lane) =>
        [`staging.${lane}.q.${to}`, `staging.${lane}.d.${from}.dead-letter`]
          .flatMap((it) => [it, `${it}.rmq-stream.canaries`])
          .concat(`marker.${lane}`)
          .map((it) => `${from}.rmq-stream.${it}`),
      ),
    ]);
    await client.remove(...queues, ...derived);
    if (!scenario.prefill) rmSync(cwd, { recursive: true });
  }
}
