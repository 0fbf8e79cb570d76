// Properties that the broker acts on, or that describe a body, on outputs and dead letters.
import { NonRetryableError } from 'nestjs-rmq-stream';
import { writeLetter } from '../../libs/rmq-stream/src/dead-letters/letter.js';
import { handler } from '../support/app.js';
import { startHarness } from '../support/harness.js';

const DELAYED = { headers: { 'x-opt-delivery-time': 1_900_000_000_000 } };
const echo = handler((value) => value);

async function runOneMessage(stage, sink, properties = {}) {
  const harness = await startHarness(stage, { sink });
  try {
    harness.send('in', { n: 1 }, properties);
    await harness.settled();
    return { outputs: harness.messages('out'), deadLetters: await harness.deadLetters('in') };
  } finally {
    await harness.close();
  }
}

test.each([
  ['an exactly-once sink', {}],
  ['a pack', { guarantee: 'at-least-once', pack: true }],
])('an output with x-opt-delivery-time for %s fails its message', async (_, sink) => {
  const { outputs, deadLetters } = await runOneMessage(echo, { ...sink, properties: DELAYED });
  expect(outputs).toEqual([]);
  expect(deadLetters).toMatchObject([{ error: expect.stringContaining('x-opt-delivery-time') }]);
});

test('an at-least-once sink passes x-opt-delivery-time to the broker', async () => {
  const sink = { guarantee: 'at-least-once', properties: DELAYED };
  expect((await runOneMessage(echo, sink)).outputs).toMatchObject([{ properties: DELAYED }]);
});

test("a dead letter keeps its input's x-opt-delivery-time where the broker does not act on it", async () => {
  const failing = handler(() => Promise.reject(new NonRetryableError('no')));
  const [deadLetter] = (await runOneMessage(failing, {}, DELAYED)).deadLetters;
  expect(deadLetter.properties).toMatchObject(DELAYED);
  const { headers } = writeLetter(deadLetter, 'queue').properties;
  expect(Object.keys(headers)).not.toContain('x-opt-delivery-time');
});

test.each([
  [{ contentEncoding: 'none' }, 1],
  [{ contentType: 'application/json; charset=UTF8' }, 1],
  [{ contentEncoding: 'gzip' }, 0],
  [{ contentType: 'application/json; charset=latin1' }, 0],
])('a JSON sink with the properties %j publishes %d outputs', async (properties, outputCount) => {
  const { outputs, deadLetters } = await runOneMessage(echo, { properties });
  expect([outputs.length, deadLetters.length]).toEqual([outputCount, 1 - outputCount]);
});

test.each([
  ['a number', 5],
  ['too long', 'x'.repeat(4097)],
])('an output whose x-stream-filter-value is %s fails its message', async (_, value) => {
  const properties = { headers: { 'x-stream-filter-value': value } };
  const { deadLetters } = await runOneMessage(echo, { properties });
  expect(deadLetters).toMatchObject([{ error: expect.stringContaining('x-stream-filter-value') }]);
});
