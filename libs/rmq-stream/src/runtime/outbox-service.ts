import { randomUUID } from 'node:crypto';
import { misuse } from '../core/errors.js';
import { HealthReporter } from '../core/health.js';
import type { MessageHeaders, MessageProperties } from '../core/message.js';
import { quote } from '../core/text.js';
import { ignore, sleep, stopped } from '../core/waiting.js';
import type { SinkConfig } from '../options/endpoint-schemas.js';
import { feedingProblem, isStaged } from '../options/handler-rules.js';
import { invalidOptions } from '../options/validate.js';
import { Route } from '../output/route.js';
import { TopicBacklog } from './outbox-backlog.js';
import { type OutboxSetup, OutboxTask, parseTopic, payloadOf, topicOf } from './outbox-task.js';

const POLL = 1000;
const FEEDER = { name: 'sendOnCommit()', guarantee: 'exactly-once' } as const;

/** Messages that were sent with `sendOnCommit` and are still in the table, or on their way from this replica. */
export interface OutboxStatus {
  readonly backlog: number;
  readonly oldestMs: number;
}

/** Writes messages in the app's transactions, and runs a relay for each destination that has any. */
export class OutboxService {
  private readonly routes = new Map<string, { route: Route; topic: string }>();
  private readonly tasks = new Map<string, OutboxTask>();
  private readonly ownTopics: ReadonlySet<string>;
  /** By topic, for those that have rows. */
  private backlogs = new Map<string, TopicBacklog>();
  private readonly warnedBacklogs = new WeakSet<TopicBacklog>();
  private readonly health: HealthReporter;
  private readonly stopping = new AbortController();
  private isRunning = false;

  constructor(private readonly setup: OutboxSetup) {
    this.health = new HealthReporter('outbox', setup.log);
    const sinks = [...setup.config.sinks.values()];
    this.ownTopics = new Set(
      sinks.map(({ connection, queue, exchange = '' }) => topicOf({ connection, queue, exchange })),
    );
  }

  /** Nothing until the outbox has been used. */
  get status(): OutboxStatus | undefined {
    if (this.tasks.size === 0) return undefined;
    const taken = [...this.tasks.values()].flatMap(({ unconfirmed }) => [...unconfirmed]);
    const all = [
      ...this.listOwnBacklogs().map(([, { rowCount, oldestAgeMs }]) => ({
        count: rowCount,
        ageMs: oldestAgeMs,
      })),
      ...taken.map(({ count, since }) => ({ count, ageMs: Math.round(performance.now() - since) })),
    ];
    return {
      backlog: all.reduce((sum, { count }) => sum + count, 0),
      oldestMs: Math.max(0, ...all.map(({ ageMs }) => ageMs)),
    };
  }

  get reasons(): string[] {
    return [
      ...[...this.tasks.values()].flatMap(({ health }) => health.reasons),
      ...this.health.reasons,
    ];
  }

  async send(
    sink: SinkConfig,
    transaction: unknown,
    value: unknown,
    headers: MessageHeaders | undefined,
    own: MessageProperties | undefined,
  ): Promise<void> {
    if (Object(transaction) !== transaction)
      throw misuse('The first argument of sendOnCommit() is the transaction.');
    const { route, topic } = this.routeOf(sink);
    await this.setup.table.add(
      transaction,
      topic,
      payloadOf(route.encode(value, randomUUID(), headers, own)),
    );
    this.taskOf(topic)?.expect();
  }

  start(): void {
    this.isRunning = true;
    void this.watch();
  }

  async isDrained(): Promise<boolean> {
    if (!this.isRunning) return true;
    await this.refresh();
    const tasks = [...this.tasks.values()];
    if (this.listOwnBacklogs().length > 0 || tasks.some(({ inFlight }) => inFlight > 0))
      return false;
    return (await Promise.all(tasks.map(async ({ relay }) => relay?.hasArrived() ?? true))).every(
      Boolean,
    );
  }

  async stop(tidy: boolean): Promise<void> {
    this.isRunning = false;
    this.stopping.abort(stopped());
    await Promise.all([...this.tasks.values()].map((task) => task.stop(tidy ? 3000 : 0)));
  }

  private routeOf(sink: SinkConfig): { route: Route; topic: string } {
    if (!this.routes.has(sink.name)) {
      const problem = feedingProblem(FEEDER, sink);
      if (problem) throw invalidOptions([problem]);
      const route = new Route(sink, isStaged(FEEDER, sink));
      this.routes.set(sink.name, { route, topic: topicOf(route.destination) });
    }
    return this.routes.get(sink.name)!;
  }

  /** Another app may share the schema, so only the topics of this app's sinks get a relay. */
  private taskOf(topic: string): OutboxTask | undefined {
    if (this.isRunning && this.ownTopics.has(topic) && !this.tasks.has(topic))
      this.tasks.set(topic, new OutboxTask(topic, this.setup));
    return this.tasks.get(topic);
  }

  /** Updates `backlogs`, and starts the relays that have work. */
  private async refresh(): Promise<void> {
    const backlogs = new Map<string, TopicBacklog>();
    for (const { topic, oldestRow } of await this.setup.table.listTopics()) {
      this.taskOf(topic);
      if (oldestRow) {
        const backlog = this.backlogs.get(topic) ?? new TopicBacklog(topic);
        backlog.update(oldestRow);
        backlogs.set(topic, backlog);
      }
    }
    this.backlogs = backlogs;
  }

  private listOwnBacklogs(): [topic: string, backlog: TopicBacklog][] {
    return [...this.backlogs].filter(([topic]) => this.ownTopics.has(topic));
  }

  private async watch(): Promise<void> {
    const { signal } = this.stopping;
    while (!signal.aborted) {
      // A store that is down is reported by whatever uses it.
      const isCurrent = await this.refresh().then(() => true, ignore);
      const backlogs = isCurrent ? this.listOwnBacklogs() : [];
      await Promise.all(backlogs.map(([, backlog]) => backlog.countIfDue(this.setup.table)));
      const [topic, stuck] = backlogs.find(([, backlog]) => backlog.isStuck) ?? [];
      if (topic && stuck) {
        const scope = quote(parseTopic(topic)[1]);
        this.health.raise(
          'backlog',
          `${stuck.rowCount} messages for ${scope} are not being delivered`,
        );
      } else {
        this.health.clear('backlog');
      }
      this.warnOfForeignBacklogs();
      await sleep(POLL, signal);
    }
  }

  /** They may be another app's, so they do not make this one unhealthy. */
  private warnOfForeignBacklogs(): void {
    for (const [topic, backlog] of this.backlogs) {
      if (!this.ownTopics.has(topic) && backlog.isStuck && !this.warnedBacklogs.has(backlog)) {
        this.warnedBacklogs.add(backlog);
        this.health.notice(
          topic,
          `messages for ${quote(parseTopic(topic)[1])} are not being delivered, and this app has no sink for them. ` +
            'Start an app that has one, or add the sink again',
        );
      }
    }
  }
}
