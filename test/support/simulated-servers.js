import { SimulatedBroker, SimulatedIdleConsumers } from '../simulator/broker/client.js';
import { BrokerServer } from '../simulator/broker/server.js';
import { EventLoop } from '../simulator/engine/event-loop.js';
import { Random } from '../simulator/engine/random.js';
import { VirtualProcess } from '../simulator/engine/virtual-process.js';
import { connectionSchema } from '../simulator/library.js';
import { Database } from '../simulator/store/database.js';
import { SimulatedEmbeddedStore } from '../simulator/store/embedded-store.js';
import { SimulatedPostgresStore } from '../simulator/store/postgres-store.js';

const LATENCY_MS = 0.1;
/** As on a private broker of the tests. */
const DEAD_LETTER_RETRY_MS = 2000;

/** Runs the simulator's models of the broker and the stores in real time, so that a test can use them as it does real servers. */
export function useSimulatedServers() {
  const loop = new EventLoop((error) => {
    throw error;
  });
  const environment = { loop, random: new Random(1, 'conformance'), latencyMs: LATENCY_MS };
  const server = new BrokerServer({
    ...environment,
    defaultQueueType: 'classic',
    deadLetterRetryMs: DEAD_LETTER_RETRY_MS,
  });
  const database = new Database(environment);
  const createProcess = () => new VirtualProcess(loop, 'test');
  let interval;
  beforeAll(() => {
    interval = setInterval(() => loop.advanceTo(performance.now()), 1);
  });
  afterAll(() => clearInterval(interval));

  return {
    server,
    /** `options` are those of the option `connection`. */
    connectBroker(options = {}) {
      const process = createProcess();
      const config = connectionSchema.parse({ host: 'simulated', ...options });
      return {
        process,
        broker: new SimulatedBroker(server, process, config),
        idleConsumers: new SimulatedIdleConsumers(server, process, config),
      };
    },
    connectPostgres(leaseMs = 5000) {
      const process = createProcess();
      return { process, store: new SimulatedPostgresStore(database, process, leaseMs) };
    },
    createEmbeddedStore: () => new SimulatedEmbeddedStore(database, createProcess()),
  };
}
