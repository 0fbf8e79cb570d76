import type { Broker } from '../core/broker.js';
import { RmqStreamError } from '../core/errors.js';
import { names } from '../core/names.js';
import { listNames, quote } from '../core/text.js';
import { CrashLog } from '../input/crash-log.js';
import type { Config } from '../options/config.js';
import type { ConnectionConfig } from '../options/connection-schema.js';

/** A task has a few channels on each connection, and a connection has 2,047 by default. */
const TASKS_PER_CONNECTION = 128;
const CHANNELS_PER_TASK = 8;

/** The app's brokers by connection name. Many tasks are spread over several connections. */
export class Connections {
  private readonly brokers = new Map<string, Broker>();
  private readonly crashLogs = new Map<string, CrashLog>();
  private tasks = 0;

  constructor(
    private readonly config: Config,
    private readonly connect: (connection: ConnectionConfig, name: string) => Broker,
  ) {
    for (const name of config.idle ? [] : config.connections.keys()) this.get(name);
  }

  /** `task` is a number from `newTask`. A task's lock and channels share their connection, and its fate. */
  get(name: string, task = 0): Broker {
    const connection = lookUp('connection', this.config.connections, name);
    const fitting = Math.floor((connection.channelMax ?? Infinity) / CHANNELS_PER_TASK);
    const key = `${Math.floor(task / Math.min(fitting, TASKS_PER_CONNECTION))} ${name}`;
    if (!this.brokers.has(key)) this.brokers.set(key, this.connect(connection, name));
    return this.brokers.get(key)!;
  }

  newTask(): number {
    return this.tasks++;
  }

  /** Each connection has its own, so that one that is down holds up no other. It goes by its first source. */
  crashLog(name: string): CrashLog {
    if (!this.crashLogs.has(name)) {
      const sources = [...this.config.sources.values()].filter((it) => it.connection === name);
      const [first] = sources.map(({ queue, stream }) => names.scope(queue, stream?.reader)).sort();
      this.crashLogs.set(name, new CrashLog(this.get(name), names.crashes(first!)));
    }
    return this.crashLogs.get(name)!;
  }

  /** `tidy` is false if the app is to end as in a crash. */
  async closeCrashLogs(tidy: boolean): Promise<void> {
    await Promise.all([...this.crashLogs.values()].map((log) => log.close(tidy)));
  }

  async close(): Promise<void> {
    await Promise.all([...this.brokers.values()].map((broker) => broker.close()));
  }
}

export function lookUp<T>(kind: string, known: ReadonlyMap<string, T>, name: string): T {
  const found = known.get(name);
  if (found) return found;
  const text = `There is no ${kind} ${quote(name)}. Known: ${listNames(known.keys())}.`;
  throw new RmqStreamError('INVALID_OPTIONS', text);
}
