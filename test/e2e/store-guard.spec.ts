import { cpSync, readdirSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { ClassicLevel } from 'classic-level';
import { EmbeddedStore } from 'nestjs-rmq-stream';
import { handler, numbered, range, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
const echo = handler((value) => value);
const inFolder = (name, checkpoint = {}) => ({
  source: { guarantee: 'exactly-once' },
  checkpoint: { store: new EmbeddedStore({ directory: join(t.directory, name) }), ...checkpoint },
});

async function run(options, messages = []) {
  const app = await t.start(echo, options);
  await t.feed(messages);
  await app.drain();
  await app.close();
}

test('a second instance is a healthy standby, and takes over', async () => {
  const first = await t.start(echo, inFolder('a'));
  const second = await t.start(echo, inFolder('a'));
  await t.feed(numbered(5));
  await first.drain();
  expect(second.health()).toEqual({ status: 'up', sources: { in: 'standby' } });
  await first.close();
  await t.feed(numbered(10));
  await until(async () => (await second.status()).duplicates === 5);
  expect(await t.numbers(10)).toEqual(range(10));
});

test('a standby with a store of its own does not take over silently', async () => {
  const first = await t.start(echo, inFolder('a'));
  const second = await t.start(echo, inFolder('b'));
  await first.drain();
  expect(second.health().sources.in).toBe('standby');
  await first.close();
  await t.feed(numbered(1));
  await second.down(/is empty, but this queue has been read with a store before/);
  expect(await t.client.depth(t.in)).toBe(1);
});

test('an empty store is refused with the ways out, however often it is tried', async () => {
  await run(inFolder('a'), numbered(1));
  for (let tries = 0; tries < 22; tries++) {
    await expect(t.start(echo, inFolder('b'))).rejects.toThrow(
      /is empty.*volume.*PostgresStore.*acceptFreshStore.*store reset/,
    );
  }
  await run(inFolder('a'));
});

test('acceptFreshStore starts on an empty store, which makes the old one foreign', async () => {
  await run(inFolder('a'), numbered(1));
  await run(inFolder('b', { acceptFreshStore: true }), numbered(1));
  expect(await t.numbers(2)).toEqual([0, 0]);
  await expect(t.start(echo, inFolder('a'))).rejects.toThrow(
    /is not the one that this queue was last read with/,
  );
});

test('a store from a backup is refused', async () => {
  await run(inFolder('a'), numbered(1));
  cpSync(join(t.directory, 'a'), join(t.directory, 'backup'), { recursive: true });
  await run(inFolder('a'), numbered(2));
  await expect(t.start(echo, inFolder('backup'))).rejects.toThrow(/has been rolled back/);
});

test('a store of a newer format is refused', async () => {
  await run(inFolder('a'));
  const db = new ClassicLevel(join(t.directory, 'a', t.in));
  await db.put('!format', '3');
  await db.close();
  await expect(t.start(echo, inFolder('a'))).rejects.toThrow(/format version 3.*Upgrade/);
});

test('a corrupt store holds the input, says why, and is used once it is restored', async () => {
  await run(inFolder('a'), numbered(1));
  const folder = join(t.directory, 'a', t.in);
  cpSync(folder, join(t.directory, 'copy'), { recursive: true });
  const manifest = readdirSync(folder).find((name) => name.startsWith('MANIFEST'));
  writeFileSync(join(folder, manifest), 'garbage'.repeat(50));
  await t.feed(numbered(2));
  const app = await t.start(echo, { ...inFolder('a'), startup: { background: true } });
  await app.down(/is corrupt.*Restore the folder/);
  expect(await t.client.depth(t.in)).toBe(2);
  rmSync(join(folder, manifest));
  cpSync(join(t.directory, 'copy'), folder, { recursive: true });
  expect(await t.numbers(2)).toEqual([0, 1]);
});

test('outputs that were committed for a sink reach it after the sink has left the options', async () => {
  const exchange = t.name('events');
  const sink = { exchange, declare: { type: 'fanout' }, guarantee: 'at-least-once' };
  await t.feed(numbered(1));
  const first = await t.start(echo, { ...inFolder('a'), sink, shutdown: { timeout: 0 } });
  await first.down(/no binding/);
  await first.close();
  const old = t.name('old');
  await t.client.declare(old);
  await t.client.use((channel) => channel.bindQueue(old, exchange, ''));
  await run(inFolder('a'));
  expect([await t.numbers(1, old), await t.client.depth(t.out)]).toEqual([[0], 0]);
});

test('a staging queue that disappears with decided outputs in it loses none', async () => {
  const proxy = await t.proxy();
  const first = await t.start(echo, {
    ...inFolder('a'),
    connection: proxy.url,
    shutdown: { timeout: 0 },
  });
  await t.feed(numbered(1));
  await first.drain();
  // From the first release on (a basic.nack frame), nothing reaches the broker.
  const NACK = Buffer.from([0, 60, 0, 120]);
  proxy.onSend = (chunk, link) => chunk.includes(NACK) && (link.up = false);
  await t.feed(numbered(1, 1));
  await until(async () => (await first.status()).published === 2);
  await first.close();
  expect(await t.numbers(1)).toEqual([0]);

  await t.client.remove(`${t.in}.rmq-stream.staging.0.q.${t.out}`);
  await run(inFolder('a'));
  expect(await t.numbers(1)).toEqual([1]);
  expect(t.logged(/has disappeared/)).toHaveLength(1);
});
