import type { Journal } from '../checkpoint/journal.js';
import { KEYS } from '../checkpoint/keys.js';
import { MIB } from '../core/limits.js';
import type { InputRecord } from '../processing/record.js';
import { decodeWaiting } from '../processing/waiting-message.js';
import { type StatePolicy, StateTransaction } from '../state/transaction.js';

const PAGE = { messages: 256, first: 4, bytes: 4 * MIB };

/** What to emit for a due key: the first messages of its line, if it has one, and otherwise a look at its timers. */
export async function dueRecordsOf(
  journal: Journal,
  policy: StatePolicy,
  scopes: readonly string[],
  due: InputRecord,
): Promise<InputRecord[]> {
  const [key, dueBy] = [due.dueKey!, due.dueBy!];
  const [state] = await journal.read([KEYS.state(key)]);
  const { line } = new StateTransaction(state, policy, 0);
  if (!line || line[2] > dueBy) return [due];
  const found: Buffer[] = [];
  // While the head may fail again, there is no use in reading those behind it.
  const most = Math.min(line[1] - line[0], line[2] > 0 ? 1 : PAGE.messages);
  for (let bytes = 0; found.length < most && bytes < PAGE.bytes;) {
    const count = Math.min(most - found.length, Math.max(PAGE.first, found.length));
    const page = await journal.read(
      Array.from({ length: count }, (_, at) => KEYS.waiting(key, line[0] + found.length + at)),
    );
    if (page.includes(undefined)) return [due];
    for (const one of page as Buffer[]) bytes += found[found.push(one) - 1]!.length;
  }
  return found.map((bytes, at) => {
    const { wait, ...rest } = decodeWaiting(bytes);
    const member = scopes.includes(wait.scope!) ? scopes.indexOf(wait.scope!) : due.member;
    return {
      ...rest,
      member,
      receipt: undefined,
      dueBy,
      wait: { ...wait, line: { key, index: line[0] + at, isLast: at === found.length - 1 } },
    };
  });
}
