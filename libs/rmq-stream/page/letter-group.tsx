import type { VNode } from 'preact';
import { useState } from 'preact/hooks';
import type { LetterGroup } from '../src/core/reports.js';
import type { CallOf } from './api.js';
import { count, moment } from './format.js';
import { Table } from './parts.js';

/** What the operator wants done, before they have confirmed it. */
export interface Choice {
  readonly action: 'replay' | 'discard';
  readonly selection: CallOf<'replay'>['selection'];
  readonly size: number;
}

interface Props {
  group: LetterGroup;
  isOpen: boolean;
  /** False if a search has left some of the group's letters out. */
  isWhole: boolean;
  isReadOnly: boolean;
  choose: (choice: Choice) => void;
  view: (id: string) => void;
}

export function Group({ group, isOpen, isWhole, isReadOnly, choose, view }: Props): VNode {
  const { reason, pattern, letters, lastAt } = group;
  const [isShown, setShown] = useState(isOpen);
  const [ticked, setTicked] = useState<readonly string[]>([]);
  const asGroup = ticked.length === 0 && isWhole && pattern !== undefined;
  const ids = ticked.length > 0 ? ticked : letters.map(({ id }) => id);
  const chosen = asGroup
    ? { selection: { reason, pattern, until: lastAt, count: group.count }, size: group.count }
    : { selection: { ids: [...ids] }, size: ids.length };
  const which =
    ticked.length > 0
      ? `${ticked.length} selected`
      : `${asGroup ? 'all' : 'these'} ${count(chosen.size)}`;
  const tick = (id: string): void =>
    setTicked(ticked.includes(id) ? ticked.filter((it) => it !== id) : [...ticked, id]);
  return (
    <details class="card" open={isShown} onToggle={(event) => setShown(event.currentTarget.open)}>
      <summary>
        <strong class="number">{count(group.count)}</strong>
        <span class="badge bad">{reason}</span>
        <span class="prose">
          {pattern === undefined ? 'Other errors' : pattern || 'No error is recorded'}
        </span>
        <small>Last: {moment(lastAt)}</small>
      </summary>
      {isShown && (
        <>
          {!isReadOnly && (
            <div class="actions">
              <button class="primary" onClick={() => choose({ action: 'replay', ...chosen })}>
                Replay {which}
              </button>
              <button class="danger" onClick={() => choose({ action: 'discard', ...chosen })}>
                Discard {which}
              </button>
            </div>
          )}
          <Table
            label="Table of letters"
            columns={[...(isReadOnly ? [] : ['Select']), 'Message', 'Failed', '#Attempts', 'Error']}
          >
            {letters.map(({ id, correlationId, failedAt, attempts, error }, at) => (
              <tr key={at}>
                {!isReadOnly && (
                  <td class="tight">
                    <input
                      type="checkbox"
                      aria-label={`Select ${correlationId ?? id}`}
                      checked={ticked.includes(id)}
                      onChange={() => tick(id)}
                    />
                  </td>
                )}
                <th scope="row">
                  <button class="link" onClick={() => view(id)}>
                    {correlationId || id}
                  </button>
                </th>
                <td class="tight">{moment(failedAt)}</td>
                <td class="number">{attempts}</td>
                <td class="prose">{error}</td>
              </tr>
            ))}
          </Table>
          {group.count > letters.length && (
            <small>These are the first {letters.length}. Find any other by its ID.</small>
          )}
        </>
      )}
    </details>
  );
}
