import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { EmbeddedStore } from 'nestjs-rmq-stream';
import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { storeConformance } from 'nestjs-rmq-stream/testing';
import { RecordingDatabase } from '../../libs/rmq-stream/src/testing/harness-database.js';
import { MemoryStore } from '../../libs/rmq-stream/src/testing/memory-store.js';
import { useSimulatedServers } from '../support/simulated-servers.js';

const simulated = useSimulatedServers();
const directory = mkdtempSync(join(tmpdir(), 'rmq-stream-stores-'));
afterAll(() => rmSync(directory, { recursive: true }));

describe.each([
  ['EmbeddedStore', () => new EmbeddedStore({ directory })],
  ['PostgresStore', () => new PostgresStore({ connectionString: process.env.TEST_POSTGRES_URL })],
  ['MemoryStore', () => new MemoryStore(new Map(), new RecordingDatabase([], undefined))],
  ['SimulatedEmbeddedStore', () => simulated.createEmbeddedStore()],
  ['SimulatedPostgresStore', () => simulated.connectPostgres().store],
])('%s', (_, create) => {
  for (const { name, run } of storeConformance(create)) test(name, run);
});

test('the suite fails a store that forgets', async () => {
  const forgetful = () =>
    Object.assign(new MemoryStore(new Map()), {
      acquire: (...args) => new MemoryStore(new Map()).acquire(...args),
    });
  await expect(storeConformance(forgetful)[0].run()).rejects.toThrow();
});
