// What the CLI can learn from a running app, through the broker.
import type { Broker } from '../core/broker.js';
import { hasCode, RmqStreamError } from '../core/errors.js';
import { queuesOf } from '../core/names.js';
import type { InFlightReport, KeyReport } from '../core/reports.js';
import { quote } from '../core/text.js';
import { depthOf } from './depths.js';
import { Intercom, listErrors, type Patience, requireAll } from './intercom.js';
import type { Keyring } from './keyring.js';
import type { Answer, Question } from './protocol.js';
import type { SourceAnswer } from './responder.js';
import type { LaneReport } from './stores.js';
import { addReplicaErrors, summarise, withDetails } from './summary.js';

const HEARING = 1000;
const QUICK: Patience = { hearing: HEARING, answering: 10_000 };
/** Counting the IDs of a large store takes a while. */
const SLOW: Patience = { hearing: HEARING, answering: 600_000 };

/** What the CLI needs to reach the replicas and to authenticate. */
export interface AdminAccess {
  readonly broker: Broker;
  readonly keyring: Keyring;
}

/** Throws if there are none. */
async function answersTo<T>(
  { broker, keyring }: AdminAccess,
  scope: string,
  question: Question,
  patience: Patience,
): Promise<Answer<T>[]> {
  const intercom = await Intercom.open(broker, [scope], keyring);
  const answers = await intercom.ask<T>(scope, question, patience).finally(() => intercom.close());
  if (answers.length > 0) return answers;
  throw new RmqStreamError(
    'NOT_FOUND',
    `No instance that reads ${quote(scope)} has answered. Check the name and --url, that the app is running, and that its event loop is not blocked.`,
  );
}

/** Returns the values that came, and the errors of the other replicas. Throws if every answer is an error. */
async function ask<T>(
  access: AdminAccess,
  scope: string,
  question: Question,
  patience = QUICK,
): Promise<{ values: T[]; errors: string[] }> {
  const answers = await answersTo<T>(access, scope, question, patience);
  const values = answers.flatMap(({ value }) => (value === undefined ? [] : [value]));
  const errors = listErrors(answers);
  if (values.length > 0) {
    return { values, errors };
  }
  const code = answers.some((answer) => answer.isUnauthenticated) ? 'ACCESS_REFUSED' : 'NOT_FOUND';
  throw new RmqStreamError(code, errors.join(' '));
}

/** If the report omits a replica, its `reasons` say why. */
export async function askStatus(access: AdminAccess, scope: string): Promise<InFlightReport> {
  const { broker } = access;
  const question: Question = { about: 'sources', scopes: [scope], withDetails: true };
  const { values, errors } = await ask<SourceAnswer[]>(access, scope, question);
  const answers = values.flat();
  if (!answers[0])
    throw new RmqStreamError(
      'NOT_FOUND',
      `${quote(scope)} is a state. Name one of its source queues.`,
    );
  const { source, partitions, isStream, deadLetters } = answers[0].queues;
  const depths = {
    backlog: isStream ? undefined : await depthOf(broker, queuesOf(source, partitions)),
    deadLetters: await depthOf(broker, [deadLetters]),
  };
  const shares = answers.map(({ share }) => share);
  const report = addReplicaErrors(summarise(shares, partitions, depths, Date.now()), errors);
  return withDetails(report, shares, (queues) => depthOf(broker, queues));
}

export async function askKey(access: AdminAccess, scope: string, key: string): Promise<KeyReport> {
  return (await ask<KeyReport>(access, scope, { about: 'key', scope, key })).values[0]!;
}

/** Gives the number of instances that have followed. */
export async function askToPause(
  access: AdminAccess,
  scope: string,
  isPaused: boolean,
): Promise<number> {
  const answers = await answersTo<never>(access, scope, { about: 'pause', scope, isPaused }, QUICK);
  requireAll(answers);
  return answers.length;
}

/** `home` may be one partition, whose instances take questions under the name of the whole. */
export async function askLanes(access: AdminAccess, home: string): Promise<LaneReport[]> {
  for (const scope of new Set([home, home.replace(/\.\d+(?=(\.[^.]+)?$)/, '')])) {
    const found = await ask<LaneReport[]>(access, scope, { about: 'store', home }, SLOW).then(
      ({ values }) => values,
      (error: unknown) => (hasCode(error, 'NOT_FOUND') ? [] : Promise.reject(error as Error)),
    );
    if (found.flat().length > 0) return found.flat().sort((a, b) => a.lane - b.lane);
  }
  return [];
}
