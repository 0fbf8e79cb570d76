import { ignore, sleep } from '../core/waiting.js';
import type { OutboxService } from './outbox-service.js';
import type { StreamTask } from './stream-task.js';

async function isDrained({ phase, session }: StreamTask): Promise<boolean> {
  if (!session) return phase !== 'starting' && phase !== 'running';
  if (!session.isIdle) return false;
  const { feeds, relay } = session.stages;
  const backlogs = await Promise.all(
    feeds.flatMap(({ queues }) => queues).map((it) => it.backlog()),
  );
  return backlogs.every((it) => it === 0) && (await relay.hasArrived()) && session.isIdle;
}

/**
 * Resolves once the queues are empty and nothing is in flight. That must hold for two rounds with
 * no checkpoint between them, since one stage's output is on its way to the next for a moment.
 */
export async function drain(
  tasks: readonly StreamTask[],
  outbox: OutboxService | undefined,
  pause: number,
  signal: AbortSignal,
): Promise<void> {
  const activity = (): number =>
    tasks
      .flatMap(({ members }) => members)
      .reduce((sum, { counts }) => sum + counts.checkpoints, 0);
  for (let quietAt: number | undefined; ;) {
    signal.throwIfAborted();
    const before = activity();
    const states = await Promise.all(tasks.map((task) => isDrained(task).catch(ignore)));
    const isSent = !outbox || (await outbox.isDrained().catch(ignore));
    const quiet = states.every(Boolean) && isSent && activity() === before;
    if (quiet && quietAt === before) return;
    quietAt = quiet ? before : undefined;
    await sleep(pause, signal);
  }
}
