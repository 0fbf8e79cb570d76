import { blockedBy, type Refusal } from '../core/broker.js';
import { Condition } from '../core/condition.js';
import { hasCode } from '../core/errors.js';
import type { HealthReporter } from '../core/health.js';
import type { Destination, Output } from '../core/message.js';
import { describeDestination } from '../core/names.js';
import { Retrier } from '../core/retrier.js';
import { describe } from '../core/text.js';
import { abortable, childOf, ignore, type MaybePromise, whenAborted } from '../core/waiting.js';

/** An open way to a destination. */
export interface Link {
  readonly lost: AbortSignal;
  /** The broker's reason, while an alarm blocks this link. */
  readonly blocked: string | undefined;
  /** Resolves with what has to be sent again. Never rejects. `entry` is all that `outputs` is left of. */
  send(
    outputs: readonly Output[],
    sequence: number,
    entry: readonly Output[],
  ): Promise<readonly Refusal[]>;
  close(): Promise<void>;
}

/** How outputs reach one destination: directly, or through a staging queue. */
export interface Transport {
  readonly destination: Destination;
  /** Whether a link has work of its own, and must be kept open when there is nothing to send. */
  readonly staysOpen: boolean;
  /** Milliseconds for which a failure is not worth reporting. */
  readonly grace: number;
  /** Checks or creates the destination first. */
  open(): Promise<Link>;
}

/** Gives the refused outputs that are to be tried again. It answers for the others. */
export type RefusalPolicy = (
  refusals: readonly Refusal[],
  waitedMs: number,
) => MaybePromise<readonly Refusal[]>;

interface Job {
  /** What is left to deliver, and why each of those was refused the last time. */
  outputs: readonly Output[];
  refusals: readonly Refusal[];
  readonly entry: readonly Output[];
  readonly sequence: number;
  readonly policy: RefusalPolicy;
  readonly isWanted: ((output: Output) => boolean) | undefined;
  readonly since: number;
  readonly done: () => void;
}

/** How long outputs may go unconfirmed, for no known reason, before health says so. */
const PATIENCE = 8000;
/** When one queue behind an exchange is full, each try gives the others another copy. */
const REPEATING_WAITS = { first: 5000, longest: 300_000 };

export function cannotDeliver(destination: Destination, reason: string): string {
  return `cannot deliver to ${describeDestination(destination)}: ${reason}`;
}

/**
 * The one publish-and-recover loop. Jobs overlap while all is well. After a refusal it opens a new
 * link, and nothing else goes out until the oldest job is through.
 */
export class Writer {
  /** The last reason that outputs were held. */
  problem: string | undefined;
  private readonly jobs = new Set<Job>();
  private readonly withdrawals: ((failed: boolean) => Promise<void>)[] = [];
  private readonly arrived = new Condition();
  private readonly retrier: Retrier;
  private link: Link | undefined;
  private waiting: AbortController | undefined;
  private sendAtOnce: ((job: Job) => void) | undefined;
  private running: Promise<void> | undefined;

  constructor(
    private readonly transport: Transport,
    health: HealthReporter,
    private readonly ended: AbortSignal,
  ) {
    this.retrier = new Retrier(health, `sink ${transport.destination.sink}`, transport.grace);
  }

  get alarm(): string | undefined {
    return this.jobs.size > 0 && this.link?.blocked ? blockedBy(this.link.blocked) : undefined;
  }

  /** Why the broker is not answering, if outputs are waiting for that. */
  get silence(): string | undefined {
    const [oldest] = this.jobs;
    if (this.alarm) return this.alarm;
    if (!oldest || this.retrier.failing || performance.now() - oldest.since < PATIENCE) return;
    const to = describeDestination(this.transport.destination);
    return `the broker has not confirmed outputs for ${to} in ${PATIENCE / 1000} s`;
  }

  start(): void {
    this.running ??= this.run().catch(ignore);
  }

  /** Resolves once the broker or the policy answers for every output that is still wanted. */
  write(
    outputs: readonly Output[],
    sequence: number,
    policy: RefusalPolicy,
    isWanted?: Job['isWanted'],
  ): Promise<void> {
    return new Promise((done) => {
      const job = {
        outputs,
        entry: outputs,
        refusals: [],
        sequence,
        policy,
        isWanted,
        since: performance.now(),
        done,
      };
      this.jobs.add(job);
      this.sendAtOnce?.(job);
      this.arrived.notify();
      this.start();
    });
  }

  /** Hands the outputs that are stuck now to `take`, between two tries, and gives their number. */
  withdraw(take: (refusals: readonly Refusal[]) => Promise<void>): Promise<number> {
    if (!this.retrier.failing) return Promise.resolve(0);
    this.waiting?.abort();
    return new Promise((resolve) =>
      this.withdrawals.push(async (failed) => {
        const stuck = failed ? [...this.jobs].filter(({ refusals }) => refusals.length > 0) : [];
        const refusals = stuck.flatMap((job) => job.refusals);
        const taken = stuck.length > 0 && (await take(refusals).then(() => true, ignore));
        if (taken) for (const job of stuck) this.keep(job, []);
        resolve(taken ? refusals.length : 0);
      }),
    );
  }

  /** Call once `ended` has aborted. */
  async close(): Promise<void> {
    this.retrier.giveUp();
    await Promise.all([this.link?.close(), this.answerWithdrawals(false)]);
  }

  private async run(): Promise<void> {
    const { transport, jobs, ended } = this;
    const hasWork = (): boolean => jobs.size > 0 || transport.staysOpen;
    while (!ended.aborted) {
      await this.arrived.until(hasWork, ended);
      this.problem = await transport.open().then(
        (link) => this.use(link),
        (error: unknown) => this.refuseAll(error),
      );
      if (!hasWork()) this.retrier.succeeded();
      else await this.pause(this.problem);
      await this.answerWithdrawals(true);
    }
  }

  /** A withdrawal cuts it short. */
  private async pause(problem: string): Promise<void> {
    const { destination } = this.transport;
    const [oldest] = this.jobs;
    const repeats =
      destination.queue === undefined && oldest?.refusals.some(({ kind }) => kind === 'full');
    const wait = (this.waiting = childOf(this.ended));
    // The first failures are not reported, and this wait is too long for that.
    if (repeats) this.retrier.report(cannotDeliver(destination, problem));
    if (this.withdrawals.length === 0)
      await this.retrier.failed(
        cannotDeliver(destination, problem),
        wait.signal,
        repeats ? REPEATING_WAITS : undefined,
      );
    wait.abort();
  }

  /** Sends until something goes wrong, and gives the reason. */
  private async use(link: Link): Promise<string> {
    this.link = link;
    const broken = childOf(this.ended, link.lost);
    const flights = new Set<Promise<void>>();
    let refused: string | undefined;
    const send = (job: Job): void => {
      const flight = link.send(job.outputs, job.sequence, job.entry).then(async (refusals) => {
        await this.judge(job, refusals);
        flights.delete(flight);
        if (job.refusals.length === 0) return;
        refused ??= job.refusals[0]!.reason;
        broken.abort();
      });
      flights.add(flight);
    };
    const resend = (job: Job): void => {
      if (job.isWanted) job.outputs = job.outputs.filter(job.isWanted);
      send(job);
    };
    // One job goes first, so that a destination that still refuses wastes little.
    const [oldest] = this.jobs;
    if (oldest && !broken.signal.aborted) resend(oldest);
    await abortable(Promise.all(flights), broken.signal).catch(ignore);
    if (!broken.signal.aborted) {
      this.retrier.succeeded();
      void this.answerWithdrawals(false);
      this.sendAtOnce = send;
      this.jobs.forEach(resend);
      await whenAborted(broken.signal);
      this.sendAtOnce = undefined;
    }
    const cause = describe(link.lost.reason);
    if (!link.lost.aborted) await abortable(Promise.all(flights), this.ended).catch(ignore);
    await link.close();
    await abortable(Promise.all(flights), this.ended);
    return refused ?? cause;
  }

  private async refuseAll(error: unknown): Promise<string> {
    const reason = describe(error);
    const denied = hasCode(error, 'ACCESS_REFUSED', 'TOPOLOGY_CONFLICT') ? 'denied' : 'interrupted';
    const kind = hasCode(error, 'NOT_FOUND') ? 'unroutable' : denied;
    for (const job of [...this.jobs]) {
      const refusals = job.outputs.map((output): Refusal => ({ output, kind, reason }));
      await this.judge(job, refusals);
    }
    return reason;
  }

  private async judge(job: Job, refusals: readonly Refusal[]): Promise<void> {
    try {
      if (refusals.length > 0) refusals = await job.policy(refusals, performance.now() - job.since);
    } catch {
      // The policy could not answer for them, so they are all kept.
    }
    this.keep(job, refusals);
  }

  private keep(job: Job, refusals: readonly Refusal[]): void {
    job.refusals = refusals;
    job.outputs = refusals.map(({ output }) => output);
    if (refusals.length === 0 && this.jobs.delete(job)) job.done();
  }

  private async answerWithdrawals(failed: boolean): Promise<void> {
    for (const answer of this.withdrawals.splice(0)) await answer(failed);
  }
}
