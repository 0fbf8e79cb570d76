import { execFile } from 'node:child_process';
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { delimiter, join } from 'node:path';
import { promisify } from 'node:util';
import { connect } from 'amqplib';
import { Child } from './process.js';
import { freePort, rabbitmqFolder } from './programs.js';
import { until } from './wait.js';

const LOOPBACK = '-kernel inet_dist_use_interface {127,0,0,1} -start_epmd false';

/** Timeouts of minutes, cut to what a test can wait for. */
const IMPATIENT = `{rabbit, [
  {dead_letter_worker_publisher_confirm_timeout, 2000},
  {channel_tick_interval, 500}
]}`;

class Node {
  constructor({ bin, folder, name, port, streamPort, env }) {
    Object.assign(this, { bin, folder, name, port, streamPort, env });
    this.url = `amqp://127.0.0.1:${port}`;
  }

  async start() {
    this.child = new Child(join(this.bin, 'rabbitmq-server'), [], {
      env: this.env,
      cwd: this.folder,
    });
    const answers = async () =>
      !this.child.alive || (await (await connect(this.url)).close(), true);
    await until(answers, () => `${this.name} to start:\n${this.child.output}`, 120_000);
    if (!this.child.alive) throw new Error(`${this.name} did not start:\n${this.child.output}`);
  }

  kill() {
    return this.child.kill();
  }

  async ctl(...args) {
    const { stdout } = await promisify(execFile)(join(this.bin, 'rabbitmqctl'), ['-q', ...args], {
      env: this.env,
    });
    return stdout;
  }
}

/**
 * Starts private RabbitMQ nodes on free loopback ports, clustered if there are several.
 * `config` is added to rabbitmq.conf, `streams` opens a port for the stream protocol, and `impatient` shortens the broker's own retries.
 * `defaultQueueType` is the type of a queue that is declared without `x-queue-type`.
 */
export async function startRabbitMq({
  size = 1,
  config = '',
  advanced = '',
  plugins = [],
  streams = false,
  impatient = true,
  removesDeprecatedFeatures = true,
  defaultQueueType = process.env.RABBITMQ_DEFAULT_QUEUE_TYPE,
} = {}) {
  const bin = rabbitmqFolder();
  const home = mkdtempSync(join(tmpdir(), 'rmq-stream-broker-'));
  writeFileSync(join(home, '.erlang.cookie'), crypto.randomUUID(), { mode: 0o400 });
  const shared = {
    PATH: `${bin}${delimiter}${process.env.PATH}`,
    LANG: 'C.UTF-8',
    HOME: home,
    ERL_EPMD_PORT: String(await freePort()),
    ERL_EPMD_ADDRESS: '127.0.0.1',
    RABBITMQ_CONF_ENV_FILE: join(home, 'none'),
    RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS: LOOPBACK,
    // By default every broker binds its first scheduler, which does most of its work, to the same core.
    RABBITMQ_SCHEDULER_BIND_TYPE: 'u',
    RABBITMQ_CTL_ERL_ARGS: LOOPBACK,
  };
  const epmd = new Child('epmd', [], { env: shared });

  const nodes = [];
  // The tests must not rely on what RabbitMQ 4.3 has removed.
  const isModern = !/^3\./.test(process.env.RABBITMQ_VERSION ?? '') && !bin.startsWith('/usr/lib');
  const removed = ['transient_nonexcl_queues', 'global_qos'].flatMap((it) =>
    isModern && removesDeprecatedFeatures ? `deprecated_features.permit.${it} = false` : [],
  );
  for (let index = 0; index < size; index++) {
    const name = `node${index}@localhost`;
    const folder = join(home, `node${index}`);
    const port = await freePort();
    const streamPort = streams ? await freePort() : undefined;
    const ofStreams = streams
      ? [
          `stream.listeners.tcp.1 = 127.0.0.1:${streamPort}`,
          'stream.advertised_host = 127.0.0.1',
          `stream.advertised_port = ${streamPort}`,
        ]
      : [];
    const peers = Array.from(
      { length: size > 1 ? size : 0 },
      (_, n) => `cluster_formation.classic_config.nodes.${n + 1} = node${n}@localhost`,
    );
    const files = {
      'rabbitmq.conf': [
        `listeners.tcp.1 = 127.0.0.1:${port}`,
        ...(defaultQueueType ? [`default_queue_type = ${defaultQueueType}`] : []),
        ...removed,
        ...peers,
        ...ofStreams,
        config,
        '',
      ].join('\n'),
      'advanced.config': `[${[impatient && IMPATIENT, advanced].filter(Boolean)}].`,
      plugins: `[${streams ? [...plugins, 'rabbitmq_stream'] : plugins}].`,
    };
    mkdirSync(folder);
    for (const [file, text] of Object.entries(files)) writeFileSync(join(folder, file), text);
    const env = {
      ...shared,
      RABBITMQ_NODENAME: name,
      RABBITMQ_DIST_PORT: String(await freePort()),
      RABBITMQ_CONFIG_FILE: join(folder, 'rabbitmq.conf'),
      RABBITMQ_ADVANCED_CONFIG_FILE: join(folder, 'advanced.config'),
      RABBITMQ_ENABLED_PLUGINS_FILE: join(folder, 'plugins'),
      RABBITMQ_MNESIA_BASE: join(folder, 'data'),
      RABBITMQ_LOG_BASE: join(folder, 'log'),
      RABBITMQ_PID_FILE: join(folder, 'pid'),
    };
    nodes.push(new Node({ bin, folder, name, port, streamPort, env }));
  }

  async function stop() {
    await Promise.all([epmd, ...nodes.map((node) => node.child)].map((child) => child?.kill()));
    rmSync(home, { recursive: true, force: true, maxRetries: 5 });
  }
  try {
    await Promise.all(nodes.map((node) => node.start()));
  } catch (error) {
    await stop();
    throw error;
  }
  return { url: nodes[0].url, streamPort: nodes[0].streamPort, node: nodes[0], nodes, stop };
}

/** The broker that RABBITMQ_URL names, or else a private one. */
export async function provideRabbitMq(options) {
  const url = process.env.RABBITMQ_URL;
  return url ? { url, stop: async () => {} } : startRabbitMq(options);
}
