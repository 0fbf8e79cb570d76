import { randomUUID } from 'node:crypto';
import type { Sharing } from '../core/store.js';
import { atMost, ignore, sleep } from '../core/waiting.js';
import type { StreamTask } from './stream-task.js';

const INTERVAL = 1000;

/**
 * Shares a source's partitions out among the live replicas. Each replica works out the same shares
 * from the store's list of members; the lanes' leases, not this, keep two owners apart.
 */
export class Balancer {
  private readonly member = randomUUID();
  private readonly stopping = new AbortController();
  private running: Promise<void> | undefined;

  constructor(
    private readonly sharing: Sharing,
    private readonly group: string,
    private readonly partitions: readonly StreamTask[],
  ) {}

  start(): void {
    this.running = this.run();
  }

  async stop(): Promise<void> {
    this.stopping.abort();
    await atMost(
      1000,
      Promise.resolve(this.running).then(() => this.sharing.leave(this.group, this.member)),
    );
  }

  private async run(): Promise<void> {
    const { signal } = this.stopping;
    while (!signal.aborted) {
      // While the store is down, the tasks say so and the shares stay as they are.
      const place = await this.sharing.attend(this.group, this.member).catch(ignore);
      if (place)
        this.partitions.forEach((it, index) =>
          it.direct({ isAssigned: index % place.size === place.rank }),
        );
      await sleep(INTERVAL, signal);
    }
  }
}
