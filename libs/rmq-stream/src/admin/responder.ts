import { randomBytes } from 'node:crypto';
import { hostname } from 'node:os';
import { hasCode, misuse } from '../core/errors.js';
import { names } from '../core/names.js';
import type { SourceShare } from '../core/reports.js';
import { describe, quote } from '../core/text.js';
import { backoff, childOf, sleep, whenAborted } from '../core/waiting.js';
import { deadLetterQueueOf } from '../options/config.js';
import type { SourceConfig } from '../options/endpoint-schemas.js';
import type { Runtime } from '../runtime/runtime.js';
import type { Source } from '../runtime/source.js';
import { Intercom } from './intercom.js';
import { Keyring, SECRET_VARIABLE } from './keyring.js';
import type { Question } from './protocol.js';
import type { RequestHandler } from './request-server.js';
import { keyReportOf, shareOf } from './share.js';
import { type LaneReport, reportOn } from './stores.js';

/** Shorter than the time that a client waits for challenges. */
const SECRET_READ_TIMEOUT_MS = 200;

/** An instance's answer about one source, with what the CLI cannot know of it. */
export interface SourceAnswer {
  readonly scope: string;
  readonly share: SourceShare;
  readonly queues: {
    readonly source: string;
    readonly partitions?: number | undefined;
    readonly isStream: boolean;
    readonly deadLetters: string;
  };
}

export function scopeOf({ queue, stream }: SourceConfig): string {
  return names.scope(queue, stream?.reader);
}

/** Answers questions about this instance, whether they come from within it or through a broker. */
export class Responder {
  /** The host, the process, and a little more for two apps in one process. */
  readonly instance = `${hostname()}:${process.pid}:${randomBytes(2).toString('hex')}`;
  /** By connection, while it has one. */
  readonly intercoms = new Map<string, Intercom>();
  /** `undefined` if this replica exchanges no admin messages. */
  private readonly keyring: Keyring | undefined;

  constructor(private readonly runtime: Runtime) {
    const { idle, remoteAdmin, consume } = runtime.config;
    if (idle || !remoteAdmin) {
      return;
    }
    this.keyring = new Keyring({
      store: runtime.store,
      configuredSecret: remoteAdmin === true ? undefined : remoteAdmin.secret,
      createsSecret: consume,
      storeTimeoutMs: SECRET_READ_TIMEOUT_MS,
      onStoreError: (description) =>
        runtime.health.notice(
          'admin-secret',
          `cannot read or create the admin secret in the store (${description}). The CLI and other replicas need it, unless ${SECRET_VARIABLE} is set`,
        ),
    });
  }

  sourcesOn(connection: string): Source[] {
    return [...this.runtime.sources.values()].filter(
      ({ config }) => config.connection === connection,
    );
  }

  /** Keeps an intercom open on each connection that has a source, until the signal aborts. */
  listen(stopping: AbortSignal): void {
    const { runtime, keyring } = this;
    if (!keyring) {
      return;
    }
    // Cached now, the secret outlasts an outage of the store. An app that uses no store writes nothing until the first hello.
    const setups = [...runtime.sources.values()].flatMap((source) => source.setupOf(0) ?? []);
    if (setups.some(({ store, appStore }) => store ?? appStore.sharing)) {
      void keyring.getSecrets();
    }
    for (const connection of runtime.config.connections.keys()) {
      if (this.sourcesOn(connection).length > 0) {
        void this.listenOn(connection, keyring, stopping);
      }
    }
  }

  async answer(connection: string, question: Question): Promise<unknown> {
    const sources = this.sourcesOn(connection);
    if (question.about === 'store') return inspectOwnLanes(sources, question.home);
    if (question.about === 'sources') {
      const wanted = new Set(question.scopes);
      const asked = sources.filter(({ config }) => wanted.has(scopeOf(config)));
      return Promise.all(asked.map((it) => this.describe(it, question.withDetails)));
    }
    const source = sources.find(({ config }) => scopeOf(config) === question.scope);
    if (!source)
      throw misuse(`${quote(question.scope)} is a state. Name one of its source queues.`);
    return question.about === 'key'
      ? keyReportOf(source, question.key)
      : source.setPaused(question.isPaused);
  }

  private async describe(source: Source, withDetails: boolean): Promise<SourceAnswer> {
    const { config } = source;
    return {
      scope: scopeOf(config),
      share: await shareOf(source, this.instance, withDetails),
      queues: {
        source: config.queue,
        partitions: config.partitions,
        isStream: !!config.stream,
        deadLetters: deadLetterQueueOf(config),
      },
    };
  }

  private async listenOn(
    connection: string,
    keyring: Keyring,
    stopping: AbortSignal,
  ): Promise<void> {
    const { runtime } = this;
    const scopes = this.sourcesOn(connection).flatMap((source) => {
      const state = source.setupOf(0)?.plan.stateName;
      return [scopeOf(source.config), ...(state ? [names.state(state, undefined)] : [])];
    });
    const handler: RequestHandler = {
      answerQuestion: (question) => this.answer(connection, question),
      reportRefusal: (reason) => runtime.health.notice('admin-format', reason),
    };
    for (
      let failures = 1;
      !stopping.aborted;
      await sleep(backoff(failures++, 200, 5000), stopping)
    ) {
      try {
        const intercom = await Intercom.open(
          runtime.connections.get(connection),
          [...new Set(scopes)],
          keyring,
          runtime.config.consume ? handler : undefined,
        );
        this.intercoms.set(connection, intercom);
        await whenAborted(childOf(stopping, intercom.lost).signal);
        this.intercoms.delete(connection);
        failures = 1;
        await intercom.close();
      } catch (error) {
        // Outages are reported by the sources.
        if (!hasCode(error, 'ACCESS_REFUSED')) continue;
        return runtime.health.notice(
          'admin',
          `the CLI and other instances cannot ask this one: ${describe(error)}. Allow that, or set remoteAdmin: false`,
        );
      }
    }
  }
}

function inspectOwnLanes(sources: readonly Source[], home: string): Promise<LaneReport[]> {
  const tasks = new Set(
    sources.flatMap(({ tasks }) => tasks).filter(({ setup }) => setup.home === home),
  );
  return Promise.all(
    [...tasks].flatMap(({ lease }) =>
      lease?.storage ? reportOn(lease.storage.lease, lease.lane) : [],
    ),
  );
}
