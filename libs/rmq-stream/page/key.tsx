import type { VNode } from 'preact';
import { useState } from 'preact/hooks';
import type { KeyReport } from '../src/core/reports.js';
import { useTask } from './api.js';
import { moment, plural } from './format.js';
import { Empty, Fields, TaskStatus } from './parts.js';

function Stored({ partition, state, timers, windows, delayed }: Omit<KeyReport, 'key'>): VNode {
  if (state === undefined && timers.length + windows.length + delayed === 0)
    return <Empty>Nothing is stored for this key.</Empty>;
  const list = (lines: readonly string[]): VNode | undefined =>
    lines.length > 0 ? <pre>{lines.join('\n')}</pre> : undefined;
  return (
    <Fields
      of={{
        Partition: partition,
        State: state === undefined ? undefined : <pre>{JSON.stringify(state, undefined, 2)}</pre>,
        Timers: list(timers.map(({ name, at }) => `${name}: ${moment(at)}`)),
        Windows: list(
          windows.map(
            ({ start, end, value }) =>
              `${moment(start)} to ${moment(end)}: ${JSON.stringify(value)}`,
          ),
        ),
        Delayed: delayed > 0 ? plural(delayed, 'message') : undefined,
      }}
    />
  );
}

export function KeyLookup({ source }: { source: string }): VNode {
  const task = useTask();
  const [key, setKey] = useState('');
  const [found, setFound] = useState<KeyReport | undefined>(undefined);
  return (
    <>
      <form
        class="actions"
        onSubmit={(event) => (
          event.preventDefault(),
          void task.run({ do: 'key', source, key }).then(setFound)
        )}
      >
        <input
          aria-label="Key"
          placeholder="Key"
          value={key}
          onInput={(event) => setKey(event.currentTarget.value)}
        />
        <button>Look up</button>
      </form>
      <TaskStatus task={task} doing="Reading" />
      {found && <Stored {...found} />}
    </>
  );
}
