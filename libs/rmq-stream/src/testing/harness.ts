import { randomUUID } from 'node:crypto';
import type { TestingModule, TestingModuleBuilder } from '@nestjs/testing';
import { contentTypeOf, decoderOf, encoderOf } from '../codecs/codecs.js';
import { unpack } from '../codecs/packs.js';
import type { SqlTransaction } from '../core/context.js';
import { RmqStreamError } from '../core/errors.js';
import type { IncomingMessage, MessageProperties } from '../core/message.js';
import { queuesOf } from '../core/names.js';
import { checkProperties } from '../core/properties.js';
import { ignore, sleep } from '../core/waiting.js';
import type { DeadLetter } from '../dead-letters/letter.js';
import { ADAPTERS } from '../nest/tokens.js';
import { partitionOf } from '../output/route.js';
import { type Adapters, Runtime } from '../runtime/runtime.js';
import type { Database } from '../stores/postgres/database.js';
import {
  type HarnessDatabase,
  realDatabase,
  type RecordedQuery,
  RecordingDatabase,
} from './harness-database.js';
import { ManualClock } from './manual-clock.js';
import { MemoryBroker } from './memory-broker.js';
import { MemoryServer } from './memory-server.js';
import { type MemoryDisk, MemoryStore } from './memory-store.js';
import { provideSurroundings } from './surroundings.js';

export interface HarnessOptions {
  /** Where the clock starts. Default: the present. */
  readonly now?: Date | number;
  /** What `ctx.tx` is, and what `ctx.onCommit` writes get. Default: a recorder, which fills `queries`. */
  readonly transaction?: unknown;
  /** Runs the app's SQL for real, as on `fromPglite(db)`, in place of `transaction`. */
  // eslint-disable-next-line @typescript-eslint/no-explicit-any -- each client has its own type of transaction
  readonly database?: Database<any>;
}

export interface SendOptions extends MessageProperties {
  /** For `match`. Default: the queue's name. */
  readonly routingKey?: string;
  /** For a source with `codec: 'nest'`. */
  readonly pattern?: string | Record<string, unknown>;
  /** Picks the partition, for a partitioned source. */
  readonly key?: string;
}

/**
 * After this many polls without progress, the app is taken to be waiting for the clock. They take
 * about half a second, and longer on a busy machine, where the app is slower too.
 */
const MAX_IDLE_POLLS = 400;
const POLL_INTERVAL_MS = 1;

/** Runs an app's real handlers on a broker, a store and a clock that live in memory. */
export class StreamHarness {
  /** What committed work has sent to the default transaction. */
  readonly queries: RecordedQuery[] = [];
  private readonly servers = new Map<string, MemoryServer>();
  private readonly disk: MemoryDisk = new Map();
  private readonly clock: ManualClock;
  private readonly database: HarnessDatabase;
  private connections: { close(): Promise<void> }[] = [];
  private current!: TestingModule;
  private closed: TestingModule | undefined;

  private constructor(
    private readonly build: () => TestingModuleBuilder,
    options: HarnessOptions,
  ) {
    this.database = options.database
      ? realDatabase(options.database)
      : new RecordingDatabase(this.queries, options.transaction);
    this.clock = new ManualClock(Number(options.now ?? Date.now()));
  }

  /** `build` is called again for each restart: `() => Test.createTestingModule({ imports: [AppModule] })`. */
  static async start(
    build: () => TestingModuleBuilder,
    options: HarnessOptions = {},
  ): Promise<StreamHarness> {
    const harness = new StreamHarness(build, options);
    await harness.database.ready();
    await harness.boot();
    return harness;
  }

  /** The running app, to get providers from. */
  get module(): TestingModule {
    return this.current;
  }

  now(): number {
    return this.clock.now();
  }

  /** Puts a message in a source's queue, with a fresh correlation ID unless one is given. A Buffer goes as it is. */
  send(source: string, value: unknown, options: SendOptions = {}): void {
    const { queue, partitions, codec, connection } = this.runtime.source(source).config;
    const { routingKey, pattern, key, ...own } = options;
    const needed =
      partitions && key === undefined
        ? 'key'
        : codec === 'nest' && !pattern && !Buffer.isBuffer(value) && 'pattern';
    if (needed)
      throw new RmqStreamError(
        'INVALID_USE',
        `send() to this source needs the option "${needed}".`,
      );
    const target = queuesOf(queue, partitions)[partitionOf(key ?? '', partitions ?? 1)]!;
    const properties = {
      correlationId: randomUUID(),
      contentType: contentTypeOf({ codec }),
      ...own,
    };
    checkProperties(properties);
    const body = Buffer.isBuffer(value) ? value : encoderOf({ codec, pattern })(value, properties);
    this.server(connection)
      .queues.get(target)!
      .enqueue('', { routingKey: routingKey ?? target, body, properties });
  }

  /** Runs `work` in a transaction, for `sendOnCommit`. It is rolled back if `work` throws. */
  async transaction<Tx = SqlTransaction>(work: (transaction: Tx) => unknown): Promise<void> {
    const transaction = await this.database.begin({ timeout: Infinity });
    try {
      const failure =
        (await transaction.run(async (client) => void (await work(client as Tx)))) ??
        (await transaction.commit());
      if (failure) throw failure.error;
    } finally {
      await transaction.rollBack();
    }
  }

  /** Resolves once every message is acknowledged and nothing is due. Rejects, with the reason, if that takes too long. */
  async settled(timeout = 4000): Promise<void> {
    try {
      await this.runtime.drain(AbortSignal.timeout(timeout), 0);
    } catch (error) {
      if (error instanceof RmqStreamError) throw error;
      const reasons = [...this.runtime.sources.values()]
        .flatMap(({ health }) => health.reasons)
        .join('; ');
      throw new Error(
        `The streams did not settle in ${timeout} ms: ${reasons || 'a handler is still running'}.`,
        { cause: error },
      );
    }
  }

  /** Moves the clock, and runs the timers, windows, TTLs and timeouts that come due on the way. */
  async advance(ms: number): Promise<void> {
    const target = this.clock.elapsed() + ms;
    while (this.clock.elapsed() < target) {
      await this.waitUntilSettledOrIdle();
      this.clock.stepTowards(target);
    }
    await this.waitUntilSettledOrIdle();
  }

  /** Sets the machine's clock forward or back, as a faulty time server does. No time passes. */
  jumpClock(ms: number): void {
    this.clock.jump(ms);
  }

  /** The decoded values that a sink has received, in order. */
  outputs<Value = unknown>(sink: string): Value[] {
    const decode = decoderOf(this.runtime.sink(sink).config);
    return this.messages(sink).map((message) => decode(message).value as Value);
  }

  /** The same with their bytes, properties and routing keys. */
  messages(sink: string): IncomingMessage[] {
    const { queue, partitions, exchange = '', connection } = this.runtime.sink(sink).config;
    const queues = queue === undefined ? undefined : queuesOf(queue, partitions?.count);
    return this.server(connection)
      .routed.filter((it) => it.exchange === exchange && (queues?.includes(it.routingKey) ?? true))
      .flatMap(({ body, properties, routingKey }) =>
        unpack({ body, properties, envelope: { exchange, routingKey, redelivered: false } }),
      );
  }

  deadLetters(source: string): Promise<DeadLetter[]> {
    return this.runtime.source(source).deadLetters.list({ limit: Infinity });
  }

  /** Ends the app as `kill -9` would: nothing more is committed, published or acknowledged. */
  async crash(): Promise<void> {
    await Promise.all([this.runtime.kill(), ...this.connections.splice(0).map((it) => it.close())]);
    await this.close();
  }

  /** Starts the app again on the same broker and store. If it is still running, it is stopped gracefully first. After a downtime, it waits for what has come due. */
  async restart({ downtime = 0 }: { downtime?: number } = {}): Promise<void> {
    await this.close();
    const target = this.clock.elapsed() + downtime;
    while (this.clock.elapsed() < target) this.clock.stepTowards(target);
    await this.boot();
    if (downtime > 0) await this.advance(0);
  }

  async close(): Promise<void> {
    if (this.closed === this.current) return;
    this.closed = this.current;
    await this.current.close();
  }

  private async waitUntilSettledOrIdle(): Promise<void> {
    const waiting = new AbortController();
    const draining = this.runtime.drain(waiting.signal, 0).catch(ignore);
    void draining.then(() => waiting.abort());
    let lastProgress = this.countProgress();
    let idlePollCount = 0;
    while (!waiting.signal.aborted && idlePollCount < MAX_IDLE_POLLS) {
      await sleep(POLL_INTERVAL_MS, waiting.signal);
      const progress = this.countProgress();
      idlePollCount = progress === lastProgress ? idlePollCount + 1 : 0;
      lastProgress = progress;
    }
    waiting.abort();
  }

  /** Retries do not count, since a handler may fail until the clock moves. */
  private countProgress(): number {
    const allCounts = [...this.runtime.sources.values()].map(({ meter }) => meter.counts);
    return allCounts.reduce((sum, { received, checkpoints }) => sum + received + checkpoints, 0);
  }

  private get runtime(): Runtime {
    return this.current.get(Runtime);
  }

  private server(connection: string): MemoryServer {
    if (!this.servers.has(connection)) this.servers.set(connection, new MemoryServer(this.clock));
    return this.servers.get(connection)!;
  }

  private async boot(): Promise<void> {
    const track = <T extends { close(): Promise<void> }>(it: T): T => (
      this.connections.push(it),
      it
    );
    const adapters: Adapters = {
      clock: this.clock,
      broker: (_, name) => track(new MemoryBroker(this.server(name))),
      store: (configured) =>
        track(
          new MemoryStore(
            this.disk,
            configured?.transactional ? this.database : undefined,
            !!configured?.sharing,
          ),
        ),
    };
    this.current = await this.build().overrideProvider(ADAPTERS).useValue(adapters).compile();
    const { config } = this.runtime;
    if (config.idle)
      throw new RmqStreamError(
        'INVALID_USE',
        'The harness needs no broker, so turn the option "idle" off for it.',
      );
    provideSurroundings(config, (connection) => this.server(connection));
    await this.current.init();
  }
}
