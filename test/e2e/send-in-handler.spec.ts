import { getSinkToken } from 'nestjs-rmq-stream';
import { handler, numbered, range, useBroker } from '../support/app.js';

const t = useBroker();

test('send() in a retried handler delivers each message once to an exchange with no stated guarantee', async () => {
  const exchange = t.name('events');
  await t.client.declare(t.out);
  await t.client.use(async (channel) => {
    await channel.assertExchange(exchange, 'fanout');
    await channel.bindQueue(t.out, exchange, '');
  });
  const handle = async (value, { attempt }) => {
    await sink.send(value);
    if (value.n % 4 === 0 && attempt === 1) {
      throw new Error('first attempt');
    }
  };
  const app = await t.start(handler(handle, { sink: undefined, retry: { delay: 0 } }), {
    source: { guarantee: 'exactly-once' },
    sink: { exchange },
  });
  const sink = app.nest.get(getSinkToken('out'));
  await t.feed(numbered(100));
  expect(await t.numbers(100)).toEqual(range(100));
});

test('send() in onReturn publishes although a failed attempt opened the channel', async () => {
  const onReturn = () => app.sink().send({ n: 1 });
  const handle = async (value) => {
    await unboundSink.sendNow(value);
    throw new Error('failed');
  };
  const unbound = {
    exchange: t.name('events'),
    declare: { type: 'fanout' },
    onUnroutable: 'drop',
    onReturn,
  };
  const app = await t.start(handler(handle, { retry: { attempts: 1 } }), { sinks: { unbound } });
  const unboundSink = app.sink('unbound');
  await t.feed(numbered(1));
  expect(await t.numbers(1)).toEqual([1]);
});
