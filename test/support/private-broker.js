import { startRabbitMq } from './rabbitmq.js';

/** A broker for one test file, which it may configure, alarm and kill. */
export function usePrivateBroker(options) {
  const broker = {};
  beforeAll(
    async () =>
      Object.assign(
        broker,
        await startRabbitMq(typeof options === 'function' ? await options() : options),
      ),
    180_000,
  );
  afterAll(() => broker.stop?.());
  return broker;
}
