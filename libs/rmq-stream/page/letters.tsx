import type { VNode } from 'preact';
import { useEffect, useState } from 'preact/hooks';
import type { Results } from '../src/dashboard/calls.js';
import { type CallOf, useTask } from './api.js';
import { count, plural } from './format.js';
import { LetterDialog } from './letter.js';
import { type Choice, Group } from './letter-group.js';
import { Confirm, Empty, Problem, type Question, TaskStatus } from './parts.js';

type Change = CallOf<'replay' | 'discard' | 'mend'>;

const QUESTIONS = {
  replay: {
    action: 'Replay',
    text: 'Each goes back to its source and runs again. An output that was parked goes on to its sink.',
  },
  discard: { action: 'Discard', text: 'They are deleted for good.' },
};

export function LettersScreen({ source }: { source: string }): VNode {
  const [reading, changing] = [useTask(), useTask()];
  const [found, setFound] = useState<
    (Results['letters'] & { id?: string; round: number }) | undefined
  >(undefined);
  const [search, setSearch] = useState('');
  const [opened, setOpened] = useState<string | undefined>(undefined);
  const [question, setQuestion] = useState<Question | undefined>(undefined);
  const [outcome, setOutcome] = useState<{ done?: string; failed?: string }>({});

  async function read(): Promise<void> {
    const id = search.trim() || undefined;
    const result = await reading.run({ do: 'letters', source, id });
    if (result) setFound({ ...result, id, round: Date.now() });
  }

  async function change(call: Change): Promise<void> {
    setOpened(undefined);
    setOutcome({});
    const result = await changing.run(call);
    if (typeof result === 'number') setOutcome({ done: `Discarded ${plural(result, 'letter')}.` });
    else if (result)
      setOutcome({
        done: `Replayed ${plural(result.replayed, 'letter')}.`,
        failed:
          result.failed > 0
            ? `${count(result.failed)} could not be replayed, and stay here. ${result.firstError}`
            : undefined,
      });
    await read();
  }

  const choose = ({ action, selection, size }: Choice): void =>
    setQuestion({
      ...QUESTIONS[action],
      title: `${QUESTIONS[action].action} ${plural(size, 'letter')}?`,
      onYes: () => void change({ do: action, source, selection }),
    });

  useEffect(() => void read(), []);
  const isBusy = reading.isBusy || changing.isBusy;
  const total = found?.groups.reduce((sum, it) => sum + it.count, 0);
  return (
    <>
      <div class="title">
        <h1>Dead letters</h1>
        {total ? <span class="badge bad">{count(total)}</span> : undefined}
        {found?.isReadOnly && <span class="badge calm">read-only</span>}
        <form
          class="actions"
          onSubmit={(event) => (event.preventDefault(), void (isBusy || read()))}
        >
          <input
            type="search"
            aria-label="Letter, correlation or message ID"
            placeholder="Letter, correlation or message ID"
            onInput={(event) => setSearch(event.currentTarget.value)}
          />
          <button aria-busy={isBusy}>{search.trim() ? 'Find' : 'Refresh'}</button>
        </form>
      </div>
      <TaskStatus task={changing} doing="Working through" />
      {outcome.done && (
        <p class="done" role="status">
          {outcome.done}
        </p>
      )}
      <Problem>{outcome.failed}</Problem>
      <TaskStatus task={reading} doing="Reading" />
      {total === 0 && !isBusy && (
        <div class="card">
          <Empty>
            {found!.id ? 'No dead letter has this ID.' : 'This source has no dead letters.'}
          </Empty>
        </div>
      )}
      <fieldset disabled={isBusy}>
        {found?.groups.map((group, at) => (
          <Group
            key={`${found.round} ${at}`}
            {...{ group, choose }}
            isOpen={at === 0}
            isWhole={!found.id}
            isReadOnly={found.isReadOnly}
            view={setOpened}
          />
        ))}
      </fieldset>
      {opened !== undefined && (
        <LetterDialog
          {...{ source, choose }}
          id={opened}
          isReadOnly={found!.isReadOnly}
          mend={(call) => void change(call)}
          onClose={() => setOpened(undefined)}
        />
      )}
      {question && <Confirm {...question} onClose={() => setQuestion(undefined)} />}
    </>
  );
}
