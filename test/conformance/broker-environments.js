// The same controls over a private RabbitMQ node and over the simulator's model of one.
import { connectionSchema } from '../../libs/rmq-stream/src/options/connection-schema.js';
import { RabbitIdleConsumers } from '../../libs/rmq-stream/src/rabbitmq/idle-consumers.js';
import { RabbitBroker } from '../../libs/rmq-stream/src/rabbitmq/rabbit-broker.js';
import { usePrivateBroker } from '../support/private-broker.js';
import { freePort } from '../support/programs.js';
import { startProxy } from '../support/proxy.js';
import { useSimulatedServers } from '../support/simulated-servers.js';

const managementPort = await freePort();

async function putResource(path, body) {
  const response = await fetch(`http://127.0.0.1:${managementPort}/api/${path}`, {
    method: 'PUT',
    headers: { authorization: `Basic ${btoa('guest:guest')}`, 'content-type': 'application/json' },
    body: JSON.stringify(body),
  });
  if (!response.ok) {
    throw new Error(await response.text());
  }
}

export function useRabbitMqEnvironment() {
  const server = usePrivateBroker({
    streams: true,
    defaultQueueType: 'classic',
    plugins: ['rabbitmq_management'],
    config: `management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = ${managementPort}`,
  });
  return {
    async connect({ heartbeat, vhost } = {}) {
      const proxy = await startProxy(server.url);
      const { streamPort } = server;
      const config = connectionSchema.parse({ url: proxy.url, streamPort, heartbeat, vhost });
      const broker = new RabbitBroker(config);
      const idleConsumers = new RabbitIdleConsumers(config, broker);
      return {
        broker,
        idleConsumers,
        stall: () => proxy.suspend(),
        dropTraffic: () => proxy.stall('up', 'down'),
        resetConnections: () => proxy.cut(),
        resetClientEnd: () => proxy.halfOpen('client'),
        close: () => Promise.all([broker.close(), idleConsumers.close(), proxy.stop()]),
      };
    },
    /** Returns the connection options with which a queue without a stated type is a quorum queue. */
    async useQuorumDefault() {
      await putResource('vhosts/quorum', { default_queue_type: 'quorum' });
      return { vhost: 'quorum' };
    },
    setPolicy: ({ name, ...policy }) =>
      putResource(`policies/%2F/${name}`, { ...policy, 'apply-to': 'queues' }),
    setMemoryAlarm: (isSet) => server.node.ctl('set_vm_memory_high_watermark', isSet ? '0' : '0.6'),
    async restart() {
      await server.node.kill();
      await server.node.start();
    },
    /** The broker starts a segment by itself when one is full. */
    startSegment() {},
  };
}

export function useModelEnvironment() {
  const { server, connectBroker } = useSimulatedServers();
  afterEach(() => {
    server.defaultQueueType = 'classic';
  });
  return {
    async connect({ heartbeat } = {}) {
      const { broker, idleConsumers, process } = connectBroker({ heartbeat, streamPort: 5552 });
      const listConnections = () =>
        [...server.connections].filter((connection) => connection.process === process);
      const cut = (notifiedEnds) =>
        listConnections().forEach((connection) => connection.cut(notifiedEnds));
      return {
        broker,
        idleConsumers,
        stall() {
          const pipes = listConnections().flatMap(({ toServer, toClient }) => [toServer, toClient]);
          pipes.forEach((pipe) => pipe.setPaused(true));
          return () => pipes.forEach((pipe) => pipe.setPaused(false));
        },
        dropTraffic: () => cut([]),
        resetConnections: () => cut(['client', 'server']),
        resetClientEnd: () => cut(['client']),
        close: () => Promise.all([broker.close(), idleConsumers.close()]),
      };
    },
    useQuorumDefault() {
      server.defaultQueueType = 'quorum';
      return {};
    },
    setPolicy: (policy) => server.setPolicy(policy),
    setMemoryAlarm: (isSet) => server.setAlarm(isSet ? 'memory' : undefined),
    restart() {
      server.kill();
      server.start();
    },
    startSegment(streamName) {
      const stream = server.getQueue(streamName);
      stream.startSegment();
    },
  };
}
