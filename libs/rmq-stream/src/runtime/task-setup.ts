import type { Broker } from '../core/broker.js';
import type { Clock } from '../core/clock.js';
import type { HealthReporter } from '../core/health.js';
import type { CheckpointStore } from '../core/store.js';
import type { Counts, Telemetry } from '../core/telemetry.js';
import type { CrashLog } from '../input/crash-log.js';
import type { HoldingQueue } from '../input/holding-queue.js';
import type { Config } from '../options/config.js';
import type { Isolation } from '../processing/isolation.js';
import type { Lookups } from '../processing/lookups.js';
import type { Handler, Plan } from '../processing/plan.js';
import type { RateLimiter } from '../processing/rate-limiter.js';
import type { TransactionScope } from '../processing/transaction-runner.js';
import type { CheckpointCoordinator } from './checkpoint-coordinator.js';

/** The sources of one stream task. There are several if they share a named state. What is not a source's own is the same in each. */
export type Members = readonly [TaskSetup, ...TaskSetup[]];

/** What one source brings to a stream task. Only this folder sees all of it. */
export interface TaskSetup {
  readonly config: Config;
  readonly plan: Plan;
  /** The source's queue, or one partition of it. */
  readonly queue: string;
  /** The queue, with the reader's name for a stream. Its IDs and its own queues go by this. */
  readonly scope: string;
  /** The name that the store, the lock, the marker and the staging queues go by: `scope`, or that of a named state. */
  readonly home: string;
  /** Sets its IDs and positions apart from other sources' in the store of a named state. Otherwise it is empty. */
  readonly part: string;
  /** Whether it is the source's only task or its first partition, which makes the checks for all. */
  readonly isFirst: boolean;
  /** Absent when the source needs none. */
  readonly store: CheckpointStore | undefined;
  /** The app's store, where an earlier version of the source may have left something. */
  readonly appStore: CheckpointStore;
  readonly checkpoints: CheckpointCoordinator;
  readonly crashLog: CrashLog;
  readonly holding: HoldingQueue;
  readonly isolation: Isolation;
  /** Shared by the source's partitions. */
  readonly limiters: ReadonlyMap<Handler, RateLimiter>;
  readonly clock: Clock;
  readonly health: HealthReporter;
  readonly counts: Counts;
  readonly telemetry: Telemetry | undefined;
  readonly lookups: Lookups;
  readonly transactionScope: TransactionScope | undefined;
  /** The source's own connection if none is named. */
  readonly broker: (connection?: string) => Broker;
  /** A `store` command of the CLI, as an operator would type it for this task or for another scope. */
  readonly command: (action: string, scope?: string) => string;
}
