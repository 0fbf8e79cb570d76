import type { SqlTransaction } from '../core/context.js';
import type {
  OutboxRow,
  OutboxRowSelection,
  OutboxTable,
  StoreTransaction,
  TransactionFailure,
  TransactionOptions,
} from '../core/store.js';
import { ignore } from '../core/waiting.js';
import type { Database } from '../stores/postgres/database.js';
import { GUARD_CURSOR } from '../stores/postgres/functions.js';
import { HandlerTransaction } from '../stores/postgres/handler-transaction.js';
import { deleteOutboxRows, PostgresOutbox } from '../stores/postgres/outbox-table.js';
import { PostgresClient } from '../stores/postgres/postgres-client.js';
import { quoteIdentifier } from '../stores/postgres/sql.js';

export interface RecordedQuery {
  readonly text: string;
  readonly values: unknown[];
}

/** The app's side of a transaction. The in-memory store adds its own writes. */
export interface AppTransaction extends Omit<StoreTransaction, 'commit'> {
  commit(): Promise<TransactionFailure | undefined>;
}

/** What the app's writes go to in the harness. It outlasts the app. */
export interface HarnessDatabase {
  readonly outbox: OutboxTable;
  ready(): Promise<void>;
  begin(options: TransactionOptions): Promise<AppTransaction>;
  deleteOutboxRows(rows: OutboxRowSelection): Promise<void>;
}

/** Runs the SQL for real, as the PostgreSQL store would. */
export function realDatabase(database: Database): HarnessDatabase {
  const client = new PostgresClient(database, quoteIdentifier('rmq_stream'), true);
  return {
    outbox: new PostgresOutbox(client),
    ready: () => client.ready(),
    deleteOutboxRows: (rows) => deleteOutboxRows(client.query, client.schema, rows),
    async begin(options) {
      const transaction = await HandlerTransaction.begin(database, client.schema, options);
      return {
        run: (work) => transaction.run(work),
        rollBack: () => transaction.rollBack(),
        commit: () =>
          transaction
            .query(`CLOSE ${GUARD_CURSOR}`)
            .then(() => transaction.commit())
            .then(ignore, (error: unknown) => transaction.toFailure(error)),
      };
    },
  };
}

/** Runs no SQL. It records what committed transactions have sent, or hands them the test's own `client`. */
export class RecordingDatabase implements HarnessDatabase {
  private readonly rowsByTopic = new Map<string, OutboxRow[]>();
  private lastRowId = 0;
  /** What each open transaction will do when it commits, by its client. */
  private readonly pending = new Map<unknown, (() => void)[]>();

  readonly outbox: OutboxTable = {
    add: (client, topic, payload) =>
      Promise.resolve(this.onCommit(client, () => this.addRow(topic, payload))),
    listTopics: () =>
      Promise.resolve(
        [...this.rowsByTopic].map(([topic, [oldest]]) => ({
          topic,
          oldestRow: oldest && { id: oldest.id, ageMs: 0 },
        })),
      ),
    count: (topic) => Promise.resolve(this.getRows(topic).length),
    read: (topic) => Promise.resolve([...this.getRows(topic)]),
  };

  constructor(
    private readonly queries: RecordedQuery[],
    private readonly client: unknown,
  ) {}

  ready(): Promise<void> {
    return Promise.resolve();
  }

  deleteOutboxRows({ topic, ids }: OutboxRowSelection): Promise<void> {
    const deletedIds = new Set(ids);
    const remaining = this.getRows(topic).filter(({ id }) => !deletedIds.has(id));
    this.rowsByTopic.set(topic, remaining);
    return Promise.resolve();
  }

  begin(): Promise<AppTransaction> {
    const changes: (() => void)[] = [];
    const recorder: SqlTransaction = {
      query: (text, values = []) => {
        changes.push(() => this.queries.push({ text, values }));
        return Promise.resolve({ rows: [], rowCount: 0 });
      },
    };
    const client = this.client ?? recorder;
    return Promise.resolve({
      run: async (work) => {
        this.pending.set(client, changes);
        try {
          return void (await work(client));
        } catch (error) {
          return { kind: 'transaction', cause: 'handler', error };
        } finally {
          if (this.pending.get(client) === changes) this.pending.delete(client);
        }
      },
      rollBack: () => Promise.resolve(void changes.splice(0)),
      commit: () => Promise.resolve(void changes.splice(0).forEach((change) => change())),
    });
  }

  private getRows(topic: string): OutboxRow[] {
    return this.rowsByTopic.get(topic) ?? [];
  }

  private addRow(topic: string, payload: Buffer): void {
    const rows = this.getRows(topic);
    rows.push({ id: String(++this.lastRowId), payload });
    this.rowsByTopic.set(topic, rows);
  }

  /** A transaction that the harness does not know counts as committed. */
  private onCommit(client: unknown, change: () => void): void {
    if (!this.pending.get(client)?.push(change)) change();
  }
}
