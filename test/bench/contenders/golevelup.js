import {
  AmqpConnection,
  RabbitMQModule,
  RabbitPayload,
  RabbitSubscribe,
} from '@golevelup/nestjs-rabbitmq';
import pg from 'pg';
import { classWith, ENHANCERS, sendAll, startApp } from './nest-app.js';

const INBOX = { name: 'inbox', text: 'INSERT INTO inbox VALUES ($1) ON CONFLICT DO NOTHING' };
const COUNTER = {
  name: 'counter',
  text: `WITH fresh AS (INSERT INTO inbox VALUES ($1) ON CONFLICT DO NOTHING RETURNING 1)
    INSERT INTO counters SELECT $2, 1 FROM fresh ON CONFLICT (key) DO UPDATE SET count = counters.count + 1 RETURNING count`,
};

export async function start(settings, job) {
  const { url, hops, tuned, inbox, keys, fanOut = 1, mode, postgres } = settings;
  const pool = inbox && new pg.Pool({ connectionString: postgres });
  await pool?.query(
    'DROP TABLE IF EXISTS inbox, counters; CREATE TABLE inbox (id text PRIMARY KEY); CREATE TABLE counters (key text PRIMARY KEY, count int)',
  );

  const orm = settings.orm && (await import('./orm.js'));
  const dataSource = await orm?.openDataSource(postgres);
  const billOnce = (value, id) =>
    dataSource.transaction(async (manager) => {
      const fresh = await manager.query(`${INBOX.text} RETURNING 1`, [id]);
      return fresh.length > 0 && orm.bill(manager, value);
    });
  const ready = {};
  const publish = (queue, value) =>
    ready.connection.publish('', queue, value, { persistent: true });
  const stage = (to) =>
    async function handle(value, message) {
      const changed = settings.handlerMs ? await job.handle(value) : job.change(value);
      if (orm && !(await billOnce(changed, message.properties.correlationId))) return;
      if (inbox) {
        const id = message.properties.correlationId;
        const { rowCount, rows } = await (keys
          ? pool.query(COUNTER, [id, `key-${(value.n * 7919) % keys}`])
          : pool.query(INBOX, [id]));
        if (rowCount === 0) return;
        if (keys) changed.count = rows[0].count;
      }
      if (fanOut > 1) await Promise.all(Array.from({ length: fanOut }, () => publish(to, changed)));
      else if (job.passes(value)) await publish(to, changed);
    };
  const enhancers = settings.enhancers
    ? [...ENHANCERS, (target, name) => RabbitPayload()(target, name, 0)]
    : [];
  const providers = (mode === 'send' ? [] : hops).map(([queue, to]) =>
    classWith(stage(to), RabbitSubscribe({ queue, createQueueIfNotExists: false }), ...enhancers),
  );
  const tuning = tuned
    ? { prefetchCount: 1000, connectionManagerOptions: { connectionOptions: { noDelay: true } } }
    : {};
  const grab = {
    provide: 'connection',
    inject: [AmqpConnection],
    useFactory: (connection) => (ready.connection = connection),
  };
  await startApp({
    imports: [RabbitMQModule.forRoot({ uri: url, ...tuning })],
    providers: [grab, ...providers],
  });
  if (mode === 'send') void sendAll(settings, job, (value) => publish(hops[0][1], value));
}
