import type { CheckpointStore } from '../core/store.js';
import { shellWord } from '../core/text.js';

/** The part of a store that belongs to the queues of one connection, for names that another connection has too. */
export function storeOfConnection(store: CheckpointStore, connection: string): CheckpointStore {
  const named = (queue: string): string => `${connection}/${queue}`;
  const { sharing } = store;
  return {
    location: store.location,
    cliFlags: `${store.cliFlags ?? ''} --connection ${shellWord(connection)}`,
    transactional: store.transactional,
    outbox: store.outbox,
    sharing: sharing && {
      orphanedLanes: (queue) => sharing.orphanedLanes(named(queue)),
      permit: sharing.permit && ((name, ...rest) => sharing.permit!(named(name), ...rest)),
      attend: (group, member) => sharing.attend(named(group), member),
      leave: (group, member) => sharing.leave(named(group), member),
    },
    acquire: (queue, lane) => store.acquire(named(queue), lane),
    lanes: (queue) => store.lanes(named(queue)),
    peek: (queue, key) => store.peek(named(queue), key),
    erase: (queue) => store.erase(named(queue)),
    close: () => store.close(),
  };
}
