import { randomUUID } from 'node:crypto';
import { KEYS } from '../checkpoint/keys.js';
import type { Clock } from '../core/clock.js';
import { hasCode, misuse } from '../core/errors.js';
import { names } from '../core/names.js';
import { deserialize } from '../core/serial.js';
import type { CheckpointStore } from '../core/store.js';
import { asText, listNames, quote } from '../core/text.js';
import { ignore, sleep, within } from '../core/waiting.js';
import { partitionOf } from '../output/route.js';
import { type StatePolicy, StateTransaction } from '../state/transaction.js';
import type { Plan } from './plan.js';

/** A look-up waits this long for a state by itself. Past that its handler is run again later, so that no timeout runs meanwhile. */
const PATIENCE = 1000;
const POLL = 20;

/** What the owner of a named state has last recorded. */
export interface CaughtUp {
  readonly time: number;
  readonly writer: string;
}

/** Ends an attempt that needs a state which cannot be read yet. It does not count. */
export class StateNotReady extends Error {
  constructor(
    readonly state: string,
    readonly ready: Promise<void>,
  ) {
    super(
      `The state ${quote(state)} has not caught up yet. The handler will run again when it has.`,
    );
  }
}

/** One partition of a named state. */
class Table {
  caughtUp: Promise<void> | undefined;
  isCaughtUp = false;
  private batch: { keys: Map<string, number>; values: Promise<(Buffer | undefined)[]> } | undefined;

  constructor(
    private readonly store: CheckpointStore,
    private readonly scope: string,
  ) {}

  /** Those that are asked for in one turn share a read. */
  async read(key: string): Promise<Buffer | undefined> {
    this.batch ??= {
      keys: new Map(),
      values: new Promise(setImmediate).then(() => this.readBatch()),
    };
    const { keys, values } = this.batch;
    if (!keys.has(key)) keys.set(key, keys.size);
    return (await values)[keys.get(key)!];
  }

  private readBatch(): Promise<(Buffer | undefined)[]> {
    const { store, scope } = this;
    const keys = [...this.batch!.keys.keys()];
    this.batch = undefined;
    return store.peekMany?.(scope, keys) ?? Promise.all(keys.map((key) => store.peek(scope, key)));
  }
}

/** Reads the committed values of an app's named states, wherever their owners are. */
export class Lookups {
  readonly writer = randomUUID();
  private readonly states = new Map<string, { policy: StatePolicy; tables: Table[] }>();
  /** For each named state, those that its handlers are waiting for. */
  private readonly waits = new Map<string | undefined, Set<string>>();
  private readonly startedAt: number;

  constructor(
    plans: readonly Plan[],
    private readonly store: CheckpointStore,
    private readonly clock: Clock,
    private readonly stopping: AbortSignal,
  ) {
    this.startedAt = clock.now();
    for (const { stateName, source, sharers, windows } of plans) {
      if (stateName === undefined || windows) continue;
      const scopes = source.partitions
        ? Array.from({ length: source.partitions }, (_, at) => names.state(stateName, at))
        : [names.state(stateName, undefined)];
      this.states.set(stateName, {
        policy: sharers.find(({ config }) => config.state)!.policy,
        tables: scopes.map((it) => new Table(store, it)),
      });
    }
  }

  /** `from` is the state of the handler that asks. */
  async read(
    name: string,
    given: unknown,
    from: string | undefined,
    wait: boolean,
  ): Promise<unknown> {
    const state = this.states.get(name);
    const key = asText(given);
    if (!state)
      throw misuse(
        `There is no state ${quote(String(name))} to look up. Known: ${listNames(this.states.keys())}.`,
      );
    if (key === undefined) throw misuse('ctx.lookup() needs a string or a number as its key.');
    const table = state.tables[partitionOf(key, state.tables.length)]!;
    if (wait && !table.isCaughtUp && !this.leadsTo(name, from))
      await this.catchUp(name, table, from);

    const bytes = await table.read(KEYS.state(key)).catch((error: unknown) => {
      // A store that is away is no fault of the message.
      table.caughtUp = undefined;
      throw hasCode(error, 'STORE_UNAVAILABLE', 'STOPPED')
        ? new StateNotReady(name, this.whenCaughtUp(table))
        : error;
    });
    if (!bytes) return undefined;
    const found = new StateTransaction(bytes, state.policy, this.clock.now());
    found.expire(this.clock.now());
    return found.hasValue ? found.get() : undefined;
  }

  /** States that wait for each other would wait for ever. */
  private leadsTo(name: string, other: string | undefined): boolean {
    return (
      name === other || [...(this.waits.get(name) ?? [])].some((next) => this.leadsTo(next, other))
    );
  }

  private async catchUp(name: string, table: Table, from: string | undefined): Promise<void> {
    const waits = this.waits.get(from) ?? new Set();
    this.waits.set(from, waits.add(name));
    const ready = this.whenCaughtUp(table).then(() => void waits.delete(name));
    await within(PATIENCE, ready, () => new StateNotReady(name, ready));
  }

  private whenCaughtUp(table: Table): Promise<void> {
    const poll = async (): Promise<void> => {
      for (
        let pause = POLL;
        !this.stopping.aborted;
        await sleep((pause = Math.min(1.2 * pause, 250)), this.stopping)
      ) {
        const bytes = await table.read(KEYS.caughtUp).catch(ignore);
        const last = bytes && deserialize<CaughtUp>(bytes);
        if (
          last &&
          (last.writer === this.writer || (this.store.sharing && last.time > this.startedAt))
        )
          return void (table.isCaughtUp = true);
      }
      return new Promise(ignore);
    };
    return (table.caughtUp ??= poll());
  }
}
