// Tracking is enabled once for a process. So this file requests no sink token at load, and its tests depend on their order.
import { AsyncLocalStorage } from 'node:async_hooks';
import { jest } from '@jest/globals';
import { Inject, Injectable } from '@nestjs/common';
import { ModuleRef } from '@nestjs/core';
import { getSinkToken, InjectSource, StreamHandler } from 'nestjs-rmq-stream';
import { startHarness, turns } from '../support/harness.js';

let streams;
afterEach(() => streams.close());

test('an app that injects no sink never enables AsyncLocalStorage', async () => {
  const run = jest.spyOn(AsyncLocalStorage.prototype, 'run');
  @Injectable()
  class Stage {
    constructor(@InjectSource('in') readonly source) {}

    @StreamHandler({ source: 'in', sink: 'out' })
    async handle(n) {
      return n;
    }
  }
  streams = await startHarness(Stage);
  streams.send('in', 1);
  await streams.settled();
  expect([streams.outputs('out'), run.mock.calls.length]).toEqual([[1], 0]);
});

test('send() is an output of the first attempt that gets its sink from ModuleRef', async () => {
  @Injectable()
  class Notifier {
    constructor(@Inject(ModuleRef) private readonly moduleRef) {}

    async notify(value) {
      await turns(1);
      await this.moduleRef.get(getSinkToken('side'), { strict: false }).send(value);
    }
  }
  @Injectable()
  class Stage {
    @Inject(Notifier) notifier;

    @StreamHandler({ source: 'in', retry: { attempts: 2, delay: 0 } })
    async handle(_, { attempt }) {
      await this.notifier.notify(attempt);
      if (attempt === 1) {
        throw new Error('first attempt');
      }
    }
  }
  streams = await startHarness([Stage, Notifier]);
  streams.send('in', 1);
  await streams.settled();
  expect(streams.outputs('side')).toEqual([2]);
});
