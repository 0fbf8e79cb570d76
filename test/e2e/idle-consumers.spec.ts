import { jest } from '@jest/globals';
import { connectionSchema } from '../../libs/rmq-stream/src/options/connection-schema.js';
import { RabbitIdleConsumers } from '../../libs/rmq-stream/src/rabbitmq/idle-consumers.js';
import { RabbitBroker } from '../../libs/rmq-stream/src/rabbitmq/rabbit-broker.js';
import { useBroker } from '../support/app.js';
import { until } from '../support/wait.js';

const t = useBroker();
/** Timers that derive from it are longer than any other in this process. */
const HEARTBEAT_SECONDS = 1000;

test.each([
  ['is lost', (proxy) => proxy.cut()],
  ['is closed', (_, idleConsumers) => idleConsumers.close()],
])(
  'an idle consumer that is cancelled after its connection %s leaves no timer that delays the exit',
  async (_, endConnection) => {
    const proxy = await t.proxy();
    const config = connectionSchema.parse({ url: proxy.url, heartbeat: HEARTBEAT_SECONDS });
    const broker = new RabbitBroker(config);
    const idleConsumers = new RabbitIdleConsumers(config, broker);
    const setTimeoutSpy = jest.spyOn(globalThis, 'setTimeout');
    t.defer(() => setTimeoutSpy.mockRestore());
    const countHeartbeatTimers = () =>
      setTimeoutSpy.mock.results
        .map(({ value }: any) => value)
        .filter((timer) => !timer._destroyed && timer._idleTimeout > HEARTBEAT_SECONDS * 1000)
        .length;

    await t.client.declare(t.in, 'quorum');
    const consumer = await idleConsumers.start(t.in);
    await endConnection(proxy, idleConsumers);
    await until(() => consumer.lost.aborted && countHeartbeatTimers() === 0);
    await consumer.cancel();
    await Promise.all([idleConsumers.close(), broker.close()]);
    await new Promise(setImmediate);
    expect(countHeartbeatTimers()).toBe(0);
  },
);
