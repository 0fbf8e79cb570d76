// What the benchmark puts in before a run, and checks after it.
import { randomUUID } from 'node:crypto';
import { KEYS } from '../../dist/esm/checkpoint/keys.js';
import { pack, unpack } from '../../dist/esm/codecs/packs.js';
import { causedBy, names } from '../../dist/esm/core/names.js';
import { serialize } from '../../dist/esm/core/serial.js';
import { writeLetter } from '../../dist/esm/dead-letters/letter.js';
import { EmbeddedStore } from '../../dist/esm/index.js';
import { appendAll, readAll } from '../support/streams.js';

export function bodyOf(n, bytes, more = '') {
  const head = `{"n":${n}${more}`;
  return Buffer.from(
    bytes < 32
      ? `${head}}`.padEnd(bytes)
      : `${head},"pad":"${'x'.repeat(bytes - head.length - 10)}"}`,
  );
}

function* recordsOf(
  { count, bytes, headers: headerCount, pipelines, type, packedInput },
  pipeline,
) {
  const headers =
    headerCount &&
    Object.fromEntries(
      Array.from({ length: headerCount }, (_, index) => [`header-${index}`, `value-${index}`]),
    );
  for (let n = pipeline; n < count; n += pipelines) {
    const id = randomUUID();
    // A whole pack is as an exactly-once stage makes it, with the ID of each record's own input.
    const properties =
      packedInput === 'whole'
        ? {
            contentType: 'application/json',
            deliveryMode: 2,
            correlationId: undefined,
            messageId: undefined,
            headers: causedBy(id),
          }
        : { correlationId: type === 'stream' ? undefined : id, headers };
    yield { routingKey: '', body: bodyOf(n, bytes), properties };
  }
}

export async function layBacklog(client, settings) {
  for (let pipeline = 0; pipeline < settings.pipelines; pipeline++) {
    const [queue, sink] = settings.hops[pipeline];
    let records = [...recordsOf(settings, pipeline)];
    if (settings.packedInput) records = [...pack(records).keys()];
    if (settings.type === 'stream') return appendAll(settings, queue, records);
    if (settings.mode !== 'replay') {
      await client.publish(
        queue,
        records.map(({ body, properties }) => [body, properties]),
      );
      continue;
    }
    const details = {
      id: 'id',
      kind: 'output',
      reason: 'undeliverable',
      error: '',
      attempts: 1,
      deaths: 1,
      failedAt: '',
      queue,
      exchange: '',
    };
    const letters = records.map((record) =>
      writeLetter({ ...details, ...record, routingKey: sink }, ''),
    );
    await client.publish(
      `${queue}.dead-letter`,
      letters.map(({ body, properties }) => [body, properties]),
    );
  }
}

/** The numbers that the sink must hold, and how often each. */
export function expectationOf({ count, filter, window, deferEvery, fanOut = 1 }) {
  if (deferEvery) return { distinct: count - count / deferEvery, copies: 1 };
  // The last window stays open, since nothing comes after it.
  if (window) return { distinct: count / 100 - 1, copies: 1 };
  return { distinct: filter ? count / 100 : count, copies: fanOut };
}

/** Takes everything from the sink, and throws unless it is what the job should give. */
export async function verify(client, queue, settings) {
  const { distinct, copies } = expectationOf(settings);
  const seen = new Map();
  let wrong = 0;
  const visit = (message) => {
    for (const { body } of unpack(message)) {
      const { n, ok, count } = JSON.parse(body);
      if (
        (ok !== 1 && settings.mode !== 'replay') ||
        (settings.window && count !== 100) ||
        (settings.keys && !(count >= 1))
      )
        wrong++;
      if (!settings.window || n < distinct) seen.set(n, (seen.get(n) ?? 0) + 1);
    }
  };
  if (settings.type === 'stream') await readAll(settings, queue, visit);
  else await client.each(queue, ({ content, properties }) => visit({ body: content, properties }));
  wrong += [...seen.values()].filter((times) => times !== copies).length;
  if (wrong > 0 || seen.size !== distinct)
    throw new Error(
      `The sink has ${seen.size} of ${distinct} results, and ${wrong} wrong or repeated`,
    );
}

/** Fills an embedded store with ten million random IDs, or with five million keys of state. */
export async function prefill(directory, queue, kind) {
  const lease = await new EmbeddedStore({ directory }).acquire(
    kind === 'table' ? names.state('table') : queue,
    0,
  );
  const state = serialize([[1]]);
  for (let done = 0; done < (kind === 'ids' ? 10_000_000 : 5_000_000); done += 10_000) {
    const page = Array.from({ length: 10_000 }, (_, index) => done + index);
    const ids =
      kind === 'ids'
        ? page.map(() => ({ key: `=${randomUUID()}`, value: randomUUID().slice(0, 11) }))
        : [];
    const writes = new Map(kind !== 'ids' ? page.map((n) => [KEYS.state(`key-${n}`), state]) : []);
    await lease.commit({ token: randomUUID(), clock: 0, ids, writes });
  }
  await lease.release(true);
}
