import { Inject, Injectable, Scope, UseGuards, UseInterceptors } from '@nestjs/common';
import { jest } from '@jest/globals';
import { getSinkToken, InjectSink, StreamHandler } from 'nestjs-rmq-stream';
import { PostgresStore } from 'nestjs-rmq-stream/postgres';
import { map, tap, timer } from 'rxjs';
import { Journal } from '../../libs/rmq-stream/src/checkpoint/journal.js';
import { HealthReporter } from '../../libs/rmq-stream/src/core/health.js';
import { gate, handler, range } from '../support/app.js';
import { startHarness, turns } from '../support/harness.js';
import { until } from '../support/wait.js';

const SIDE_TOKEN = getSinkToken('side');
const RETRY = { attempts: 3, delay: 0 };

let streams;
afterEach(async () => {
  jest.restoreAllMocks();
  await streams.close();
});

const getSink = () => streams.module.get(SIDE_TOKEN);
const getSentIds = () => streams.messages('side').map(({ properties }) => properties.messageId);
const createPostgresOptions = () => ({
  source: { prefetch: 50 },
  checkpoint: { store: new PostgresStore({ connectionString: 'postgres://127.0.0.1:1/none' }) },
});

/** Stands for a service: it has no `ctx`, and calls `send()` in a later turn of the event loop. */
async function notify(value, properties = undefined) {
  await turns(1);
  await getSink().send(value, properties);
}

function failFirstAttempt({ attempt }) {
  if (attempt === 1) {
    throw new Error('first attempt');
  }
}

async function processValues(values) {
  for (const value of values) {
    streams.send('in', value, { correlationId: `id-${value}` });
  }
  await streams.settled();
}

describe('send() during an attempt', () => {
  test('publishes once for each message when concurrent attempts are retried', async () => {
    const handle = async (n, ctx) => {
      await notify(n);
      if (n % 4 === 0) {
        failFirstAttempt(ctx);
      }
    };
    streams = await startHarness(handler(handle, { retry: RETRY, concurrency: 8 }));
    await processValues(range(100));
    expect(streams.outputs('side').sort((a, b) => a - b)).toEqual(range(100));
  });

  test('gives the same messages as ctx.emit, in call order', async () => {
    const run = async (publish) => {
      const handle = async (n, ctx) => {
        ctx.emit('side', 'before');
        await publish(ctx, n, { type: 'audit' });
        ctx.emit('side', 'after');
      };
      const sinks = { out: {}, side: { guarantee: 'at-least-once' } };
      streams = await startHarness(handler(handle), { sinks });
      await processValues([1]);
      await streams.close();
      return streams.messages('side');
    };
    expect(await run((_, ...args) => notify(...args))).toEqual(
      await run((ctx, ...args) => ctx.emit('side', ...args)),
    );
  });

  test.each([
    [
      'an async generator',
      async function* (n, ctx) {
        yield n;
        await notify(n);
        failFirstAttempt(ctx);
      },
    ],
    [
      'an Observable',
      (n, ctx) =>
        timer(1).pipe(
          tap(() => void getSink().send(n)),
          map(() => failFirstAttempt(ctx)),
        ),
    ],
  ])('is discarded with the failed attempt of %s', async (_, handle) => {
    streams = await startHarness(handler(handle, { retry: RETRY }));
    await processValues([1]);
    expect(streams.outputs('side')).toEqual([1]);
  });

  test('is discarded with the failed attempt of a timer or a window', async () => {
    const fire = async (_, ctx) => {
      await notify(ctx.source);
      failFirstAttempt(ctx);
    };
    const setTimer = (_, ctx) => ctx.timers.set('due', ctx.now() + 500);
    const window = { size: 1000, initial: 0, add: (count) => count + 1 };
    streams = await startHarness(
      [
        handler(setTimer, { key: String, onTimer: 'fire', retry: RETRY }, { fire }),
        handler(fire, { source: 'windowed', window, retry: RETRY }),
      ],
      { sources: { in: { guarantee: 'exactly-once' }, windowed: { guarantee: 'exactly-once' } } },
    );
    streams.send('windowed', 1);
    await processValues([1]);
    await streams.advance(3000);
    expect(streams.outputs('side').sort()).toEqual(['in', 'windowed']);
  });

  test('includes guards, interceptors and request-scoped providers', async () => {
    @Injectable({ scope: Scope.REQUEST })
    class Audit {
      constructor(@InjectSink('side') readonly sink) {}
    }
    @Injectable()
    class Stage {
      constructor(@Inject(Audit) private readonly audit) {}

      @UseGuards({ canActivate: () => notify('guard').then(() => true) })
      @UseInterceptors({ intercept: (_, next) => notify('interceptor').then(() => next.handle()) })
      @StreamHandler({ source: 'in', retry: RETRY })
      async handle(_, ctx) {
        await this.audit.sink.send('provider');
        failFirstAttempt(ctx);
      }
    }
    streams = await startHarness([Stage, Audit]);
    await processValues([1]);
    expect(streams.outputs('side')).toEqual(['guard', 'interceptor', 'provider']);
  });

  test.each([
    ['an exchange with no stated guarantee', {}, { exchange: 'events', onUnroutable: 'drop' }],
    ['a sink with logFailuresOnly', {}, { logFailuresOnly: true }],
    ['a sink with expiration', {}, { properties: { expiration: '60000' } }],
    ['a stricter sink', { guarantee: 'at-least-once' }, { guarantee: 'exactly-once' }],
  ])('is an output to %s, which ctx.emit refuses', async (_, source, side) => {
    const handle = (n, ctx) => notify(n).then(() => failFirstAttempt(ctx));
    streams = await startHarness(handler(handle, { retry: RETRY }), {
      source,
      sinks: { out: {}, side },
    });
    await processValues([1]);
    expect(streams.outputs('side')).toEqual([1]);
  });

  test('is an output with a property that an exactly-once sink cannot carry', async () => {
    const handle = (n, ctx) => notify(n, { expiration: '60000' }).then(() => failFirstAttempt(ctx));
    streams = await startHarness(handler(handle, { retry: RETRY }));
    await processValues([1]);
    expect(streams.messages('side')).toMatchObject([{ properties: { expiration: '60000' } }]);
  });

  test("publishes at once to another app's sink of the same name", async () => {
    const otherApp = await startHarness(handler(() => {}));
    const handle = async (_, ctx) => {
      await otherApp.module.get(SIDE_TOKEN).send(ctx.attempt);
      failFirstAttempt(ctx);
    };
    streams = await startHarness(handler(handle, { retry: RETRY }));
    await processValues([1]);
    await otherApp.close();
    expect([otherApp.outputs('side'), streams.outputs('side')]).toEqual([[1, 2], []]);
  });
});

describe('send() in a batch handler', () => {
  const batch = { size: 6, maxWait: 1000 };
  let batchSizes;
  beforeEach(() => {
    batchSizes = [];
  });

  async function notifyAll(values) {
    batchSizes.push(values.length);
    for (const value of values) {
      await notify(value);
    }
  }

  test('keeps the batch whole, and derives distinct IDs from its messages', async () => {
    const run = async () => {
      streams = await startHarness(handler(notifyAll, { batch }), { source: { prefetch: 50 } });
      await processValues(range(6));
      await streams.close();
      return getSentIds();
    };
    const ids = await run();
    expect([batchSizes, new Set(ids).size]).toEqual([[6], 6]);
    expect(await run()).toEqual(ids);
  });

  const failures = {
    throws: (values) => {
      if (values.includes(2)) {
        throw new Error('bad value');
      }
    },
    'returns an Error': (values) => values.map((n) => (n === 2 ? new Error('bad value') : null)),
  };
  test.each([
    ['throws', false],
    ['returns an Error', false],
    ['returns an Error', true],
  ])(
    'publishes once for the others when it %s for one (transaction: %s)',
    async (how, transaction) => {
      const handle = (values) => notifyAll(values).then(() => failures[how](values));
      streams = await startHarness(
        handler(handle, { batch, transaction, retry: RETRY }),
        createPostgresOptions(),
      );
      await processValues(range(6));
      expect([batchSizes[0], streams.outputs('side')]).toEqual([6, [0, 1, 3, 4, 5]]);
      expect(await streams.deadLetters('in')).toMatchObject([{ attempts: 3 }]);
    },
  );

  test("publishes for the others when the first message's onCommit fails", async () => {
    const handle = async (values, contexts) => {
      await notifyAll(values);
      contexts[values.indexOf(0)]?.onCommit(() => Promise.reject(new Error('constraint')));
    };
    streams = await startHarness(handler(handle, { batch, retry: RETRY }), createPostgresOptions());
    await processValues(range(6));
    expect([batchSizes[0], streams.outputs('side')]).toEqual([6, [1, 2, 3, 4, 5]]);
  });

  test("publishes for the others when the store rejects the first message's ID", async () => {
    const { commit } = Journal.prototype;
    let hasRejected = false;
    jest.spyOn(Journal.prototype, 'commit').mockImplementation(function (change) {
      if (hasRejected || change.ids.length === 0) {
        return commit.call(this, change);
      }
      hasRejected = true;
      return Promise.resolve({ kind: 'ids', keys: [change.ids[0].key] });
    });
    streams = await startHarness(handler(notifyAll, { batch }), { source: { prefetch: 50 } });
    await processValues(range(6));
    expect([batchSizes[0], streams.outputs('side').sort()]).toEqual([6, range(6)]);
  });
});

describe('send() with a transaction', () => {
  test.each([true, false])(
    'in the handler and in onCommit is discarded by a rollback (transaction: %s)',
    async (transaction) => {
      const handle = async (_, ctx) => {
        await notify('handler');
        ctx.onCommit(() => notify('onCommit').then(() => failFirstAttempt(ctx)));
      };
      streams = await startHarness(
        handler(handle, { transaction, retry: RETRY }),
        createPostgresOptions(),
      );
      await processValues([1]);
      expect(streams.outputs('side')).toEqual(['handler', 'onCommit']);
      expect(new Set(getSentIds()).size).toBe(2);
    },
  );
});

describe('send() after its attempt', () => {
  test('publishes at once if the attempt succeeded', async () => {
    const { open, opened } = gate();
    let lateSend;
    streams = await startHarness(handler((n) => void (lateSend = opened.then(() => notify(n)))));
    await processValues([1]);
    open();
    await lateSend;
    expect(streams.outputs('side')).toEqual([1]);
  });

  test.each(['throws', 'times out'])('rejects and warns if the attempt %s', async (how) => {
    const notice = jest.spyOn(HealthReporter.prototype, 'notice');
    const { open, opened } = gate();
    let lateSend;
    const handle = (n, { signal }) => {
      signal.addEventListener('abort', () => void getSink().send('abort listener'));
      lateSend = opened.then(() => notify(n));
      return how === 'throws' ? Promise.reject(new Error('failed')) : lateSend;
    };
    streams = await startHarness(handler(handle, { timeout: 1000, retry: { attempts: 1 } }));
    streams.send('in', 1);
    await until(() => lateSend !== undefined);
    await streams.advance(1001);
    open();
    await expect(lateSend).rejects.toMatchObject({
      code: 'SEND_FAILED',
      message: expect.stringMatching(/Stage\.handle.*sendNow\(\)/),
    });
    expect(notice).toHaveBeenCalledWith(expect.anything(), expect.stringContaining('sendNow()'));
    expect(streams.outputs('side')).toEqual([]);
  });
});

describe('sendNow() during an attempt', () => {
  test('publishes on every attempt', async () => {
    const handle = async (_, ctx) => {
      await getSink().sendNow(ctx.attempt);
      failFirstAttempt(ctx);
    };
    streams = await startHarness(handler(handle, { retry: RETRY }));
    await processValues([1]);
    expect(streams.outputs('side')).toEqual([1, 2]);
  });
});
