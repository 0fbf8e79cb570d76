import { jest } from '@jest/globals';
import { connect } from 'amqplib';
import {
  destroySocket,
  publishAll,
  readPropertiesExactly,
  tuning,
} from '../../libs/rmq-stream/src/rabbitmq/internals.js';
import { range, useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();

async function open() {
  const url = Object.assign(new URL(t.url), { search: 'heartbeat=9&frameMax=8192' });
  const model = (await connect(url.href)).on('error', () => {});
  t.defer(() => model.close().catch(() => {}));
  await t.client.declare(t.out);
  return { model, channel: await model.createConfirmChannel() };
}

test('publishAll sends what publish() would, in few writes, and confirms each', async () => {
  const { model, channel } = await open();
  const write = jest.spyOn(model.connection.stream, 'write');
  const properties = {
    deliveryMode: 2,
    messageId: 'é',
    priority: 3,
    timestamp: 5,
    headers: { list: [1, 'a'], table: { bytes: Buffer.from('b') } },
  };
  const outputs = range(300).map((n) => ({
    routingKey: t.out,
    body: Buffer.alloc(n === 7 ? 100_000 : n, n),
    properties,
  }));
  outputs[3] = { ...outputs[3], properties: { messageId: 5 } };
  const [confirmed, unencodable] = [[], []];
  publishAll(
    channel,
    '',
    outputs,
    (_, index) => (index === 5 ? undefined : (error) => confirmed.push(error ?? index)),
    (index) => unencodable.push(index),
  );
  await channel.waitForConfirms();
  const sent = range(300).filter((n) => n !== 3 && n !== 5);
  expect([confirmed.sort((a, b) => a - b), unencodable]).toEqual([sent, [3]]);
  expect(write.mock.calls.length).toBeLessThan(10);

  channel.sendToQueue(t.out, Buffer.from('usual'), properties);
  const messages = await t.client.take(t.out, 299);
  const usual = messages.pop();
  expect(messages.map(({ content }, index) => content.equals(outputs[sent[index]].body))).toEqual(
    sent.map(() => true),
  );
  expect(messages[0].properties).toEqual(usual.properties);
});

test('publishAll is mandatory', async () => {
  const { channel } = await open();
  const returned = new Promise((resolve) => channel.on('return', resolve));
  publishAll(
    channel,
    '',
    [{ routingKey: t.name('missing'), body: Buffer.from('x'), properties: {} }],
    () => () => {},
    () => {},
  );
  expect(String((await returned).content)).toBe('x');
});

test('readPropertiesExactly finds the headers of frames that arrive in pieces', async () => {
  const { model, channel } = await open();
  readPropertiesExactly(model);
  const { stream } = model.connection;
  const read = stream.read.bind(stream);
  let reads = 0;
  stream.read = () => read(Math.min(1 + ((reads++ * 37) % 150), stream.readableLength || 1));
  const sent = range(200).map((n) => ({
    contentType: ['', 'text/é', undefined][n % 3],
    contentEncoding: ['identity', undefined][n % 2],
    headers: { id: 2n ** 62n + BigInt(n), double: 1e300, text: '\ufffd' },
  }));
  const outputs = sent.map((properties) => ({
    routingKey: t.out,
    body: Buffer.from('x'),
    properties,
  }));
  publishAll(
    channel,
    '',
    outputs,
    () => () => {},
    () => {},
  );
  const received = [];
  await channel.consume(t.out, ({ properties }) => received.push(properties), { noAck: true });
  await until(() => received.length === sent.length);
  expect(received).toEqual(sent);
});

test('tuning reads what was agreed, and destroySocket closes the connection', async () => {
  const { model } = await open();
  expect(tuning(model)).toEqual({ heartbeat: 9, frameMax: 8192 });
  let closed = false;
  model.on('close', () => (closed = true));
  destroySocket(model);
  await until(() => closed);
});
