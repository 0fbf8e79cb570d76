// Relays rows of an outbox table: a backlog that is there at the start, or one row at a time.
import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { connect } from 'amqplib';
import pg from 'pg';
import peer from 'pg-transactional-outbox';
import { getSinkToken, RmqStreamModule } from '../../../dist/esm/index.js';
import { fromPg, PostgresStore } from '../../../dist/esm/postgres.js';
import { startApp } from './nest-app.js';

async function ours({ url, hops: [[, queue]], direct }, pool) {
  const store = new PostgresStore({ pool });
  const sinks = { out: { queue, guarantee: direct ? 'at-least-once' : undefined } };
  const app = await startApp({
    imports: [RmqStreamModule.forRoot({ connection: url, sinks, checkpoint: { store } })],
  });
  const sink = app.get(getSinkToken('out'));
  return (tx, value) => sink.sendOnCommit(tx, value);
}

/** Its polling listener, tuned: large batches, a short interval, no order, and no counting of attempts. */
async function theirs({ url, hops: [[, queue]], postgres }, pool) {
  const table = {
    outboxOrInbox: 'outbox',
    schema: 'public',
    table: 'outbox',
    nextMessagesName: 'next_messages',
  };
  const { dropAndCreateTable, createPollingFunction, setupPollingIndexes } = peer.DatabaseSetup;
  for (const step of [dropAndCreateTable, createPollingFunction, setupPollingIndexes])
    await pool.query(step(table));
  const settings = {
    dbSchema: 'public',
    dbTable: 'outbox',
    nextMessagesFunctionName: 'next_messages',
    nextMessagesBatchSize: 200,
    nextMessagesPollingIntervalInMs: 10,
    enableMaxAttemptsProtection: false,
    enablePoisonousMessageProtection: false,
  };
  const config = {
    outboxOrInbox: 'outbox',
    dbListenerConfig: { connectionString: postgres, max: 30 },
    settings,
  };
  const channel = await (await connect(url, { noDelay: true })).createConfirmChannel();
  const handle = ({ payload }) =>
    new Promise((resolve, reject) =>
      channel.sendToQueue(
        queue,
        Buffer.from(JSON.stringify(payload)),
        { persistent: true },
        (error) => (error ? reject(error) : resolve()),
      ),
    );
  peer.initializePollingMessageListener(config, { handle }, peer.getDisabledLogger());
  const add = peer.initializeMessageStorage(config, peer.getDisabledLogger());
  return (tx, payload) =>
    add(
      {
        id: randomUUID(),
        aggregateId: `${payload.n}`,
        aggregateType: 'order',
        messageType: 'placed',
        concurrency: 'parallel',
        payload,
      },
      tx,
    );
}

export async function start(settings, job) {
  const { count, bytes, postgres, mode } = settings;
  const pool = new pg.Pool({ connectionString: postgres });
  const send = await (settings.peer ? theirs : ours)(settings, pool);
  const { transaction } = fromPg(pool);
  const pad = 'x'.repeat(bytes - 30);
  if (mode === 'send') {
    await transaction(async (tx) => {
      for (let n = 0; n < count; n++) await send(tx, { n, ok: 1, pad });
    });
    return job.begin();
  }
  void (async () => {
    for (let n = 0; n < count; n++) {
      await sleep(150 + 100 * Math.random());
      await transaction((tx) =>
        send(tx, { n, ok: 1, pad, sentAt: performance.timeOrigin + performance.now() }),
      );
    }
  })();
}
