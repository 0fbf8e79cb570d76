// What the library relies on behind the public APIs of Nest and amqplib must not change unnoticed.
import { jest } from '@jest/globals';
import { ExternalContextCreator } from '@nestjs/core';
import { Module } from '@nestjs/core/injector/module.js';
import { connect } from 'amqplib';
import { handler, useBroker } from '../support/app.js';

const t = useBroker();
const echo = handler((value) => value);

test.each([
  [
    'guards',
    () => jest.spyOn(ExternalContextCreator.prototype, 'createGuardsFn').mockReturnValue(null),
    /how it runs guards/,
  ],
  [
    'pipes',
    () =>
      jest
        .spyOn(ExternalContextCreator.prototype, 'getParamValue')
        .mockImplementation(async (it) => it),
    /how it runs guards, pipes/,
  ],
  [
    'the creator of calls',
    () => jest.spyOn(ExternalContextCreator, 'fromContainer').mockReturnValue({}),
    /how it builds the calls/,
  ],
  [
    'the order of hooks',
    () =>
      jest.spyOn(Module.prototype, 'distance', 'set').mockImplementation(function (value) {
        if (value >= 0) this._distance = value;
      }),
    /the order of its lifecycle hooks/,
  ],
])('a Nest that has changed %s fails the start', async (_, change, message) => {
  const spy = change();
  t.defer(() => spy.mockRestore());
  await expect(t.start(echo)).rejects.toThrow(message);
});

test('a connection of another shape fails the start at once', async () => {
  const hook = async () => {
    const model = await connect(t.url);
    model.connection.frameMax = undefined;
    return model;
  };
  const start = t.start(echo, { connection: { connect: hook }, startup: { timeout: 3_600_000 } });
  await expect(start).rejects.toThrow(/lacks "frameMax".*amqplib 2\.4\.4/);
});
