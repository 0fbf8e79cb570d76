import { RmqStreamError } from '../core/errors.js';
import { describeDestination, queuesOf } from '../core/names.js';
import type {
  InFlightReport,
  KeyReport,
  Overview,
  SinkReport,
  SourceOutline,
  SourceReport,
  SourceShare,
} from '../core/reports.js';
import { describe } from '../core/text.js';
import { atMost, limiter } from '../core/waiting.js';
import type { Runtime } from '../runtime/runtime.js';
import type { Source } from '../runtime/source.js';
import { depthOf } from './depths.js';
import { listErrors, type Patience, requireAll } from './intercom.js';
import type { Answer, Question } from './protocol.js';
import { Recent } from './recent.js';
import { Responder, scopeOf, type SourceAnswer } from './responder.js';
import { keyReportOf } from './share.js';
import { addReplicaErrors, type Depths, summarise, withDetails } from './summary.js';

const PATIENCE: Patience = { hearing: 400, answering: 2000 };
const BROKER_PATIENCE = 2000;

/** What the replicas on one connection have reported. */
interface ReplicaReports {
  readonly getShares: (source: Source) => SourceShare[];
  /** Why some replicas have reported nothing. */
  readonly errors: readonly string[];
}

/** What an operator sees of an app and does to it, over all of its instances. */
export class AppAdmin {
  readonly responder: Responder;
  private readonly inTurn = limiter(2);
  private readonly depths = new Recent<number | undefined>();

  constructor(private readonly runtime: Runtime) {
    this.responder = new Responder(runtime);
  }

  async overview(): Promise<Overview> {
    const { sources, sinks, config, outbox } = this.runtime;
    const byConnection = new Map(
      [...config.connections.keys()].map((it) => [
        it,
        this.sharesOf(this.responder.sourcesOn(it), false),
      ]),
    );
    const reports = await Promise.all(
      [...sources.values()].map(async (source) => {
        const [replicas, depths] = await Promise.all([
          byConnection.get(source.config.connection)!,
          this.depthsOf(source),
        ]);
        const report = this.buildReport(source, replicas, depths);
        return { ...outlineOf(source, Object.keys(report.emitted)), ...report };
      }),
    );
    const troubles = reports.flatMap(({ reasons }) => reasons);
    return {
      sources: reports,
      sinks: await Promise.all([...sinks.keys()].map((it) => this.sinkReport(it, troubles))),
      outbox: outbox?.status,
    };
  }

  async inFlight(name: string): Promise<SourceOutline & InFlightReport> {
    const source = this.runtime.source(name);
    const { connection } = source.config;
    const [all, depths] = await Promise.all([this.sharesOf([source], true), this.depthsOf(source)]);
    const report = this.buildReport(source, all, depths);
    const detailed = await withDetails(report, all.getShares(source), (queues) =>
      this.depthOf(connection, queues),
    );
    return { ...outlineOf(source, Object.keys(report.emitted)), ...detailed };
  }

  /** Only the instance that has an embedded store can read it. */
  async key(name: string, key: string): Promise<KeyReport> {
    const source = this.runtime.source(name);
    return keyReportOf(source, key).catch(async (error: unknown) => {
      const answers = await this.askOthers<KeyReport>(source, {
        about: 'key',
        scope: scopeOf(source.config),
        key,
      });
      const report = answers.find(({ value }) => value)?.value;
      if (report) {
        return report;
      }
      const refusal = answers.find((answer) => answer.isUnauthenticated)?.error;
      throw refusal ? new RmqStreamError('ACCESS_REFUSED', `${describe(error)} ${refusal}`) : error;
    });
  }

  /** It lasts until each instance stops. */
  async setPaused(name: string, isPaused: boolean): Promise<void> {
    const source = this.runtime.source(name);
    source.setPaused(isPaused);
    const answers = await this.askOthers(source, {
      about: 'pause',
      scope: scopeOf(source.config),
      isPaused,
    });
    const ownAnswers = this.runtime.config.consume ? [{}] : [];
    requireAll([...ownAnswers, ...answers]);
  }

  private buildReport(source: Source, replicas: ReplicaReports, depths: Depths): SourceReport {
    const shares = replicas.getShares(source);
    const report = summarise(shares, source.config.partitions, depths, this.runtime.clock.now());
    return addReplicaErrors(report, replicas.errors);
  }

  private async askOthers<T>(source: Source, question: Question): Promise<Answer<T>[]> {
    const intercom = this.responder.intercoms.get(source.config.connection);
    return (await intercom?.ask<T>(scopeOf(source.config), question, PATIENCE)) ?? [];
  }

  /** The sources are of one connection. With the broker away, this instance still tells what it knows. */
  private async sharesOf(
    sources: readonly Source[],
    withDetails: boolean,
  ): Promise<ReplicaReports> {
    const [first] = sources;
    if (!first) return { getShares: () => [], errors: [] };
    const question: Question = {
      about: 'sources',
      scopes: sources.map(({ config }) => scopeOf(config)),
      withDetails,
    };
    const [own, others = []] = await Promise.all([
      this.runtime.config.consume
        ? (this.responder.answer(first.config.connection, question) as Promise<SourceAnswer[]>)
        : [],
      atMost(
        PATIENCE.hearing + PATIENCE.answering + 500,
        this.askOthers<SourceAnswer[]>(first, question),
      ),
    ]);
    const answers = [...own, ...others.flatMap(({ value }) => value ?? [])];
    return {
      getShares: ({ config }) =>
        answers.filter(({ scope }) => scope === scopeOf(config)).map(({ share }) => share),
      errors: listErrors(others),
    };
  }

  private async depthsOf(source: Source): Promise<Depths> {
    const { name, connection } = source.config;
    const [backlog, deadLetters] = await Promise.all([
      atMost(
        BROKER_PATIENCE,
        this.depths.get(name, () => this.inTurn(() => source.backlog())),
      ),
      this.depthOf(connection, [source.deadLetters.name]),
    ]);
    return { backlog, deadLetters };
  }

  private depthOf(connection: string, queues: readonly string[]): Promise<number | undefined> {
    const count = async (): Promise<number | undefined> =>
      this.runtime.config.idle
        ? undefined
        : this.inTurn(() => depthOf(this.runtime.connections.get(connection), queues));
    return atMost(BROKER_PATIENCE, this.depths.get(JSON.stringify([connection, queues]), count));
  }

  /** A source names the destination that it cannot deliver to. */
  private async sinkReport(name: string, troubles: readonly string[]): Promise<SinkReport> {
    const { config, reasons } = this.runtime.sink(name);
    const { connection, queue, exchange, partitions } = config;
    return {
      ...{ name, connection, queue, exchange },
      backlog:
        queue === undefined
          ? undefined
          : await this.depthOf(connection, queuesOf(queue, partitions?.count)),
      reasons: [
        ...new Set([
          ...reasons,
          ...troubles.filter((it) => it.includes(describeDestination(config))),
        ]),
      ],
    };
  }
}

function outlineOf(source: Source, emittedTo: readonly string[]): SourceOutline {
  const { name, connection, queue, guarantee = 'at-least-once', stream } = source.config;
  const plan = source.setupOf(0)?.plan;
  const named =
    plan?.handlers.flatMap(({ config }) => [config.sink ?? [], config.window?.late ?? []].flat()) ??
    [];
  return {
    ...{ name, connection, queue, guarantee },
    isStream: !!stream,
    isStateful: !!plan?.stateful,
    handlers: [...new Set(plan?.handlers.map((it) => it.name))],
    sinks: [...new Set([...named, ...emittedTo])],
  };
}
